"""What a volume must be before anything is done to it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence

import numpy as np

from ..errors import LsrError
from .volume import Volume

MAX_SIDE = 16384
MAX_VOXELS = 2**35  # 2048 x 2048 x 8192


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a `[k, j, i]` shape that no scan has. A header gives it, so this runs before anything is allocated."""
    spelled = " x ".join(map(str, reversed(shape)))
    if len(shape) != 3:
        raise LsrError(
            f"The image has {len(shape)} dimensions ({spelled}), as a time series or a colour image has. "
            "Save one grey 3D volume and give that."
        )
    if min(shape) < 1 or sorted(shape)[1] < 2:
        raise LsrError(f"The image is empty ({spelled} voxels). Export the scan again.")
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise LsrError(
            f"The image has {spelled} voxels; the limits are {MAX_SIDE} along a side and 2048 x 2048 x 8192 in all. "
            "Crop it or split it along the scan axis."
        )


def check_volume(volume: Volume) -> None:
    """Refuse anything but one finite grey value for each voxel of a real 3D grid."""
    voxels = volume.voxels
    check_shape(voxels.shape)
    if voxels.dtype.kind not in "iuf":
        raise LsrError(f"The voxels are of type {voxels.dtype}, not grey values. Give a CT volume.")
    if voxels.dtype.kind == "f" and not (np.isfinite(voxels.min()) and np.isfinite(voxels.max())):
        raise LsrError("The volume holds NaN or infinite values. Replace them, with -1000 where they stand for air.")
    steps = volume.affine[:3, :3]
    if not np.isfinite(volume.affine).all() or abs(np.linalg.det(steps)) <= 1e-3 * volume.spacing.prod():
        raise LsrError("The volume's spacing is zero or its axes coincide. Correct its geometry and save it again.")


def check_memory(stored_bytes: int) -> None:
    """Refuse a volume that cannot be held twice, as input and as result. Windows fails the allocation itself."""
    if sys.platform != "win32" and 2 * stored_bytes > (
        total := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    ):
        raise LsrError(
            f"The volume needs at least {2 * stored_bytes / 2**30:.0f} GiB of memory and this computer has "
            f"{total / 2**30:.0f}. Split it along the scan axis."
        )
