"""The map between a volume's grey values and Hounsfield units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..errors import NotHounsfieldError
from .hounsfield import AIR_HU, DARKEST_AIR_HU, why_not_hu


@dataclass(frozen=True)
class Scale:
    """Grey values of one volume.

    Attributes:
        dtype: How the voxels are stored.
        air: The grey value of -1000 HU.
        water: The grey value of 0 HU.
        padding: The grey value that fills the space outside the scanner's field, if it lies well below air.
    """

    dtype: np.dtype
    air: float = AIR_HU
    water: float = 0.0
    padding: float | None = None

    @classmethod
    def of(cls, voxels: np.ndarray, air: float | None = None, water: float | None = None) -> Scale:
        """The scale of `voxels`. Without `air` and `water` they must look like HU."""
        if air is None or water is None:
            if cause := why_not_hu(voxels):
                raise NotHounsfieldError(f"The values are not Hounsfield units: {cause}.")
            air, water = AIR_HU, 0.0
        return cls(voxels.dtype, air, water, find_fill(voxels, below=cls(voxels.dtype, air, water)._darkest_air))

    @property
    def _grey_per_hu(self) -> float:
        return float(self.air - self.water) / AIR_HU

    @property
    def _darkest_air(self) -> float:
        return self.water + DARKEST_AIR_HU * self._grey_per_hu

    def is_padding(self, values: np.ndarray) -> np.ndarray:
        """Where slices `[..., row, column]` hold fill instead of a measurement.

        Fill is darker than air and reaches the edge of the slice, which the dark streaks of an extended scale do not.
        Interpolation between the fill and the field counts as fill.
        """
        if self.padding is None:
            return np.zeros(values.shape, bool)
        if values.ndim < 2:
            return values == self.padding
        dark = values < self._darkest_air
        return _reaches_an_end(dark) | _reaches_an_end(dark.swapaxes(-1, -2)).swapaxes(-1, -2)

    def hu_of(self, values: np.ndarray) -> np.ndarray:
        """A float32 copy in HU of any grey values, padding included."""
        hu = values.astype(np.float32, order="C")
        if (self.air, self.water) != (AIR_HU, 0):
            hu -= self.water
            hu /= self._grey_per_hu
        return hu

    def to_hu(self, values: np.ndarray) -> np.ndarray:
        """A float32 copy of slices in HU, with air in place of the padding."""
        hu = self.hu_of(values)
        if self.padding is not None:
            np.copyto(hu, AIR_HU, where=self.is_padding(values) | (values == self.padding))
        return hu

    def from_hu(self, hu: np.ndarray) -> np.ndarray:
        """Grey values in the volume's type. Whole numbers are rounded, and stop at the ends of the type's range."""
        values = np.array(hu, np.result_type(self.dtype, np.float32))
        values *= self._grey_per_hu
        values += self.water
        if self.dtype.kind == "f":
            return values.astype(self.dtype, copy=False)
        limits = np.iinfo(self.dtype)
        return np.rint(values, out=values).clip(limits.min, min(limits.max, 2**53), out=values).astype(self.dtype)


def find_fill(voxels: np.ndarray, below: float) -> float | None:
    """The value under `below` that the array's edges repeat. Noise and streaks repeat no value so often."""
    edges = np.concatenate(
        [np.moveaxis(voxels, axis, -1)[np.ix_(*[[0, -1]] * (voxels.ndim - 1))].ravel() for axis in range(voxels.ndim)]
    )
    values, counts = np.unique(edges[edges < below], return_counts=True)
    return values[counts.argmax()].item() if counts.size and counts.max() > 0.02 * edges.size else None


def _reaches_an_end(flags: np.ndarray) -> np.ndarray:
    """The true values that an unbroken run joins to either end of the last axis."""
    count = flags.shape[-1]
    first = np.where(flags.all(-1), count, flags.argmin(-1)).astype(np.int16)
    last = (count - 1 - flags[..., ::-1].argmin(-1)).astype(np.int16)
    places = np.arange(count, dtype=np.int16)
    return (places < first[..., None]) | (places > last[..., None])
