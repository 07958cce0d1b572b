"""The pixels of one slice whose rays are not trusted: metal, with the glow that touches it. Free of torch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

METAL_HU = 2800.0  # under the end of the usual scales, which lies at 2976 to 3095 HU
END_HU = 1200.0
"""Where an implant ends inside a slice, it still reaches this."""
END_SHARE = 0.7  # of its peak there, at which its edge is taken
EDGE_SHARE = 0.36  # of its peak, at which metal ends on an extended scale
FAINTEST_PART = 0.25  # of the brightest
PARTIAL_SHARE = 0.7  # of the threshold: metal that fills only a part of the slice's thickness
PARTIAL_PIXELS = 4  # how far from the mask such metal is sought
BLACK_HU = -990.0  # a streak that reaches the dark end of the scale
NEIGHBOURS = np.ones((3, 3), bool)
THICKEST_STREAK = 2.3  # half its width, in pixels
THINNEST_CORE = 3.5  # likewise: thinner metal casts no streak that is as bright as itself


def _parts(mask: np.ndarray) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """The box around each connected part of a mask, and the part's pixels in that box."""
    labels, _ = ndimage.label(mask, NEIGHBOURS)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        yield box, labels[box] == label


def without_streaks(bright: np.ndarray) -> np.ndarray:
    """Bright parts without the thin spurs that thick metal casts. Thin metal, such as a wire or a ring, stays whole."""
    mask = bright.copy()
    for box, part in _parts(bright):
        depth = ndimage.distance_transform_edt(np.pad(part, 1))[1:-1, 1:-1]
        if depth.max() >= THINNEST_CORE:
            mask[box] &= ~part | (ndimage.distance_transform_edt(depth < THICKEST_STREAK) <= THICKEST_STREAK + 0.2)
    return mask


def without_glow(hu: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mask cut back to a pixel beyond where the metal ends, which only an extended scale shows.

    Parts that are far fainter than the brightest are dropped with the glow. A scale that ends near 3000 HU loses none.
    """
    solid = np.zeros_like(mask)
    faintest_hu = FAINTEST_PART * hu[mask].max(initial=0)
    for box, part in _parts(mask):
        peak_hu = hu[box][part].max()
        if peak_hu >= faintest_hu:
            # Dense metal may be darker in its middle.
            core = ndimage.binary_fill_holes(part & (hu[box] >= EDGE_SHARE * peak_hu))
            solid[box] |= ndimage.binary_dilation(core) & part
    return solid


def with_partial_volume(hu: np.ndarray, mask: np.ndarray, threshold_hu: float) -> np.ndarray:
    """The mask widened to where light metal fills a part of the slice's thickness, and casts streaks from there too.

    What is that bright around dense metal is glow. Dense metal shows by a black streak, or on an extended scale.
    """
    light = mask.copy()
    labels, _ = ndimage.label(ndimage.maximum_filter(mask, 2 * PARTIAL_PIXELS + 1), NEIGHBOURS)
    dense = (labels > 0) & ((hu < BLACK_HU) | (hu > 2 * threshold_hu))
    light[np.isin(labels, labels[dense])] = False
    dim = (hu >= PARTIAL_SHARE * threshold_hu) & (hu < threshold_hu)
    return mask | ndimage.binary_dilation(light, NEIGHBOURS, PARTIAL_PIXELS, dim)


def implant_ends(hu: np.ndarray, mask: np.ndarray, beside: np.ndarray) -> np.ndarray:
    """What is left in this slice of the metal `beside` it, for the parts that its own `mask` misses."""
    ends = np.zeros(hu.shape, bool)
    for box, part in _parts(ndimage.maximum_filter(beside, 3)):
        if not mask[box][part].any():
            ends[box] |= part & (hu[box] >= max(END_HU, END_SHARE * hu[box][part].max()))
    return ends
