"""Replace the rays through metal in a cone-beam scan.

A trace moves across the rows as the source turns, so no row can be repaired alone. The metal is found in an FDK volume,
the slices around it are repaired there, and those are projected along the cone into the trace.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..record import Advance, SliceRecord
from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.completion import Completion
from ..tomo.cone import ConeProjector
from ..tomo.fbp import TURN
from ..tomo.geometry import Grid, z_interpolation
from ..tomo.inpainting import interpolate_gaps, taper
from ..tomo.measurement import Panel
from ..tomo.resampling import Resampler, dilate
from ..truncation.sinogram import patient_radius_mm
from .baselines import tissue_classes
from .correction import MetalCorrector, Networks
from .reconstruction import Slices, body_outline
from .segmentation import MetalFinder
from .shadow import Shadow, thickened
from .sinogram import IMPLANT_SHARE, working_grid
from .trace import Trace
from .volume import SAMPLED_SLICES

THINNEST_SLICE_MM = 1.0  # thinner ones would add noise and time, and find no more metal


def search_slices_mm(panel: Panel) -> tuple[np.ndarray, float]:
    """Where the slices lie in which metal is sought, and their thickness."""
    slice_mm = max(panel.cone.centre_row_mm, THINNEST_SLICE_MM)
    return panel.cone.slices_mm(len(panel), slice_mm), slice_mm


class MetalSlices:
    """The slices in which metal is sought. They hold the whole patient, whatever part of it the result shows.

    Attributes:
        field: `[row, column]`, the pixels of `grid` that may hold metal.
    """

    def __init__(self, panel: Panel, pixel_mm: float, filter: str, backend: Backend) -> None:
        self.panel = panel
        self.backend = backend
        self.z_mm, self.slice_mm = search_slices_mm(panel)
        self._filter = filter
        rays = panel.cone.rays
        reach_mm = patient_radius_mm(panel)
        self._wide = Completion(rays, reach_mm * panel.truncated, TURN)
        radius_mm = min(reach_mm, 2 * panel.radius_mm)
        self.grid, field = working_grid(panel, radius_mm, max(pixel_mm, rays.centre_bin_mm / 2))
        self.field = torch.from_numpy(field)
        self.projector = ConeProjector(self.grid, self.z_mm, self.slice_mm, rays, panel.heights_mm, backend.device)

    def reconstruct(self, values: np.ndarray, advance: Advance, band: slice = slice(None)) -> Tensor:
        """The FDK of a copy of the panel's values, on the CPU. Truncated views are tapered."""
        wide = self._wide.rays
        fdk = dataclasses.replace(self.projector, z_mm=self.z_mm[band], rays=wide).back_projection(self._filter)
        for views in self.panel.blocks(wide):
            given, known = self.panel.views(views, self.backend.device, values)
            given = functional.pad(given, self._wide.added_bins)
            known = functional.pad(known, self._wide.added_bins)
            fdk.add(taper(given, known, wide) if self.panel.truncated else interpolate_gaps(given, known), views)
            advance(0)
        return fdk.finish()


