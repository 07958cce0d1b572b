"""Find the metal in measured sinograms and replace its rays."""

import math

import numpy as np
import torch
from torch import Tensor

from ..pipelines.run import Run, hounsfield
from ..tomo.geometry import Grid
from ..tomo.inpainting import interpolate_gaps
from ..tomo.measurement import Measurement
from ..tomo.projector import metal_trace
from ..tomo.resampling import Resampler
from .correction import MetalCorrector
from .reconstruction import Slices, body_outline
from .segmentation import RIM_PIXELS, finder_in

WIDEST_GRID = 640
IMPLANT_SHARE = 0.3  # of an output pixel, above which it keeps its uncorrected value


class MetalInRays:
    """Works on a grid of its own that holds the whole patient, whatever part of it `output` shows.

    The slices are reconstructed and corrected there, and then projected into the trace.
    """

    def __init__(self, run: Run, measurement: Measurement, output: Grid) -> None:
        self._run, self._measurement, rays = run, measurement, measurement.geometry.rays
        width_mm = 2 * measurement.radius_mm + 4 * rays.centre_bin_mm
        pixel_mm = max(min(output.pixel_mm[0], max(rays.centre_bin_mm, 1.0)), width_mm / WIDEST_GRID)
        self._grid = Grid.square(2 * math.ceil(width_mm / pixel_mm / 2), pixel_mm)
        self._projector = run.projector(self._grid, rays)
        self._to_output = Resampler(self._grid, output, run.device).to_target
        # A truncated scan's rim is bright, and is no metal.
        radius_mm = measurement.radius_mm - RIM_PIXELS * pixel_mm * measurement.truncated
        self._field = run.tensor(self._grid.distance_mm() < radius_mm)
        self._found: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def replace(self, into: np.ndarray) -> None:
        """Write the new rays into a copy of the sinogram."""
        run, grid, measurement = self._run, self._grid, self._measurement
        hu, body = np.empty((len(measurement), *grid.shape), np.int16), np.zeros(grid.shape, bool)
        for batch in run.batches(range(len(measurement)), measurement.positions_mm, grid):
            scan = (
                self._projector.fbp(interpolate_gaps(*measurement.read(batch, run.device)), run.settings.filter)
                * self._field
            )
            hu[batch] = np.rint(hounsfield(scan)).clip(-32768, 32767)
            body |= body_outline(scan)
            run.report([], 0)
        finder = finder_in(hu, grid, measurement.geometry.slice_mm, run.record)
        indices = finder.slices(range(len(hu)))
        run.report([], len(hu) - len(indices))
        if not indices:
            run.note("No metal was found, so no ray was replaced for it.")
            return

        corrector = MetalCorrector(
            run, grid, body, finder.anywhere(indices), not finder.automatic, cupped=measurement.truncated
        )
        for batch in run.batches(indices, measurement.positions_mm, grid, corrector.searcher):
            scan = run.images(hu[batch].astype(np.float32))
            mask = corrector.masks(finder, scan, batch)
            result = corrector(Slices(scan, mask, self._field.expand_as(mask)), batch)
            changed = run.tensor(np.isin(batch, [record.index for record in result.records]))[:, None, None]
            self._fill(into, batch, result.tissue, (mask | result.implant) & changed)
            implants, lost = (self._to_output(image).cpu().numpy() for image in (result.implant, result.lost * changed))
            for row, index in enumerate(batch):
                self._found[index] = implants[row] > IMPLANT_SHARE, lost[row].astype(np.float16)
            run.report(result.records, len(batch))
        run.record.account_for_metal(indices)

    def _fill(self, into: np.ndarray, indices: list[int], tissue: Tensor, mask: Tensor) -> None:
        """p_tissue + LI(p - p_tissue) in the mask's trace."""
        given, known = self._measurement.read(indices, self._run.device)
        trace = self._projector.from_parallel(metal_trace(mask, self._projector.parallel).to(torch.float32)) > 0.5
        generated = self._projector.project(tissue)
        self._measurement.replace(
            into, indices, generated + interpolate_gaps(given - generated, known & ~trace), trace & known
        )

    def found(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """On the output grid, a slice's implant and the share of each pixel's rays that cross it. Given out once."""
        return self._found.pop(index, None)
