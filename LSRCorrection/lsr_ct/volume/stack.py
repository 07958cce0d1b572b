"""A volume as the engine sees it: slices across the scan axis, the right way up, in HU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import LsrError
from ..settings import Settings
from ..tomo.geometry import Grid
from .hounsfield import Scale
from .volume import Volume, check_volume, shifted

Margins = tuple[tuple[int, int], ...]
"""Whole voxels around each slice: ((above, below), (before, after))."""


class Stack:
    """A view of a volume as `[slice, row, column]`, with the patient's front in row 0 and right in column 0.

    Nothing is resampled: axes are only reordered and flipped, and the slices keep their stored order.

    Args:
        calibration: The settings that may give the grey values of air and water, or the scale if it is known.

    Attributes:
        axis: The axis of `volume.voxels` that is the scan axis.
        grid: The pixels of one slice.
        to_ijk: The 4 x 4 matrix from `(slice, row, column, 1)` to the volume's `(i, j, k, 1)`.
        axes: Rows: the unit steps in LPS to the right, down, and across the slices.
        positions_mm: Each slice's place along the scan axis.
        middles: `[slice, 3]`: each slice's middle in LPS mm.
        roll: The angle in radians by which the patient still lies turned, clockwise, in a slice stored obliquely.
        tilt_deg: The angle between the slices and the patient's axial plane.
    """

    def __init__(self, volume: Volume, calibration: Settings | Scale) -> None:
        if isinstance(calibration, Settings):
            check_volume(volume)
            calibration = Scale.of(volume.voxels, calibration.air, calibration.water)
        self.volume = volume
        self.scale = calibration
        self._order, self._signs = _orientation(volume)
        self.axis = self._order[0]
        self.voxels = self.upright(volume.voxels)
        self.count = len(self.voxels)

        self.to_ijk = np.diag([0.0, 0, 0, 1])
        for place, (axis, sign) in enumerate(zip(self._order, self._signs, strict=True)):
            self.to_ijk[2 - axis, place] = sign
            self.to_ijk[2 - axis, 3] = 0 if sign > 0 else self.voxels.shape[place] - 1
        onward, down, right, _corner = (volume.affine @ self.to_ijk)[:3].T  # steps in LPS mm
        down_mm, right_mm = np.linalg.norm([down, right], axis=1).tolist()
        self.grid = Grid((self.voxels.shape[1], self.voxels.shape[2]), (down_mm, right_mm))
        normal = np.cross(right / right_mm, down / down_mm)
        self.axes = np.stack([right / right_mm, down / down_mm, normal / np.linalg.norm(normal)])
        self.roll = -float(np.arctan2(right[1], right[0]))
        self.tilt_deg = float(np.degrees(np.arccos(min(abs(normal[2]), 1))))

        self._middle = (volume.affine @ [*(np.array(volume.voxels.shape[::-1]) - 1) / 2, 1])[:3]
        from_first = np.outer(np.arange(self.count), onward)
        if volume.slice_shifts is not None and self.axis == 0:
            from_first = from_first + volume.slice_shifts
        self.positions_mm = from_first @ self.axes[2]
        self.middles = self._middle - (self.count - 1) / 2 * onward + from_first

    def holding(self, volume: Volume) -> Stack:
        """The stack of a volume that has the same slices and grey scale, and is perhaps wider."""
        return Stack(volume, self.scale)

    def upright(self, stored: np.ndarray) -> np.ndarray:
        """A view of an array that is laid out like the volume's voxels."""
        return stored.transpose(self._order)[:, :: self._signs[1], :: self._signs[2]]

    def stored(self, upright: np.ndarray) -> np.ndarray:
        """The inverse of `upright`."""
        return upright[:, :: self._signs[1], :: self._signs[2]].transpose(np.argsort(self._order))

    def hu(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """These slices in HU, with padding as air."""
        return np.ascontiguousarray(self.scale.to_hu(self.voxels[np.asarray(indices, int)]))

    def chosen(self, slices: tuple[int, int] | None) -> range:
        """The indices that `Settings.slices` stands for."""
        first, last = slices or (0, self.count - 1)
        if last >= self.count:
            raise LsrError(f"Slice {last} does not exist. Give a range within 0 to {self.count - 1}.")
        return range(first, last + 1)

    def to_patient(self, point: tuple[float, float]) -> tuple[float, float]:
        """(left, posterior) of a point that is given in mm (down, right) of the middle slice's middle."""
        left, posterior, _ = self._middle + point[0] * self.axes[1] + point[1] * self.axes[0]
        return float(left), float(posterior)

    def from_patient(self, point: tuple[float, float]) -> tuple[float, float]:
        """The inverse of `to_patient`."""
        down, right = np.linalg.solve(self.axes[[1, 0], :2].T, point - self._middle[:2])
        return float(down), float(right)

    def blank(self, dtype: np.dtype | type, margins: Margins = ((0, 0), (0, 0))) -> Volume:
        """Zeros where the volume lies, widened by the margins. They take no memory until they are written."""
        shape = list(self.volume.voxels.shape)
        corner = np.zeros(3)
        for axis, sign, margin in zip(self._order[1:], self._signs[1:], margins, strict=True):
            shape[axis] += sum(margin)
            corner[2 - axis] = -margin[::sign][0]
        return Volume(np.zeros(shape, dtype), shifted(self.volume.affine, corner), self.volume.slice_shifts)

    def blank_on(self, dtype: np.dtype, grid: Grid) -> Volume:
        """Zeros on another grid that is centred on the volume's slices."""
        shape = list(self.volume.voxels.shape)
        affine = self.volume.affine.copy()
        for axis, count, mm, own_mm in zip(self._order[1:], grid.shape, grid.pixel_mm, self.grid.pixel_mm, strict=True):
            shape[axis] = count
            affine[:3, 2 - axis] *= mm / own_mm
        affine[:3, 3] = self._middle - affine[:3, :3] @ (np.array(shape[::-1]) - 1) / 2
        return Volume(np.zeros(shape, dtype), affine, self.volume.slice_shifts)

    def widened(self, volume: Volume, margins: Margins, fill: float = 0) -> Volume:
        """A copy of a volume that lies on this one's grid, with margins around it."""
        wide = self.blank(volume.voxels.dtype, margins)
        if fill:
            wide.voxels[:] = fill
        for into, one in zip(self.upright(wide.voxels), self.upright(volume.voxels), strict=True):
            if fill or one.any():  # most of a map is empty, and then takes no memory
                into[margins[0][0] :, margins[1][0] :][: len(one), : one.shape[1]] = one
        return wide


def _orientation(volume: Volume) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The array axes that run most nearly along the patient, backward and to the left, and -1 for each to flip."""
    directions = (volume.affine[:3, :3] / volume.spacing).T[::-1]
    along = int(abs(directions[:, 2]).argmax())
    down, right = sorted({0, 1, 2} - {along}, key=lambda axis: (-abs(directions[axis, 1]), axis))
    return (along, down, right), (1, 1 if directions[down, 1] > 0 else -1, 1 if directions[right, 0] > 0 else -1)
