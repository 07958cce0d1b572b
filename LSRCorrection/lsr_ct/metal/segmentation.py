"""Find the metal in a slice."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import ndimage

from ..errors import LsrError
from ..record import Record
from ..truncation.field import Field, find_field
from ..volume.stack import Stack

METAL_HU = 2800.0
ENAMEL_HU = 3000.0  # enamel stays under this, so metal must reach it or the end of the scale
LOWEST_CEILING_HU = 1900.0
_NEIGHBOURS = np.ones((3, 3), bool)
_RIM_PIXELS = 5
_THICKEST_STREAK = 2.3  # half its width, in pixels


def bright_parts(hu: np.ndarray, threshold_hu: float = METAL_HU, peak_hu: float = ENAMEL_HU) -> np.ndarray:
    """The connected parts of a slice at or above the threshold that somewhere reach `peak_hu`."""
    labels, _ = ndimage.label(hu >= threshold_hu, _NEIGHBOURS)
    return np.isin(labels, labels[hu >= max(peak_hu, threshold_hu)], kind="table")


def solid_metal(hu: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Bright parts without their glow, their thin spurs, and those far fainter than the brightest.

    Bright streaks are thinner than the metal that casts them. Thin metal on its own, such as a clip, is kept whole.
    """
    mask = np.zeros(hu.shape, bool)
    labels, _ = ndimage.label(parts, _NEIGHBOURS)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        part, values = labels[box] == label, hu[box]
        # An extended scale shows where the metal really ends. Dense metal may be darker in its middle.
        if (peak := values[part].max()) >= hu.max() / 4:
            bright = ndimage.binary_dilation(ndimage.binary_fill_holes(part & (values >= 0.36 * peak))) & part
            mask[box] |= _without_spurs(bright)
    return mask


def _without_spurs(part: np.ndarray) -> np.ndarray:
    depth = ndimage.distance_transform_edt(np.pad(part, 1))[1:-1, 1:-1]
    radius = min(0.7 * depth.max(), _THICKEST_STREAK)
    core = depth >= radius
    return part if core.all() else part & (ndimage.distance_transform_edt(~core) <= radius + 0.2)


class MetalFinder:
    """The metal of a scan.

    A given threshold takes every voxel at or above it. A given mask, stored like the voxels, is taken as it is.
    """

    def __init__(
        self,
        stack: Stack,
        threshold_hu: float | None = None,
        mask: np.ndarray | None = None,
        field: Field | None = None,
    ) -> None:
        if mask is not None and mask.shape != stack.volume.voxels.shape:
            raise LsrError(
                f"The mask has the shape {mask.shape} and the scan {stack.volume.voxels.shape}. Draw it on this scan."
            )
        self._stack, self._field, self._given = stack, field, threshold_hu
        self._drawn = None if mask is None else stack.upright(mask)
        self._automatic = threshold_hu is None and mask is None

    @cached_property
    def _peaks_hu(self) -> np.ndarray:
        return self._stack.scale.hu_of(self._stack.voxels.max((1, 2)))

    @cached_property
    def ceiling_hu(self) -> float | None:
        """The end of the scale, if the scan is cut off there: then many voxels share the highest value."""
        brightest = self._stack.voxels[int(self._peaks_hu.argmax())]
        peak = float(self._peaks_hu.max())
        count = (brightest == brightest.max()).sum() + (self._peaks_hu == peak).sum() - 1
        return peak if peak >= LOWEST_CEILING_HU and count >= 3 else None

    @property
    def threshold_hu(self) -> float:
        if self._given is not None:
            return self._given
        return METAL_HU if self.ceiling_hu is None else min(METAL_HU, self.ceiling_hu - 100)

    @cached_property
    def _rim(self) -> np.ndarray:
        field = self._field or find_field(self._stack)
        width_mm = _RIM_PIXELS * max(self._stack.grid.pixel_mm)
        return self._stack.grid.distance_mm(field.centre) > field.radius_mm - width_mm * field.circular

    def candidates(self, index: int) -> np.ndarray:
        """The metal of one slice, upright, with the bright streaks that touch it."""
        if self._drawn is not None:
            return self._drawn[index] != 0
        if self._peaks_hu[index] < self.threshold_hu:
            return np.zeros(self._stack.grid.shape, bool)
        hu = self._stack.hu([index])[0]
        if self._given is not None:
            return hu >= self._given
        # The rim of a truncated scan can be as bright as metal.
        return bright_parts(hu * ~self._rim, self.threshold_hu, min(ENAMEL_HU, (self.ceiling_hu or np.inf) - 50))

    def mask(self, index: int) -> np.ndarray:
        """The metal of one slice, upright."""
        parts = self.candidates(index)
        return solid_metal(self._stack.hu([index])[0], parts) if self._automatic and parts.any() else parts

    def slices(self, among: Iterable[int]) -> list[int]:
        """Those that hold metal."""
        return [index for index in among if self.candidates(index).any()]

    def report(self, record: Record, slices: list[int]) -> None:
        """Record the threshold, and say so if `slices`, those with metal, is empty."""
        if self._drawn is None:
            record.found["threshold_hu"] = self.threshold_hu
        if not slices:
            where = "in the mask" if self._drawn is not None else f"at or above {self.threshold_hu:.0f} HU"
            outcome = "." if record.settings.truncation else ", so the volume is unchanged."
            record.notes.append(f"No metal was found {where}{outcome}")
