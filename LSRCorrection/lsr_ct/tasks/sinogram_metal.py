"""Find the metal in measured sinograms and replace its rays."""

import math

import numpy as np
from torch import Tensor

from ..metal.segmentation import bright_parts, solid_metal
from ..pipelines.run import Run, hounsfield
from ..tomo.geometry import Grid
from ..tomo.inpainting import bridge
from ..tomo.measurement import Measurement
from ..tomo.resampling import Resampler
from .metal_rays import MetalRepair, body_outline
from .traced import Traced

_WIDEST_GRID = 640


class MetalInRays:
    """Works on a grid of its own that holds the whole patient, whatever part of it `output` shows."""

    def __init__(self, run: Run, measurement: Measurement, output: Grid) -> None:
        self._run, self._measurement, rays = run, measurement, measurement.geometry.rays
        width_mm = 2 * measurement.radius_mm + 4 * rays.centre_bin_mm
        pixel_mm = max(min(output.pixel_mm[0], max(rays.centre_bin_mm, 1.0)), width_mm / _WIDEST_GRID)
        self._grid = Grid.square(2 * math.ceil(width_mm / pixel_mm / 2), pixel_mm)
        self._projector = run.projector(self._grid, rays)
        self._to_output = Resampler(self._grid, output, run.device).there
        # A truncated scan's rim is bright, and is no metal.
        radius_mm = measurement.radius_mm - 5 * pixel_mm * measurement.truncated
        self._field = run.tensor(self._grid.distance_mm() < radius_mm)
        self._found: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def _read(self, indices: list[int]) -> tuple[Tensor, Tensor, np.ndarray]:
        """The uncorrected slices, their parallel rays, and what may be metal in them."""
        rays = self._projector.to_parallel(bridge(*self._measurement.read(indices, self._run.device)))
        scan = self._projector.parallel.fbp(rays, self._run.settings.filter) * self._field
        given = self._run.settings.threshold_hu
        return scan, rays, np.stack([bright_parts(hu) if given is None else hu >= given for hu in hounsfield(scan)])

    def _traced(self, indices: list[int]) -> Traced:
        run, (scan, rays, candidates) = self._run, self._read(indices)
        solid = candidates
        if run.settings.threshold_hu is None:
            solid = np.stack([solid_metal(hu, parts) for hu, parts in zip(hounsfield(scan), candidates, strict=True)])
        traced = Traced(self._projector.parallel, run.settings.filter, scan, rays, run.tensor(solid))
        return traced.with_spurs(run.tensor(candidates))

    def replace(self, into: np.ndarray) -> None:
        """Write the new rays into a copy of the sinogram."""
        run, grid, measurement = self._run, self._grid, self._measurement
        indices, anywhere, body = [], np.zeros(grid.shape, bool), np.zeros(grid.shape, bool)
        for batch in run.batches(range(len(measurement)), measurement.positions_mm, grid):
            scan, _, metal = self._read(batch)
            indices += [index for index, mask in zip(batch, metal, strict=True) if mask.any()]
            anywhere |= metal.any(0)
            body |= body_outline(scan)
            run.report([], 0)
        run.report([], len(measurement) - len(indices))
        if not indices:
            run.note("No metal was found, so no ray was replaced for it.")
            return
        repair = MetalRepair(run, grid, body, anywhere)
        for batch in run.batches(sorted(indices), measurement.positions_mm, grid, repair.searcher):
            traced = self._traced(batch)
            repaired = repair(traced, batch)
            trace = self._projector.from_parallel(traced.trace.float()) > 0.5
            generated, (given, known) = (
                self._projector.from_parallel(repaired.rays),
                measurement.read(batch, run.device),
            )
            measurement.replace(into, batch, generated + bridge(given - generated, known & ~trace), trace & known)
            metal, lost = (self._to_output(image).cpu().numpy() for image in (traced.metal, traced.lost))
            for row, index in enumerate(batch):
                self._found[index] = metal[row] > 0.4, lost[row].astype(np.float16)
            run.report(repaired.records, len(batch))

    def found(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """On the output grid, a slice's metal and the share of each pixel's rays that cross it. Given out once."""
        return self._found.pop(index, None)
