"""Fill the rays that were never measured: past the detector's edge, in missing views, or in dead channels."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ..pipelines.run import Run, slice_records
from ..prior.checks import misfit_hu, why_not_extend, why_not_trust
from ..prior.prior import Encoding, ray_coverage
from ..prior.search import Misfit, SearchBudget, haze_penalty, pixel_misfit, ray_misfit, weighted_sum
from ..record import SliceRecord
from ..settings import TRUNCATION_METHODS
from ..tomo.completion import Completion
from ..tomo.fbp import TURN, Sweep
from ..tomo.geometry import Rays
from ..tomo.inpainting import interpolate_gaps, nearest_measured, taper
from ..tomo.measurement import Measurement
from ..tomo.resampling import CoarseRays, Resampler, blur
from .baselines import complete_classically

BUDGET = SearchBudget(first_steps=30, next_steps=10, pull=5e-5, rate=0.1)
TRUNCATION_BUDGET = SearchBudget(first_steps=40, next_steps=10, pull=1e-5, rate=0.15)
TAUGHT_VIEWS = 300  # the views in half a turn with which the encoder was trained
HOLD, SHARPEN = 3e3, 0.5
FADE_MM = 40.0
PATIENT_RADIUS_MM = 256.0
SPARSE_STEP = np.radians(1.0)


class Filler:
    """Decides which rays a full scan would add, and what fills them."""

    def __init__(self, run: Run, measurement: Measurement) -> None:
        self._task = "truncation" if measurement.truncated else "missing-rays"
        reach_mm = (
            max(PATIENT_RADIUS_MM, measurement.radius_mm + 50) if measurement.truncated else measurement.radius_mm
        )
        self.completion = completion = Completion(
            measurement.geometry.rays, reach_mm * measurement.truncated, SPARSE_STEP if run.learned else TURN
        )
        self._method, self._learned, self.searcher = "water-cylinder", None, None
        if completion.rays == measurement.geometry.rays and measurement.measured.all():
            if not run.settings.metal:
                run.note("No ray is missing and the patient lies inside the field, so the scan was only reconstructed.")
            return
        if not run.learned:
            self._method = self._method if run.settings.metal else run.settings.method_for(TRUNCATION_METHODS)
            return
        used = completion.widen(torch.from_numpy(measurement.used)[None])[0].numpy()
        zoom = max(0.6, (reach_mm + 6 * (not measurement.truncated)) / (run.prior.canvas().size_mm[0] / 2))
        learned = LearnedCompletion(run, completion.rays, used, zoom, truncated=measurement.truncated)
        if measurement.truncated and used.any(1).all() and run.prior.architecture.reads_damage:
            sample = sorted({len(measurement) * sixth // 6 for sixth in (1, 3, 5)})
            if cause := learned.why_not(*map(completion.widen, measurement.read(sample, run.device))):
                run.note(f"The model does not fit this scan ({cause}), so water cylinders extended it.")
                return
        self._learned, self.searcher = learned, learned.searcher

    def fill(self, sinograms: Tensor, measured: Tensor, indices: list[int]) -> tuple[Tensor, list[SliceRecord]]:
        if measured.all():
            return sinograms, []
        if self._learned:
            return self._learned(sinograms, measured, indices, self._task)
        completed = complete_classically(self._method, sinograms, measured, self.completion.rays)
        return completed, slice_records(indices, self._task, self._method)


class LearnedCompletion:
    """Fills unmeasured rays from the prior (Eq. 2 and 3 of Kabelac et al., Med Phys 2025).

    Args:
        used: `[view, bin]`, true for the rays that any slice measured.
        zoom: Of the prior's canvas, which must hold everything that the rays cross.
    """

    def __init__(self, run: Run, rays: Rays, used: np.ndarray, zoom: float, *, truncated: bool) -> None:
        self._run, self._rays, self._grid = run, rays, run.prior.canvas(zoom)
        self._truncated = truncated
        self.searcher = run.searcher(TRUNCATION_BUDGET if truncated else BUDGET)
        self._wider = Resampler(self._grid, run.prior.canvas(1.1 * zoom), run.device)
        grid, pixel_mm = self._grid, self._grid.pixel_mm[0]
        self._projector = run.projector(grid, rays)
        self._coarse = CoarseRays(rays, used, pixel_mm, np.pi / TAUGHT_VIEWS)
        self._coarse_projector = run.projector(grid, self._coarse.rays)
        reach_mm = min(abs(rays.distances_mm).max(), grid.size_mm[0] / 2)
        self._support = run.tensor(grid.distance_mm() < reach_mm - pixel_mm)
        # The encoder was taught on tapered views that reach the canvas's corners.
        self._wide = Completion(self._coarse.rays, float(np.hypot(*grid.size_mm)) / 2, step=TURN)
        self._wide_projector = run.projector(grid, self._wide.rays)
        views = np.pi / Sweep.of(self._coarse.rays, TURN if rays.is_fan else np.pi).step
        self._density = views / TAUGHT_VIEWS if views < 0.4 * TAUGHT_VIEWS else 1.0

    def _coarsen(self, sinograms: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
        """The coarse rays, and how much each counts."""
        weights = self._coarse.share(measured) * (self._coarse.share(past_the_ends(measured) > 0) == 0)
        return self._coarse.resample(taper(sinograms, measured, self._rays)), weights

    def _estimate(self, coarse: Tensor, weights: Tensor) -> tuple[Encoding, Tensor, Tensor]:
        """The encoder's answer, with the classical image and the coverage that it started from."""
        wide, projector = self._wide, self._wide_projector
        image = projector.fbp(taper(wide.widen(coarse), wide.widen(weights) > 0, wide.rays), "ram-lak")
        coverage = ray_coverage(projector, wide.widen(weights)) * self._density
        estimate = self._run.prior.encode(image, coverage, mirror=True)
        if self._truncated:  # the level inside the field rests on the encoder, so a second zoom is averaged in
            seen = self._wider.to_target(image), self._wider.to_target(coverage)
            other = self._wider.to_source(self._run.prior.encode(*seen, mirror=True).images)
            estimate = dataclasses.replace(estimate, images=(estimate.images + other) / 2)
        return estimate, image, coverage

    def _misfit_hu(self, images: Tensor, coarse: Tensor, weights: Tensor, coverage: Tensor) -> Tensor:
        residual = interpolate_gaps(coarse - self._coarse_projector.project(images), weights > 0)
        trusted = (images > 0.6) & (coverage > 0.9 * coverage.amax((1, 2), keepdim=True))
        return misfit_hu(self._coarse_projector.fbp(residual), trusted, self._grid.pixel_mm[0])

    def why_not(self, sinograms: Tensor, measured: Tensor) -> str | None:
        """The reason not to extend truncated sinograms like these, if there is one."""
        estimate, image, coverage = self._estimate(*self._coarsen(sinograms, measured))
        inside, pixel_mm = coverage > 0.97 * coverage.amax(), self._grid.pixel_mm[0]
        difference = image - estimate.images
        unbiased = image - blur(difference * inside, 8 / pixel_mm) / blur(inside, 8 / pixel_mm).clamp(min=1e-3)
        misfits = misfit_hu(unbiased - estimate.images, inside, pixel_mm)
        return why_not_extend(unbiased, estimate.images, inside, pixel_mm, misfits) or why_not_trust(estimate, inside)

    def __call__(
        self, sinograms: Tensor, measured: Tensor, indices: list[int], task: str
    ) -> tuple[Tensor, list[SliceRecord]]:
        """The completed sinograms, which keep every measured ray."""
        coarse, weights = self._coarsen(sinograms, measured)
        estimate, _, coverage = self._estimate(coarse, weights)

        def misfit() -> Misfit:
            on_rays = ray_misfit(self._coarse_projector, coarse, weights)
            terms: list[tuple[float, Misfit]] = [(1, lambda images, rows: on_rays(images * self._support, rows))]
            if self._truncated:
                # The measured rays hardly fix the level inside the field, so a free search drifts away from it.
                held = pixel_misfit(estimate.images, (coverage == 1).float(), block=max(1, self._grid.shape[0] // 16))
                terms += [(HOLD, held), (SHARPEN, haze_penalty(coverage < 1))]
            return weighted_sum(*terms)

        images, steps = self.searcher.solve(indices, estimate, misfit)
        images = images * self._support
        generated = self._projector.project(images)
        # Carry the last of the misfit into the generated rays, so that they join the measured ones without a step.
        residual = blur((sinograms - generated) * measured, (0, 1.5)) / blur(measured, (0, 1.5)).clamp(min=1e-3)
        fade = torch.exp(past_the_ends(measured) * (-self._rays.centre_bin_mm / FADE_MM))
        generated = generated + interpolate_gaps(residual, measured) * fade
        records = slice_records(indices, task, "lsr", self._misfit_hu(images, coarse, weights, coverage), steps)
        return torch.where(measured, sinograms, generated), records


def past_the_ends(measured: Tensor) -> Tensor:
    """How many bins each ray lies beyond the outermost measured ray of its view."""
    below, above = nearest_measured(measured)
    bins = torch.arange(measured.shape[-1], device=measured.device)
    return torch.where(below < 0, above - bins, torch.where(above == len(bins), bins - below, 0))
