"""Which voxels of a result to outline as generated. Runs in the worker."""

from __future__ import annotations

import numpy as np
from lsr_ct.result import Result

MOSTLY_PERCENT = 50


def generated_region(result: Result) -> tuple[np.ndarray | None, list[int]]:
    """The mask cut to its bounding box, or `None` if it is empty, and the (i, j, k) of the box's first voxel.

    In a slice with metal every voxel has a few generated rays. Only those with mostly such rays count.
    """
    mask = result.generated.voxels >= MOSTLY_PERCENT
    spans = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    if not spans[0].size:
        return None, []
    return mask[tuple(slice(span[0], span[-1] + 1) for span in spans)], [int(span[0]) for span in spans[::-1]]
