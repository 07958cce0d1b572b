"""The map between a volume's grey values and Hounsfield units, and the test of whether they are HU already.

A scan in HU need not show air at -1000 and tissue at 0: a crop may lack either, and truncation raises both by hundreds
of HU. But truncation also smears the histogram's peaks and draws a long bright tail, so the evidence against HU is a
*sharp* peak in the wrong place.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..errors import NotHounsfieldError

AIR_HU = -1000.0
DARKEST_AIR_HU = -1100.0
BRIGHTEST_AIR_HU = -800.0
BRIGHTEST_LUNG_HU = -550.0
TISSUE_HU = (-200.0, 300.0)  # from fat to blood with contrast agent
SAMPLES = 100_000  # voxels in the histogram
PADDED_EDGE_SHARE = 0.02  # Noise and streaks repeat no value along so much of an array's edges.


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
        """The scale of a scan. Without `air` and `water` its voxels must look like HU."""
        if air is None and (cause := why_not_hu(voxels)):
            raise NotHounsfieldError(f"The values are not Hounsfield units: {cause}.")
        return cls.unchecked(voxels, air, water)

    @classmethod
    def unchecked(cls, voxels: np.ndarray, air: float | None, water: float | None) -> Scale:
        """The scale of a result, whose input has passed the test. Without `air` and `water` it is in HU."""
        scale = cls(voxels.dtype) if air is None or water is None else cls(voxels.dtype, air, water)
        return replace(scale, padding=_find_padding(voxels, below=scale.grey_of(DARKEST_AIR_HU)))

    @property
    def is_hu(self) -> bool:
        return (self.air, self.water) == (AIR_HU, 0)

    @property
    def grey_per_hu(self) -> float:
        return float(self.air - self.water) / AIR_HU

    def grey_of(self, hu: float) -> float:
        return self.water + hu * self.grey_per_hu

    def is_padding(self, values: np.ndarray) -> np.ndarray:
        """Where slices `[..., row, column]` hold padding instead of a measurement.

        Padding is darker than air and reaches the edge of the slice, which the dark streaks of an extended scale do
        not. Interpolation between the padding and the field counts as padding.
        """
        if self.padding is None:
            return np.zeros(values.shape, bool)
        if values.ndim < 2:
            return values == self.padding
        dark = values < self.grey_of(DARKEST_AIR_HU)
        return _reaches_an_end(dark) | _reaches_an_end(dark.swapaxes(-1, -2)).swapaxes(-1, -2)

    def hu_of(self, values: np.ndarray) -> np.ndarray:
        """A float32 copy in HU of any grey values, padding included."""
        hu = values.astype(np.float32, order="C")
        if not self.is_hu:
            hu -= self.water
            hu /= self.grey_per_hu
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
        values *= self.grey_per_hu
        values += self.water
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            np.rint(values, out=values)
            values.clip(limits.min, min(limits.max, 2**53), out=values)
        return values.astype(self.dtype, copy=False)


def _find_padding(voxels: np.ndarray, below: float) -> float | None:
    """The value under `below` that the array's edges repeat."""
    ends = np.ix_(*[[0, -1]] * (voxels.ndim - 1))
    edges = np.concatenate([np.moveaxis(voxels, axis, -1)[ends].ravel() for axis in range(voxels.ndim)])
    values, counts = np.unique(edges[edges < below], return_counts=True)
    return values[counts.argmax()].item() if counts.max(initial=0) > PADDED_EDGE_SHARE * edges.size else None


def _reaches_an_end(flags: np.ndarray) -> np.ndarray:
    """The true values that an unbroken run joins to either end of the last axis."""
    count = flags.shape[-1]
    first = np.where(flags.all(-1), count, flags.argmin(-1)).astype(np.int16)
    last = (count - 1 - flags[..., ::-1].argmin(-1)).astype(np.int16)
    places = np.arange(count, dtype=np.int16)
    return (places < first[..., None]) | (places > last[..., None])


