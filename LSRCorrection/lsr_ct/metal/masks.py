"""The pixels of one slice whose rays are not trusted: metal, with the glow that touches it. Free of torch."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

METAL_HU = 2800.0
END_HU = 1200.0
"""Where an implant ends inside a slice, it still reaches this."""
END_SHARE = 0.7  # of its peak there, at which its edge is taken
NEIGHBOURS = np.ones((3, 3), bool)
THICKEST_STREAK = 2.3  # half its width, in pixels
THINNEST_CORE = 3.5  # likewise: thinner metal casts no streak that is as bright as itself


def without_streaks(bright: np.ndarray) -> np.ndarray:
    """Bright parts without the thin spurs that thick metal casts. Thin metal, such as a wire or a ring, stays whole."""
    mask = bright.copy()
    labels, _ = ndimage.label(bright, NEIGHBOURS)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        part = labels[box] == label
        depth = ndimage.distance_transform_edt(np.pad(part, 1))[1:-1, 1:-1]
        if depth.max() >= THINNEST_CORE:
            mask[box] &= ~part | (ndimage.distance_transform_edt(depth < THICKEST_STREAK) <= THICKEST_STREAK + 0.2)
    return mask


def implant_ends(hu: np.ndarray, mask: np.ndarray, beside: np.ndarray) -> np.ndarray:
    """What is left in this slice of the metal `beside` it, for the parts that its own `mask` misses."""
    ends = np.zeros(hu.shape, bool)
    labels, _ = ndimage.label(ndimage.maximum_filter(beside, 3), NEIGHBOURS)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        part = labels[box] == label
        if not mask[box][part].any():
            ends[box] |= part & (hu[box] >= max(END_HU, END_SHARE * hu[box][part].max()))
    return ends
