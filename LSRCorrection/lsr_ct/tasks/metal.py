"""Remove metal artifacts from a finished volume, by reprojecting it."""

import numpy as np

from ..detection.metal import MetalFinder
from ..tomo.filters import EXACT
from ..tomo.geometry import Grid, Rays
from ..volumes.stack import Stack
from ..volumes.volume import Volume
from .metal_rays import LearnedRepair, Traced, body_outline, canvas_for, repair_classically
from .run import Run, hounsfield, percent

STILL_METAL = 2.3  # a spur this dense without the rays through the solid metal is no streak


def virtual_rays(grid: Grid) -> Rays:
    """Parallel rays that cover the grid and lose none of its detail."""
    bin_mm = min(grid.pixel_mm)
    return Rays.parallel(max(round(1.4 * max(grid.size_mm) / bin_mm), 32), int(np.hypot(*grid.size_mm) / bin_mm) + 4, bin_mm)


def correct_metal(run: Run, stack: Stack, finder: MetalFinder, indices: list[int]) -> tuple[Volume, Volume]:
    """The corrected volume and its generated share. Only `indices`, the slices with metal, are touched."""
    corrected, generated = stack.blank(stack.volume.voxels.dtype), stack.blank(np.uint8)
    corrected.voxels[:] = stack.volume.voxels
    projector = run.projector(stack.grid, virtual_rays(stack.grid))
    learned = None
    if run.learned:
        metal = np.zeros(stack.grid.shape, bool)
        for index in indices:
            metal |= finder.mask(index)
        body = body_outline(run.images(stack.hu(indices[:: max(1, len(indices) // 4)])))
        learned = LearnedRepair(run, canvas_for(run, stack.grid, body, metal, stack.roll))

    for batch in run.batches(indices, stack.positions_mm, stack.grid, learned and learned.searcher):
        stored, hu = stack.voxels[batch], stack.hu(batch)
        padding = stack.scale.is_padding(stored)
        scan, metal_pixels = run.images(hu), run.tensor(np.stack([finder.mask(index) for index in batch]))
        traced = Traced(projector, EXACT, scan, projector.project(scan), metal_pixels)
        if finder.automatic:
            spurs = run.tensor(hu >= finder.threshold_hu) & ~metal_pixels & (traced.linear > STILL_METAL)
            if spurs.any():
                traced = Traced(projector, EXACT, scan, traced.rays, metal_pixels | spurs)
        floor_hu = hu.min()
        if learned:
            too_dark = padding | (hu <= floor_hu) & (floor_hu < -950)
            too_bright = hu >= (finder.ceiling_hu or np.inf)
            repaired = learned(traced, batch, run.tensor(too_dark), run.tensor(too_bright))
        else:
            repaired = repair_classically(traced, run.settings.method, batch)
        values = stack.scale.from_hu(hounsfield(repaired.images).clip(min(floor_hu, -1000), hu.max()))
        kept = padding | traced.metal.cpu().numpy()
        stack.upright(corrected.voxels)[batch] = np.where(kept, stored, values)
        stack.upright(generated.voxels)[batch] = percent(traced.lost) * ~kept
        run.report(repaired.records, len(batch))
    return corrected, generated
