"""Tell from a volume's histogram whether it is in Hounsfield units."""

from __future__ import annotations

import numpy as np

AIR_HU = -1000.0
DARKEST_AIR_HU = -1100.0


def why_not_hu(voxels: np.ndarray) -> str | None:
    """What speaks against HU, or `None`."""
    if voxels.dtype.itemsize == 1:
        return "they have only 8 bits"
    if voxels.dtype.kind == "u":
        return "none is negative"
    return None
