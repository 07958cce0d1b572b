"""Remove metal artifacts from a finished volume, by reprojecting it."""

import numpy as np

from ..metal.segmentation import MetalFinder
from ..pipelines.run import Run, hounsfield, percent
from ..result import Result
from ..tasks.metal_rays import MetalRepair, body_outline
from ..tasks.traced import Traced
from ..tomo.filters import EXACT
from ..tomo.geometry import Grid, Rays
from ..truncation.field import Field
from ..truncation.rim import FieldEdge
from ..volume.stack import Stack


def virtual_rays(grid: Grid) -> Rays:
    """Parallel rays that cover the grid and lose none of its detail."""
    bin_mm = min(grid.pixel_mm)
    views = max(round(1.4 * max(grid.size_mm) / bin_mm), 32)
    return Rays.parallel(views, int(np.hypot(*grid.size_mm) / bin_mm) + 4, bin_mm)


def correct_metal(run: Run, stack: Stack, field: Field, finder: MetalFinder, indices: list[int]) -> Result:
    """The corrected volume and its generated share. Only `indices`, the slices with metal, are touched."""
    corrected, generated = stack.blank(stack.voxels.dtype), stack.blank(np.uint8)
    corrected.voxels[:] = stack.volume.voxels
    implant = stack.blank(np.uint8)
    projector = run.projector(stack.grid, virtual_rays(stack.grid))
    anywhere = np.zeros(stack.grid.shape, bool)
    for index in indices:
        anywhere |= finder.candidates(index)
    sample = run.images(stack.hu(indices[:: max(1, len(indices) // 4)]))
    repair = MetalRepair(run, stack.grid, body_outline(sample), anywhere, stack.roll)
    outside = ~field.inside(stack.grid)
    edge = FieldEdge(stack.grid, field, run.tensor(~outside))
    has_rim = edge.has_rim(sample)

    for batch in run.batches(indices, stack.positions_mm, stack.grid, repair.searcher):
        stored, hu = stack.voxels[batch], stack.hu(batch)
        original, padding = run.images(hu), stack.scale.is_padding(stored) | outside
        # A truncated scan's cupping is set aside while the streaks are removed, or the prior would remove it too.
        scan = edge.feathered(edge.flattened(original) if has_rim else original)
        metal, candidates = (
            run.tensor(np.stack([find(i) for i in batch])) for find in (finder.mask, finder.candidates)
        )
        traced = Traced(projector, EXACT, scan, projector.project(scan), metal).with_spurs(candidates)

        floor_hu, peak_hu = hu.min((1, 2), keepdims=True), hu.max((1, 2), keepdims=True)
        too_dark = padding | (hu <= floor_hu) & (floor_hu < -950)
        rim = scan < original - 1
        too_bright = run.tensor(hu >= (finder.ceiling_hu or np.inf)) & ~rim
        repaired = repair(traced, batch, (run.tensor(too_dark), too_bright))
        values = stack.scale.from_hu(
            hounsfield(repaired.images + (original - scan)).clip(floor_hu.clip(max=-1000), peak_hu)
        )
        changed = np.isin(batch, [record.index for record in repaired.records])[:, None, None]
        changed = changed & ~padding & ~(traced.metal | rim).cpu().numpy()
        stack.upright(corrected.voxels)[batch] = np.where(changed, values, stored)
        stack.upright(generated.voxels)[batch] = percent(traced.lost) * changed
        stack.upright(implant.voxels)[batch] = traced.metal.cpu().numpy()
        run.report(repaired.records, len(batch))
    return Result(volume=corrected, generated=generated, metal=implant, record=run.record)
