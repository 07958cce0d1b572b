"""Tell whether a bright part casts streaks. Free of torch."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from .masks import NEIGHBOURS

FAINT_STREAKS, PLAIN_STREAKS = 0.1, 0.17
"""Values of `streak_alignment`. The anatomy around bright bone often reaches the first, and seldom the second."""
REACH_MM = 50.0  # beyond the part's edge
LEAST_PIXELS = 1500  # fewer could line up by chance; with coarse pixels, half of those within reach must do
FAINTEST_SLOPE_HU = 4.0  # per pixel
SOFT_TISSUE_HU = 400.0  # to either side of water
TESTED_PARTS = 4  # of a slice, which bounds the time


def largest_parts(mask: np.ndarray) -> list[np.ndarray]:
    """The pixels `[pixel, 2]` of a mask's few largest parts."""
    pixels = np.argwhere(mask)
    labels = ndimage.label(mask, NEIGHBOURS)[0][mask] - 1
    return [pixels[labels == label] for label in np.argsort(-np.bincount(labels))[:TESTED_PARTS]]


def casts_streaks(hu: np.ndarray, mask: np.ndarray, pixel_mm: tuple[float, float]) -> bool:
    """Whether a mask that is known to be metal shows any."""
    return any(streak_alignment(hu, part, pixel_mm) >= FAINT_STREAKS for part in largest_parts(mask))


def streak_alignment(hu: np.ndarray, part: np.ndarray, pixel_mm: tuple[float, float]) -> float:
    """How well the edges in the soft tissue around some pixels `[pixel, 2]` point at them, from -1 to 1.

    That is the mean of cos(2 a), with a the angle between an edge and the line to the part. Noise gives 0, and the
    layers of tissue around a bone give less.
    """
    centre = part.mean(0)
    pitch_mm = np.array(pixel_mm)
    radius_mm = np.linalg.norm((part - centre) * pitch_mm, axis=1).max()
    reach = (radius_mm + REACH_MM) / pitch_mm
    first = (centre - reach).clip(0).astype(int)
    last = (centre + reach).astype(int) + 1
    around = hu[first[0] : last[0], first[1] : last[1]]
    down, right = ((np.arange(around.shape[axis]) + first[axis] - centre[axis]) * pitch_mm[axis] for axis in (0, 1))
    offsets = right + 1j * down[:, None]
    counted = (abs(offsets) > radius_mm + 3 * pitch_mm.max()) & (abs(offsets) < radius_mm + REACH_MM)
    least = min(LEAST_PIXELS, counted.sum() // 2 + 1)
    counted &= abs(ndimage.uniform_filter(around, 9)) < SOFT_TISSUE_HU

    rise_down, rise_right = (ndimage.gaussian_filter(around, 1, order)[counted] for order in ((1, 0), (0, 1)))
    slopes = (rise_right / pitch_mm[1] + 1j * rise_down / pitch_mm[0]) * pitch_mm.min()
    edges = -(slopes**2) / (abs(slopes) ** 2 + FAINTEST_SLOPE_HU**2)
    headings = offsets[counted] / abs(offsets[counted])
    return float((edges / headings**2).real.sum()) / max(len(edges), least)