@dataclass(frozen=True, eq=False)
class MetalBand:
    """The slices that the rays through metal cross. Indices count all of `slices`.

    Attributes:
        metal: The mask in all of `slices`. `repair` puts the implant without its glow there.
        indices: The slices to repair.
        traced: The mask whose trace was replaced, in the band alone.
        uncorrected: The band's slices as they were measured.
        images: The same with the trace interpolated. `repair` improves them.
    """

    slices: MetalSlices
    shadow: Shadow
    metal: Tensor
    indices: list[int]
    traced: Tensor
    uncorrected: Tensor
    images: Tensor

    def _rows(self, indices: list[int]) -> list[int]:
        return [index - self.shadow.band.start for index in indices]

    def corrector(self, settings: Settings, networks: Networks) -> MetalCorrector:
        slices = self.slices
        body = body_outline(self.images[self._rows(self.indices[:: max(1, len(self.indices) // SAMPLED_SLICES)])])
        metal = self.traced.any(0).numpy()
        is_given = settings.threshold_hu is not None
        return MetalCorrector(
            settings, slices.backend, networks, slices.grid, body, metal, obey=is_given, cupped=slices.panel.truncated
        )

    def repair(self, corrector: MetalCorrector, batch: list[int]) -> list[SliceRecord]:
        """Correct some slices in place. One that the corrector leaves stays interpolated."""
        rows = self._rows(batch)
        device = self.slices.backend.device
        linear = self.images[rows].to(device)
        mask = self.traced[rows].to(device)
        # The slice gets back what its own trace held, but not the streaks that metal in other slices casts on it.
        trace = Trace(corrector.projector, mask)
        scan = linear + trace.reconstruct(trace.excess(self.uncorrected[rows].to(device) - linear))
        corrected = corrector(Slices(scan, mask, torch.ones_like(mask), linear), batch)
        self.images[rows] = torch.where(corrected.changed, corrected.tissue, linear).cpu()
        self.metal[batch] = torch.where(corrected.changed.cpu(), corrected.implant.cpu(), self.metal[batch])
        records = {record.index: record for record in corrected.records}
        return [records.get(index, SliceRecord(index=index, task="metal", method="linear")) for index in batch]

    def fill(self, method: str, into: np.ndarray) -> None:
        """Project the slices into the trace of a copy of the panel's values. For `linear` that is done already."""
        images = self.images
        if method == "nmar":
            classes = tissue_classes(images, self.metal[self.shadow.band], self.slices.grid.pixel_mm)
            self.shadow.fill(into, classes, normalised=True)
        elif method == "lsr":
            # Each slice errs in its own way, and its neighbours have often lost other rays.
            own = torch.tensor(self._rows(self.indices))
            below = (own - 1).clamp(min=0)
            above = (own + 1).clamp(max=len(images) - 1)
            images[own] = images[own].mul_(2).add_(images[below]).add_(images[above]).div_(4)
            self.shadow.fill(into, images)

    def on_output(self, output: Grid, z_mm: np.ndarray, slice_mm: float) -> dict[int, Tensor]:
        """The metal in the result's slices, for those that hold any."""
        resampler = Resampler(self.slices.grid, output, self.metal.device)
        masks = {}
        for index, weights in enumerate(torch.from_numpy(z_interpolation(z_mm, self.slices.z_mm, slice_mm))):
            parts = self.metal[weights > 0]
            if parts.any():
                share = torch.tensordot(weights[weights > 0], parts.float(), 1)
                masks[index] = resampler.to_target(share[None])[0] > IMPLANT_SHARE
        return masks


def trace_metal(
    slices: MetalSlices, scan: Tensor, finder: MetalFinder, into: np.ndarray, advance: Advance
) -> MetalBand | None:
    """Interpolate the trace of the metal in `scan`, in a copy of the panel's values. `None` if there is no metal."""
    metal = torch.from_numpy(np.stack([finder.mask(index) for index in range(len(scan))]))
    if not metal.any():
        return None
    candidates = torch.from_numpy(np.stack([finder.with_spurs(index) for index in range(len(scan))]))
    shadow = Shadow(slices.panel, slices.projector, candidates, slices.backend, advance)
    band = shadow.band
    solid = metal[band]  # a view
    candidates = candidates[band]

    def interpolated() -> Tensor:
        shadow.trace(solid)
        shadow.fill(into)
        return slices.reconstruct(into, advance, band)

    images = interpolated()
    tips = shadow.cast_by(candidates & ~dilate(solid), solid, images)
    if tips.any():
        solid |= candidates & dilate(tips)
        images = interpolated()
    traced = thickened(solid)
    indices = (band.start + traced.flatten(1).any(1).nonzero()[:, 0]).tolist()
    return MetalBand(slices, shadow, metal, indices, traced, scan[band].clone(), images)
