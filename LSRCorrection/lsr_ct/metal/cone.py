"""Find the metal in a cone-beam scan and replace its rays.

A trace moves across the rows as the source turns, so no row can be repaired alone. The metal is found in an FDK volume,
the slices around it are repaired there, and those are projected along the cone into the trace.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..pipelines.run import Run, hounsfield, slice_records
from ..record import SliceRecord
from ..settings import METAL_METHODS
from ..tomo.completion import Completion
from ..tomo.cone import BackProjection
from ..tomo.fbp import TURN
from ..tomo.geometry import Grid, z_interpolation
from ..tomo.inpainting import interpolate_gaps, taper
from ..tomo.measurement import Panel
from ..tomo.resampling import Resampler, dilate
from ..truncation.cone import added_bins
from ..truncation.sinogram import PATIENT_RADIUS_MM
from .baselines import tissue_classes
from .correction import MetalCorrector
from .reconstruction import Slices, body_outline
from .segmentation import RIM_PIXELS, finder_in
from .shadow import Shadow, thickened
from .sinogram import IMPLANT_SHARE, WIDEST_GRID
from .trace import Trace

THINNEST_SLICE_MM = 1.0


def search_slices_mm(panel: Panel) -> tuple[np.ndarray, float]:
    """Where the slices lie in which metal is sought, and their thickness."""
    slice_mm = max(panel.cone.centre_row_mm, THINNEST_SLICE_MM)
    return panel.cone.slices_mm(len(panel), slice_mm), slice_mm


class MetalInCone:
    """Works on a grid of its own that holds the whole patient. It reports each of its slices twice.

    Attributes:
        crossing: `[row, view, bin]`, true for the rays through metal; `None` if there is none.
        records: Their indices count `z_mm`.
    """

    def __init__(self, run: Run, panel: Panel, pixel_mm: float) -> None:
        self._run, self._panel, rays = run, panel, panel.cone.rays
        self._method = run.settings.method_for(METAL_METHODS)
        self.z_mm, self.slice_mm = search_slices_mm(panel)
        reach_mm = max(PATIENT_RADIUS_MM, panel.radius_mm + 50) * panel.truncated
        self._wide = Completion(rays, reach_mm, TURN).rays
        width_mm = 2 * max(panel.radius_mm, min(reach_mm, 2 * panel.radius_mm)) + 4 * rays.centre_bin_mm
        pixel_mm = max(min(pixel_mm, max(rays.centre_bin_mm, 1.0)), rays.centre_bin_mm / 2, width_mm / WIDEST_GRID)
        self._grid = Grid.square(2 * math.ceil(width_mm / pixel_mm / 2), pixel_mm)
        # A truncated scan's rim can be bright, and is no metal.
        field_mm = panel.radius_mm - RIM_PIXELS * pixel_mm * panel.truncated
        self._field = torch.from_numpy(self._grid.distance_mm() < field_mm)
        self.crossing: np.ndarray | None = None
        self.records: list[SliceRecord] = []

    def replace(self, into: np.ndarray) -> None:
        """Write the new rays into a copy of the panel's values."""
        run, count = self._run, len(self.z_mm)
        scan = self._reconstruct(self.z_mm, into)
        finder = finder_in(hounsfield(scan * self._field), self._grid, self.slice_mm, run.record)
        self._metal = torch.from_numpy(np.stack([finder.mask(index) for index in range(count)]))
        if not self._metal.any():
            run.report([], 2 * count)
            run.note("No metal was found, so no ray was replaced for it.")
            return
        candidates = torch.from_numpy(np.stack([finder.with_spurs(index) for index in range(count)]))
        shadow = Shadow(run, self._panel, self._grid, self.z_mm, self.slice_mm, candidates)
        self.crossing, band = shadow.crossing, shadow.band
        scan, metal, candidates = scan[band].clone(), self._metal[band], candidates[band]

        def bridged() -> Tensor:
            shadow.trace(metal)
            shadow.fill(into)
            return self._reconstruct(self.z_mm[band], into)

        images = bridged()
        if (tips := shadow.cast_by(candidates & ~dilate(metal), metal, images)).any():
            metal |= candidates & dilate(tips)
            images = bridged()
        thick = thickened(metal)
        indices = (band.start + thick.flatten(1).any(1).nonzero()[:, 0]).tolist()
        run.report([], 2 * count - len(indices))
        if run.learned:
            self._repair(images, scan, thick, indices, band.start)
            shadow.fill(into, images)
            return
        if self._method == "nmar":
            shadow.fill(into, tissue_classes(images, metal, self._grid.pixel_mm), normalised=True)
        self.records = slice_records(indices, "metal", self._method)
        run.report([], len(indices))

    def found(self, output: Grid, z_mm: np.ndarray, slice_mm: float) -> dict[int, Tensor]:
        """The metal in other slices, for those that hold any."""
        to_output, masks = Resampler(self._grid, output, self._metal.device).to_target, {}
        for index, weights in enumerate(torch.from_numpy(z_interpolation(z_mm, self.z_mm, slice_mm))):
            if (parts := self._metal[weights > 0]).any():
                masks[index] = (
                    to_output(torch.tensordot(weights[weights > 0], parts.float(), 1)[None])[0] > IMPLANT_SHARE
                )
        return masks

    def _reconstruct(self, z_mm: np.ndarray, values: np.ndarray) -> Tensor:
        run, panel, wide = self._run, self._panel, self._wide
        fdk = BackProjection(self._grid, z_mm, self.slice_mm, wide, panel.heights_mm, run.settings.filter, run.device)
        sides = added_bins(panel.cone.rays, wide)
        for views in panel.blocks(wide):
            given, known = (functional.pad(part, sides) for part in panel.views(views, run.device, values))
            fdk.add(taper(given, known, wide) if panel.truncated else interpolate_gaps(given, known), views)
            run.report([], 0)
        return fdk.finish()

    def _repair(self, images: Tensor, scan: Tensor, metal: Tensor, indices: list[int], first: int) -> None:
        """Improve `images`, whose trace was bridged, in the slices that hold metal. `first` is their first index."""
        run, grid = self._run, self._grid
        sample = [index - first for index in indices[:: max(1, len(indices) // 4)]]
        is_given = run.settings.threshold_hu is not None
        corrector = MetalCorrector(
            run, grid, body_outline(images[sample]), metal.any(0).numpy(), is_given, cupped=self._panel.truncated
        )
        for batch in run.batches(indices, self.z_mm, grid, corrector.searcher):
            rows = [index - first for index in batch]
            bridged, uncorrected, mask = (part[rows].to(run.device) for part in (images, scan, metal))
            # The slice gets back what its own trace held, but not the streaks that metal in other slices casts on it.
            trace = Trace(corrector.projector, mask)
            own_scan = bridged + trace.reconstruct(trace.excess(uncorrected - bridged))
            result = corrector(Slices(own_scan, mask, torch.ones_like(mask)), batch)
            records = {record.index: record for record in result.records}
            for index, tissue, implant in zip(batch, result.tissue.cpu(), result.implant.cpu(), strict=True):
                if index in records:
                    images[index - first], self._metal[index] = tissue, implant
                # The trace of a slice that the corrector left stays interpolated.
                self.records.append(records.get(index, SliceRecord(index=index, task="metal", method="linear")))
            run.report([], len(batch))
        # Each slice errs in its own way, and its neighbours have often lost other rays.
        own = torch.tensor(indices) - first
        below, above = (own - 1).clamp(min=0), (own + 1).clamp(max=len(images) - 1)
        images[own] = images[own].mul_(2).add_(images[below]).add_(images[above]).div_(4)
