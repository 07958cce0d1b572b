"""Correct and reconstruct cone-beam projections."""

from __future__ import annotations

import math
import time

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..metal.cone import MetalInCone, search_slices_mm
from ..metal.correction import MOST_REPLACED
from ..record import Progress, Record, Result, silent
from ..settings import Settings
from ..tomo.cone import BackProjection
from ..tomo.geometry import ConeGeometry, Grid
from ..tomo.measurement import Panel
from ..truncation.cone import MissingRays, added_bins, by_slice, row_groups
from ..volume.volume import Volume, check_memory, check_shape
from .run import Run, percent
from .sinogram import output_grid

WIDEST_CONE_DEG = 9.0  # beyond this, FDK itself errs by well over 10 HU in a chest
_MAP_PIXEL_MM = 2.0


def correct_projections(
    projections: np.ndarray,
    geometry: ConeGeometry,
    settings: Settings,
    *,
    size: int,
    measured: np.ndarray | None = None,
    keep_sinogram: bool = False,
    progress: Progress = silent,
) -> Result:
    """Complete projections and reconstruct them by FDK in HU, on `size` x `size` pixels over `settings.fov_mm`.

    The slices cover what the detector sees at the axis, and the source's plane lies at z = 0.

    Args:
        projections: `[row, view, bin]` of line integrals, which may be mapped from a file.
        settings: With `metal`, the rays through metal are found and replaced.
        measured: True for the rays to keep; of the projections' shape, or one row's.
        keep_sinogram: Return the completed projections as well. Large ones are mapped from a temporary file.
    """
    began = time.perf_counter()
    grid = output_grid(size, settings.fov_mm)
    panel = Panel(projections, measured, geometry)
    count = max(1, round(len(panel) * geometry.centre_row_mm / geometry.slice_mm))
    check_shape((count, size, size))
    check_memory(4 * count * size**2)
    z_mm = geometry.slices_mm(len(panel), geometry.slice_mm)
    guides = len(row_groups(panel))
    run = Run(Record(settings=settings), progress, 2 * guides + 2 * len(search_slices_mm(panel)[0]) * settings.metal)

    values, metal = panel.copy() if keep_sinogram or settings.metal else panel.values, None
    if settings.metal:
        metal = MetalInCone(run, panel, grid.pixel_mm[0])
        metal.replace(values)
        run.record.slices += by_slice(metal.records, metal.z_mm, z_mm)
        if metal.records:
            run.record.account_for_metal([record.index for record in run.record.slices])
    missing = MissingRays(run, panel, values)
    run.record.slices += by_slice(missing.records, missing.heights_mm, z_mm)

    sums = _Sums(run, panel, missing, metal, grid, z_mm)
    blocks, before = list(panel.blocks(missing.rays)), added_bins(geometry.rays, missing.rays)[0]
    for number, views in enumerate(blocks):
        rays, known = missing.views(views)
        sums.add(rays, known, views)
        if keep_sinogram and views.start < projections.shape[1]:
            bins = slice(before, before + geometry.rays.bins)
            panel.write(values, (slice(None), views), rays[..., bins], ~known[..., bins])
        run.report([], guides * (number + 1) // len(blocks) - guides * number // len(blocks))
    voxels, generated, implant = sums.finish()

    if (widest := math.degrees(math.atan(abs(z_mm).max() / geometry.rays.source_to_centre_mm))) > WIDEST_CONE_DEG:
        limit_mm = geometry.rays.source_to_centre_mm * math.tan(math.radians(WIDEST_CONE_DEG))
        run.note(f"The cone reaches {widest:.0f} degrees. Slices beyond z = ±{limit_mm:.0f} mm are less exact.")
    run.record.finish(time.perf_counter() - began)

    def placed(part: np.ndarray) -> Volume:
        volume = Volume.from_array(part, (*grid.pixel_mm, geometry.slice_mm))
        volume.affine[2, 3] = z_mm[0]
        return volume

    return Result(
        volume=placed(voxels),
        generated=placed(generated),
        metal=placed(implant) if metal else None,
        record=run.record,
        sinogram=values if keep_sinogram else None,
    )


class _Sums:
    """What one pass over the completed views adds up: the slices, the generated share, and the metal to put back."""

    def __init__(
        self, run: Run, panel: Panel, missing: MissingRays, metal: MetalInCone | None, grid: Grid, z_mm: np.ndarray
    ) -> None:
        self._run, self._panel, self._grid = run, panel, grid
        self._sides, cone, heights_mm = added_bins(panel.cone.rays, missing.rays), panel.cone, panel.heights_mm

        def back_projection(grid: Grid, z_mm: np.ndarray, heights_mm: np.ndarray, filter: str | None) -> BackProjection:
            return BackProjection(grid, z_mm, cone.slice_mm, missing.rays, heights_mm, filter, run.device)

        self._images = back_projection(grid, z_mm, heights_mm, run.settings.filter)
        pixels = min(grid.shape[0], math.ceil(grid.size_mm[0] / _MAP_PIXEL_MM))
        # Rays that pass above or below the panel are repeats of its last row, so they count as generated.
        beyond_mm = np.concatenate(
            [[heights_mm[0] - cone.centre_row_mm], heights_mm, [heights_mm[-1] + cone.centre_row_mm]]
        )
        self._lost = back_projection(Grid.square(pixels, grid.size_mm[0] / pixels), z_mm, beyond_mm, None)
        self._crossing = metal.crossing if metal else None
        self._metal = metal.found(grid, z_mm, cone.slice_mm) if metal else {}
        if self._metal:
            self._removed = back_projection(grid, z_mm[list(self._metal)], heights_mm, run.settings.filter)

    def add(self, rays: Tensor, known: Tensor, views: slice) -> None:
        self._images.add(rays, views)
        if self._crossing is not None and views.start < self._crossing.shape[1]:
            trace = functional.pad(self._run.tensor(self._crossing[:, views]), self._sides) & known
            original = functional.pad(self._panel.views(views, self._run.device)[0], self._sides)
            if self._metal:
                self._removed.add((original - rays) * trace, views)
            known = known & ~trace
        self._lost.add(functional.pad((~known).float(), (0, 0, 0, 0, 1, 1), value=1), views)

    def finish(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slices in HU, the generated percentage, and the implant."""
        images, lost, seen = self._images.finish(), self._lost.finish(), torch.from_numpy(self._images.seen)

        def enlarged(plane: Tensor) -> Tensor:
            return functional.interpolate(plane[None, None].float(), self._grid.shape, mode="bilinear")[0, 0]

        generated, implant = np.empty(images.shape, np.uint8), np.zeros(images.shape, np.uint8)
        scale = seen / enlarged(torch.from_numpy(self._lost.seen)).clamp(min=1e-3)
        for index, share in enumerate(lost):
            generated[index] = percent(enlarged(share) * scale)
        if self._metal:
            for (index, metal), removed in zip(self._metal.items(), self._removed.finish(), strict=True):
                images[index] += removed * metal
                generated[index][metal.numpy()] = 0
                if not self._panel.truncated:
                    generated[index] = generated[index].clip(max=round(100 * MOST_REPLACED))
                implant[index] = metal.numpy()
        return images.sub_(1).mul_(1000).numpy(), generated, implant
