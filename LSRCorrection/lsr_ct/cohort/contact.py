"""The contact sheet of one scan."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..io.pictures import Tile, comparison
from ..result import Result
from ..volume.hounsfield import AIR_HU
from ..volume.stack import Stack
from ..volume.volume import Volume

ROWS = 4


def contact_rows(scan: Volume, result: Result) -> list[list[Tile]]:
    """Before, after and difference of slices spread over those that were corrected, on the result's grid."""
    stack = Stack(scan, result.record.settings)
    after = stack.upright(result.volume.voxels)
    corner = np.rint(np.linalg.solve(result.volume.affine, scan.affine[:, 3])[2::-1]).astype(int)
    scanned = np.zeros(result.volume.voxels.shape, bool)
    scanned[tuple(slice(at, at + size) for at, size in zip(corner, scan.voxels.shape, strict=True))] = True
    changed = sorted({entry.index for entry in result.record.slices}) or [stack.count // 2]
    rows = []
    for part in np.array_split(changed, min(ROWS, len(changed))):
        index = int(part[len(part) // 2])
        before = np.full(after.shape[1:], AIR_HU, np.float32)
        before[stack.upright(scanned)[index]] = stack.hu([index]).ravel()
        first, *others = comparison(before, stack.scale.to_hu(after[index]), stack.grid.pixel_mm)
        rows.append([replace(first, label=f"Slice {index}, before"), *others])
    return rows