def why_not_hu(voxels: np.ndarray) -> str | None:
    """What speaks against HU, as a clause for a message, or `None`."""
    if voxels.dtype.itemsize == 1:
        return "they have only 8 bits"
    values = _sorted_sample(voxels)
    darkest = _quantile(values, 0.001)
    brightest = values[-1]
    if brightest - values[0] < 20 and darkest > BRIGHTEST_AIR_HU:
        return f"they run only from {values[0]:.3g} to {brightest:.3g}"
    if darkest >= 0:
        return None if _only_soft_tissue(values) else "none is negative, as in MR or in HU + 1024"
    has_floor = _quantile(values, 0.02) == darkest
    if has_floor and darkest > BRIGHTEST_AIR_HU:
        return f"the background is {darkest:.4g} instead of -1000"
    # Padding and the saturated top of the scale are piles of one value, which say nothing about the calibration.
    measured = values[(values > (darkest if has_floor else -np.inf)) & (values < brightest)]
    return None if measured.size < 200 else _misplaced_peak(measured)


def _misplaced_peak(values: np.ndarray) -> str | None:
    """Look in sorted values for air or soft tissue away from where HU put them."""
    low, low_width = _peak(values[: values.size // 2], 0.3)
    too_low = low < DARKEST_AIR_HU and _share(values, low - 100, low + 100) > 0.2
    if too_low or (low > BRIGHTEST_AIR_HU and _air_beside_tissue(values, low, low_width)):
        return f"air lies near {low:.0f} instead of -1000"
    body = values[values > (BRIGHTEST_LUNG_HU - 100 if low < BRIGHTEST_AIR_HU else _quantile(values, 0.4))]
    if body.size < 0.05 * values.size:
        return None
    tissue, _width = _peak(body, 0.25)
    too_dark = BRIGHTEST_LUNG_HU < tissue < TISSUE_HU[0] and _quantile(body, 0.8) < TISSUE_HU[0]
    in_air = low_width < 40 and _share(values, DARKEST_AIR_HU, BRIGHTEST_AIR_HU) > 0.3
    cupped = _quantile(body[body >= tissue], 0.5) - tissue > max(0.25 * tissue, 250 * in_air)
    if too_dark or (tissue > TISSUE_HU[1] and not cupped):
        return f"soft tissue lies near {tissue:.0f} instead of 0"
    return None


def _air_beside_tissue(values: np.ndarray, low: float, low_width: float) -> bool:
    """Two sharp peaks far apart, little between them and nothing darker. Lung is not so sharp, and fat is darker."""
    bright = values[values > low + 0.3 * (_quantile(values, 0.97) - low)]
    if bright.size < 0.05 * values.size or _quantile(values, 0.001) < low - max(100, 4 * low_width):
        return False
    high, high_width = _peak(bright, 0.25)
    gap = high - low
    between = _share(values, low + 0.4 * gap, low + 0.7 * gap)
    beside = _share(values, high - 0.15 * gap, high + 0.15 * gap)
    return 300 < gap < 2500 and between < 0.25 * beside and low_width < 0.05 * gap and high_width < 0.12 * gap


def _only_soft_tissue(values: np.ndarray) -> bool:
    """A crop without fat or air has one narrow peak a little above zero. Background noise reaches down to zero."""
    lowest, median, highest = (_quantile(values, share) for share in (0.01, 0.5, 0.98))
    return 15 < median < TISSUE_HU[1] and lowest > 0.25 * median and highest < median + 250


def _sorted_sample(voxels: np.ndarray) -> np.ndarray:
    if voxels.size > SAMPLES:
        places = np.sort(np.random.default_rng(0).integers(voxels.size, size=SAMPLES))
        voxels = voxels[np.unravel_index(places, voxels.shape)]
    return np.sort(voxels.astype(np.float64), axis=None)


def _quantile(values: np.ndarray, share: float) -> float:
    """The value below which that share of the sorted values lies."""
    return float(values[int(share * values.size)])


def _share(values: np.ndarray, low: float, high: float) -> float:
    """The share of the sorted values that lies between two values."""
    return float(np.ptp(np.searchsorted(values, (low, high))) / values.size)


def _peak(values: np.ndarray, share: float) -> tuple[float, float]:
    """Middle and width of the narrowest range that holds `share` of the sorted values."""
    count = max(int(share * values.size), 1)
    widths = values[count:] - values[:-count]
    start = int(widths.argmin())
    return float(values[start + count // 2]), float(widths[start])
