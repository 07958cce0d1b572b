"""A volume as the engine sees it: slices across the scan axis, the right way up, in HU."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from ..errors import LsrError
from ..settings import Settings
from ..tomo.geometry import Grid
from .checks import check_volume
from .scale import Scale
from .volume import Volume

Margins = tuple[tuple[int, int], ...]
"""Whole voxels around each slice: ((above, below), (before, after))."""


class Stack:
    """A view of a volume as `[slice, row, column]`, with the patient's front in row 0 and right in column 0.

    Nothing is resampled: axes are only reordered and flipped, and the slices keep their stored order.

    Attributes:
        axis: The axis of `volume.voxels` that is the scan axis.
        grid: The pixels of one slice.
        positions_mm: Each slice's place along the scan axis.
        axes: Rows: the unit steps in LPS to the right, down, and across the slices.
        middles: `[slice, 3]`: each slice's middle in LPS.
        roll: The angle in radians by which the patient still lies turned, clockwise, in a slice stored obliquely.
        tilt_deg: The angle between the slices and the patient's axial plane.
    """

    def __init__(self, volume: Volume, settings: Settings) -> None:
        check_volume(volume)
        self.scale = Scale.of(volume.voxels, settings.air, settings.water)
        steps = volume.affine[:3, 2::-1].T  # the step in LPS along each array axis
        units = steps / np.linalg.norm(steps, axis=1, keepdims=True)
        self.axis = int(abs(units[:, 2]).argmax())
        first, second = (axis for axis in range(3) if axis != self.axis)
        down, right = (first, second) if abs(units[first, 1]) >= abs(units[second, 1]) else (second, first)
        self._order = self.axis, down, right
        self._signs = 1, (1 if units[down, 1] > 0 else -1), (1 if units[right, 0] > 0 else -1)
        self._down, self._right = units[down] * self._signs[1], units[right] * self._signs[2]
        normal = np.cross(self._right, self._down)
        self.axes = np.stack([self._right, self._down, normal / np.linalg.norm(normal)])
        self.roll = -float(np.arctan2(self._right[1], self._right[0]))
        self.tilt_deg = float(np.degrees(np.arccos(min(abs(normal[2]), 1))))
        self._hold(volume)

    def _hold(self, volume: Volume) -> None:
        self.volume, self.voxels = volume, self.upright(volume.voxels)
        steps = volume.affine[:3, 2::-1].T
        self.count, rows, columns = self.voxels.shape
        down_mm, right_mm = np.linalg.norm(steps[list(self._order[1:])], axis=1).tolist()
        self.grid = Grid((rows, columns), (down_mm, right_mm))
        self._middle = volume.affine[:3, 3] + (np.array(volume.voxels.shape) - 1) / 2 @ steps
        from_first = np.arange(self.count)[:, None] * steps[self.axis]
        if volume.slice_shifts is not None and self.axis == 0:
            from_first = from_first + volume.slice_shifts
        self.positions_mm = from_first @ self.axes[2]
        self.middles = self._middle - (self.count - 1) / 2 * steps[self.axis] + from_first

    def holding(self, volume: Volume) -> Stack:
        """This stack's layout and grey scale around a volume that has the same slices, perhaps wider."""
        other = copy.copy(self)
        other._hold(volume)
        return other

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
        left, posterior, _ = self._middle + point[0] * self._down + point[1] * self._right
        return float(left), float(posterior)

    def from_patient(self, point: tuple[float, float]) -> tuple[float, float]:
        """The inverse of `to_patient`."""
        down, right = np.linalg.solve(np.stack([self._down, self._right], 1)[:2], point - self._middle[:2])
        return float(down), float(right)

    def blank(self, dtype: np.dtype | type, margins: Margins = ((0, 0), (0, 0))) -> Volume:
        """Zeros where the volume lies, widened by the margins. They take no memory until they are written."""
        shape, corner = list(self.volume.voxels.shape), np.zeros(3)
        for axis, sign, margin in zip(self._order[1:], self._signs[1:], margins, strict=True):
            shape[axis] += sum(margin)
            corner[2 - axis] = -margin[::sign][0]
        affine = self.volume.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ corner
        return Volume(np.zeros(shape, dtype), affine, self.volume.slice_shifts)

    def blank_on(self, dtype: np.dtype, grid: Grid) -> Volume:
        """Zeros on another grid that is centred on the volume's slices."""
        shape, affine = list(self.volume.voxels.shape), self.volume.affine.copy()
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
