"""Find the metal in measured sinograms and replace its rays."""

import math

import numpy as np
import torch
from torch import Tensor

from ..detection.metal import bright_parts, solid_metal
from ..tomo.geometry import Grid
from ..tomo.inpainting import bridge
from .measurement import Measurement
from .metal_rays import MetalRepair, body_outline
from .run import Run, hounsfield
from .traced import Traced


def find_metal(images: Tensor, threshold_hu: float | None) -> Tensor:
    slices = hounsfield(images)
    masks = [solid_metal(hu, bright_parts(hu)) if threshold_hu is None else hu >= threshold_hu for hu in slices]
    return torch.tensor(np.stack(masks), device=images.device)


class MetalInRays:
    """Works on a grid of its own that holds the whole patient, whatever part the user wants reconstructed."""

    def __init__(self, run: Run, measurement: Measurement, pixel_mm: float) -> None:
        self._run, self._measurement, rays = run, measurement, measurement.geometry.rays
        width_mm = 2 * measurement.radius_mm + 4 * rays.centre_bin_mm
        pixel_mm = max(min(pixel_mm, max(rays.centre_bin_mm, 1.0)), width_mm / 640)
        self._grid = Grid.square(2 * math.ceil(width_mm / pixel_mm / 2), pixel_mm)
        self._projector = run.projector(self._grid, rays)
        # A truncated scan's rim is bright, and is no metal.
        self._field = run.tensor(
            self._grid.distance_mm() < measurement.radius_mm - 5 * pixel_mm * measurement.truncated
        )

    def _traced(self, indices: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        rays = bridge(*self._measurement.read(indices, self._run.device))
        scan = self._projector.fbp(rays, self._run.settings.filter) * self._field
        return scan, rays, find_metal(scan, self._run.settings.threshold_hu)

    def replace(self, into: np.ndarray, crossing: np.ndarray) -> list[int]:
        """Write the new rays into a copy of the sinogram, mark them in `crossing`, and return the slices with metal."""
        run, grid, count = self._run, self._grid, len(self._measurement)
        positions_mm = np.arange(count) * self._measurement.geometry.slice_mm
        indices, anywhere, body = [], np.zeros(grid.shape, bool), np.zeros(grid.shape, bool)
        for batch in run.batches(range(count), positions_mm, grid):
            scan, _, metal = self._traced(batch)
            indices += [index for index, mask in zip(batch, metal, strict=True) if mask.any()]
            anywhere |= metal.any(0).cpu().numpy()
            body |= body_outline(scan)
            run.report([], 0)
        run.report([], count - len(indices))
        if not indices:
            run.note("No metal was found, so no ray was replaced for it.")
            return []
        repair = MetalRepair(run, grid, body, anywhere)
        for batch in run.batches(sorted(indices), positions_mm, grid, repair.searcher):
            traced = Traced(self._projector, run.settings.filter, *self._traced(batch))
            repaired = repair(traced, batch)
            self._measurement.replace(into, batch, repaired.rays, traced.trace)
            crossing[batch] = traced.trace.cpu().numpy()
            run.report(repaired.records, len(batch))
        return indices
