"""Remove metal artifacts from a finished volume, by reprojecting it."""

import numpy as np

from ..pipelines.run import Run, hounsfield, percent
from ..record import Result, SliceRecord
from ..truncation.field import Field
from ..truncation.rim import FieldEdge
from ..volume.stack import Stack
from .correction import MetalCorrector
from .reconstruction import Slices, body_outline
from .segmentation import MetalFinder

NEIGHBOURS_MM = 5.0
SAMPLED_SLICES = 4


def correct_metal(run: Run, stack: Stack, field: Field, finder: MetalFinder, indices: list[int]) -> Result:
    """Only `indices`, the slices with metal, are touched."""
    corrected, generated, implant = (stack.blank(dtype) for dtype in (stack.voxels.dtype, np.uint8, np.uint8))
    corrected.voxels[:] = stack.volume.voxels
    sample = run.images(stack.hu(indices[:: max(1, len(indices) // SAMPLED_SLICES)]))
    body, metal = body_outline(sample), finder.anywhere(indices)
    corrector = MetalCorrector(run, stack.grid, body, metal, not finder.automatic, stack.roll)
    edge = FieldEdge(stack.grid, field, run.tensor(field.inside(stack.grid)))
    has_rim = edge.has_rim(sample)

    records: list[SliceRecord] = []
    without_streaks: list[int] = []
    for batch in run.batches(indices, stack.positions_mm, stack.grid, corrector.searcher):
        stored, hu = stack.voxels[batch], stack.hu(batch)
        scanned = np.stack([field.at(index).inside(stack.grid) for index in batch]) & ~stack.scale.is_padding(stored)
        original, inside = run.images(hu), run.tensor(scanned)
        # A truncated scan's cupping is set aside while the streaks are removed, or the prior would remove it too.
        scan = (edge.flattened(original) if has_rim else original) * inside
        result = corrector(Slices(scan, corrector.masks(finder, scan, batch), inside), batch)

        floor_hu, peak_hu = hu.min((1, 2), keepdims=True).clip(max=-1000), hu.max((1, 2), keepdims=True)
        values = stack.scale.from_hu(hounsfield(result.tissue + original - scan).clip(floor_hu, peak_hu))
        is_rim = scan < original - 1
        changed = np.isin(batch, [record.index for record in result.records])[:, None, None]
        changed = changed & scanned & ~(result.kept | is_rim).cpu().numpy()
        stack.upright(corrected.voxels)[batch] = np.where(changed, values, stored)
        stack.upright(generated.voxels)[batch] = percent(result.lost) * changed
        stack.upright(implant.voxels)[batch] = result.implant.cpu().numpy()
        records += result.records
        without_streaks += result.without_streaks
        run.report([], len(batch))

    streaked = [record.index for record in records if record.index not in without_streaks]
    clean = _apart_from(streaked, without_streaks, stack.positions_mm)
    stack.upright(corrected.voxels)[clean] = stack.voxels[clean]
    stack.upright(generated.voxels)[clean] = 0
    run.report([record for record in records if record.index not in clean], 0)
    run.record.account_for_metal(indices, clean)
    return Result(volume=corrected, generated=generated, metal=implant, record=run.record)


def _apart_from(streaked: list[int], others: list[int], positions_mm: np.ndarray) -> list[int]:
    """The others that have no streaked neighbour. Leaving single slices among corrected ones would flicker."""
    rows, columns = np.array(others, int)[:, None], np.array(streaked, int)
    near = (abs(rows - columns) <= 1) | (abs(positions_mm[rows] - positions_mm[columns]) <= NEIGHBOURS_MM)
    return rows[~near.any(1), 0].tolist()
