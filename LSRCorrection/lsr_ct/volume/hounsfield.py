"""Tell from a volume's histogram whether it is in Hounsfield units.

A scan in HU need not show air at -1000 and tissue at 0: a crop may lack either, and truncation raises both by hundreds
of HU. But truncation also smears the peaks and draws a long bright tail, so the evidence against HU is a *sharp* peak
in the wrong place.
"""

from __future__ import annotations

import numpy as np

AIR_HU = -1000.0
DARKEST_AIR_HU = -1100.0
BRIGHTEST_AIR_HU = -800.0
BRIGHTEST_LUNG_HU = -550.0
TISSUE_HU = (-200.0, 300.0)
SAMPLES = 100_000


def why_not_hu(voxels: np.ndarray) -> str | None:
    """What speaks against HU, as a clause for a message, or `None`."""
    if voxels.dtype.itemsize == 1:
        return "they have only 8 bits"
    values = _sorted_sample(voxels)
    darkest, brightest = _at(values, 0.001), values[-1]
    if brightest - values[0] < 20 and darkest > BRIGHTEST_AIR_HU:
        return f"they run only from {values[0]:.3g} to {brightest:.3g}"
    if darkest >= 0:
        return None if _only_soft_tissue(values) else "none is negative, as in MR or in HU + 1024"
    if (floored := _at(values, 0.02) == darkest) and darkest > BRIGHTEST_AIR_HU:
        return f"the background is {darkest:.4g} instead of -1000"
    # Padding and the saturated top of the scale are piles of one value, which say nothing about the calibration.
    inside = values[(values > (darkest if floored else -np.inf)) & (values < brightest)]
    return None if inside.size < 200 else _misplaced_peak(inside)


def _misplaced_peak(values: np.ndarray) -> str | None:
    """Look for air or soft tissue away from where HU put them."""
    low, low_width = _peak(values[: values.size // 2], 0.3)
    too_low = low < DARKEST_AIR_HU and _share(values, low - 100, low + 100) > 0.2
    if too_low or (low > BRIGHTEST_AIR_HU and _air_beside_tissue(values, low, low_width)):
        return f"air lies near {low:.0f} instead of -1000"
    body = values[values > (BRIGHTEST_LUNG_HU - 100 if low < BRIGHTEST_AIR_HU else _at(values, 0.4))]
    if body.size < 0.05 * values.size:
        return None
    tissue, _ = _peak(body, 0.25)
    too_dark = BRIGHTEST_LUNG_HU < tissue < TISSUE_HU[0] and _at(body, 0.8) < TISSUE_HU[0]
    in_air = low_width < 40 and _share(values, DARKEST_AIR_HU, BRIGHTEST_AIR_HU) > 0.3
    cupped = _at(body[body >= tissue], 0.5) - tissue > max(0.25 * tissue, 250 * in_air)
    if too_dark or (tissue > TISSUE_HU[1] and not cupped):
        return f"soft tissue lies near {tissue:.0f} instead of 0"
    return None


def _air_beside_tissue(values: np.ndarray, low: float, low_width: float) -> bool:
    """Two sharp peaks far apart, little between them and nothing darker. Lung is not so sharp, and fat is darker."""
    bright = values[values > low + 0.3 * (_at(values, 0.97) - low)]
    if bright.size < 0.05 * values.size or _at(values, 0.001) < low - max(100, 4 * low_width):
        return False
    high, high_width = _peak(bright, 0.25)
    gap = high - low
    between = _share(values, low + 0.4 * gap, low + 0.7 * gap)
    beside = _share(values, high - 0.15 * gap, high + 0.15 * gap)
    return 300 < gap < 2500 and between < 0.25 * beside and low_width < 0.05 * gap and high_width < 0.12 * gap


def _only_soft_tissue(values: np.ndarray) -> bool:
    """A crop without fat or air has one narrow peak a little above zero. Background noise reaches down to zero."""
    median = _at(values, 0.5)
    return 15 < median < TISSUE_HU[1] and _at(values, 0.01) > 0.25 * median and _at(values, 0.98) < median + 250


def _sorted_sample(voxels: np.ndarray) -> np.ndarray:
    if voxels.size > SAMPLES:
        places = np.sort(np.random.default_rng(0).integers(voxels.size, size=SAMPLES))
        voxels = voxels[np.unravel_index(places, voxels.shape)]
    return np.sort(voxels.astype(np.float64), axis=None)


def _at(values: np.ndarray, share: float) -> float:
    return float(values[int(share * values.size)])


def _share(values: np.ndarray, low: float, high: float) -> float:
    return float(np.ptp(np.searchsorted(values, (low, high))) / values.size)


def _peak(values: np.ndarray, share: float) -> tuple[float, float]:
    """Middle and width of the narrowest range that holds `share` of the sorted values."""
    count = max(int(share * values.size), 1)
    widths = values[count:] - values[:-count]
    start = int(widths.argmin())
    return float(values[start + count // 2]), float(widths[start])
