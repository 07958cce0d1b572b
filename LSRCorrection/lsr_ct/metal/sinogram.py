"""Replace the rays through metal in measured sinograms.

The slices are reconstructed and corrected on a grid that holds the whole patient, whatever part of it the result shows.
They are then projected into the trace.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from ..tomo.backends import Backend
from ..tomo.geometry import Grid
from ..tomo.inpainting import interpolate_gaps
from ..tomo.measurement import Measurement
from ..tomo.projector import metal_trace
from ..tomo.resampling import Resampler, blur
from .correction import MOST_REPLACED, Corrected, MetalCorrector
from .reconstruction import Slices
from .segmentation import RIM_PIXELS, MetalFinder

WIDEST_GRID = 640  # pixels; bounds the time and the memory
COARSEST_PIXEL_MM = 1.0  # unless the bins or `WIDEST_GRID` need more; coarser ones lose thin metal
IMPLANT_SHARE = 0.3  # of an output pixel, above which it keeps its uncorrected value
LEAST_CHORD = 0.5  # pixels of the implant that a ray must cross to be replaced in any case
LARGEST_EXCESS_MM = 12.0  # of water, by which a ray may differ from the tissue's; from 30 on, missed metal shows


class ReplacedMetal(NamedTuple):
    """`[row, column]` on the result's grid: a slice's implant, and the share of each pixel's rays that cross it."""

    implant: np.ndarray
    lost: np.ndarray


def working_grid(scan: Measurement, radius_mm: float, pixel_mm: float) -> tuple[Grid, np.ndarray]:
    """A grid of about this pixel size that holds a circle, and its pixels in which to seek metal."""
    bin_mm = scan.geometry.rays.centre_bin_mm
    width_mm = 2 * radius_mm + 4 * bin_mm
    pixel_mm = max(min(pixel_mm, max(bin_mm, COARSEST_PIXEL_MM)), width_mm / WIDEST_GRID)
    grid = Grid.square(2 * math.ceil(width_mm / pixel_mm / 2), pixel_mm)
    # A truncated scan's rim is bright, and is no metal.
    return grid, grid.distance_mm() < scan.radius_mm - RIM_PIXELS * pixel_mm * scan.truncated


class MetalInRays:
    """Carries slices from a scan's rays to `grid`, and from there back into the rays and on to the result's grid."""

    def __init__(self, scan: Measurement, output: Grid, filter: str, backend: Backend) -> None:
        self._scan = scan
        self._filter = filter
        self._backend = backend
        self.grid, field = working_grid(scan, scan.radius_mm, output.pixel_mm[0])
        self._field = backend.tensor(field)
        self._projector = backend.projector(self.grid, scan.geometry.rays)
        self._to_output = Resampler(self.grid, output, backend.device).to_target

    def reconstruct(self, batch: list[int]) -> Tensor:
        """The uncorrected slices."""
        return self._interpolated(*self._scan.read(batch, self._backend.device))

    def _interpolated(self, rays: Tensor, known: Tensor) -> Tensor:
        return self._projector.fbp(interpolate_gaps(rays, known), self._filter) * self._field

    def _trace(self, mask: Tensor) -> Tensor:
        return self._projector.from_parallel(metal_trace(mask, self._projector.parallel).float()) > 0.5

    def replace(
        self, corrector: MetalCorrector, finder: MetalFinder, hu: np.ndarray, batch: list[int], into: np.ndarray
    ) -> Corrected:
        """Correct the slices `hu` to f, and write X f + LI(p - X f) into the trace of a copy of the sinogram p."""
        images = self._backend.images(hu.astype(np.float32))
        mask = corrector.masks(finder, images, batch)
        given, known = self._scan.read(batch, self._backend.device)
        linear = self._interpolated(given, known & ~self._trace(mask))
        corrected = corrector(Slices(images, mask, self._field.expand_as(mask), linear), batch)
        generated = self._projector.project(corrected.tissue)
        trace = self._spoiled_rays(given - generated, known, mask, corrected)
        self._scan.replace(into, batch, generated + interpolate_gaps(given - generated, known & ~trace), trace & known)
        lost = self._projector.back_project(trace.float()) / math.pi
        return dataclasses.replace(corrected, lost=lost.clamp_(0, MOST_REPLACED))

    def _spoiled_rays(self, residual: Tensor, known: Tensor, mask: Tensor, corrected: Corrected) -> Tensor:
        """The rays through the implant, and those through the rest of the mask that the tissue does not explain.

        The mask also holds glow and bright streaks, whose rays were measured well and are better than any guess.
        """
        doubtful = self._trace((mask | corrected.implant) & corrected.changed)
        excess_mm = residual - interpolate_gaps(residual, known & ~doubtful)
        unexplained = functional.max_pool1d(excess_mm.abs() * known, 3, 1, 1) > LARGEST_EXCESS_MM
        chords_mm = self._projector.project(blur(corrected.implant, 0.5))
        return doubtful & (unexplained | (chords_mm > LEAST_CHORD * self.grid.pixel_mm[0]))

    def on_output(self, corrected: Corrected) -> list[ReplacedMetal]:
        implants = (self._to_output(corrected.implant) > IMPLANT_SHARE).cpu().numpy()
        lost = self._to_output(corrected.lost).half().cpu().numpy()
        return list(map(ReplacedMetal, implants, lost))


def restore_metal(images: Tensor, lost: Tensor, removed: Tensor, replaced: dict[int, ReplacedMetal]) -> np.ndarray:
    """Put the implants back into some rows of `images`, add their trace to `lost`, and return them.

    Args:
        removed: The reconstruction of what was taken out of the rays.
    """
    implants = np.zeros(images.shape, bool)
    for row, metal in replaced.items():
        implants[row] = metal.implant
        outside = images.new_tensor(~metal.implant)
        images[row] += removed[row] * (1 - outside)
        lost[row] = (lost[row] + lost.new_tensor(metal.lost)) * outside
    return implants
