"""Fill the rays that were never measured: past the detector's edge, in missing views, or in dead channels."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ..prior.checks import misfit_hu, why_not_extend, why_not_trust
from ..prior.prior import Encoding, Prior, ray_coverage, training_views
from ..prior.search import Misfit, SearchBudget, Searcher, haze_penalty, pixel_misfit, ray_misfit, weighted_sum
from ..record import SliceRecord, Task, slice_records
from ..settings import Method, Settings
from ..tomo.backends import Backend
from ..tomo.completion import Completion
from ..tomo.fbp import TURN, Sweep
from ..tomo.inpainting import interpolate_gaps, nearest_measured, taper
from ..tomo.measurement import Measurement
from ..tomo.resampling import CoarseRays, Resampler, masked_blur
from .baselines import complete_classically

BUDGET = SearchBudget(first_steps=30, next_steps=10, regularisation=5e-5, rate=0.1)
TRUNCATION_BUDGET = SearchBudget(first_steps=40, next_steps=10, regularisation=1e-5, rate=0.15)
HOLD = 3e3  # the weight, beside the rays' misfit, that holds the level inside the field to the encoder's
SHARPEN = 0.5  # that of the penalty on haze outside it
FADE_MM = 40.0  # past the last measured ray, over which the generated rays' misfit falls by e
PATIENT_RADIUS_MM = 256.0  # the prior's canvas holds this
LEAST_BEYOND_MM = 50.0  # that a patient may reach past a wider detector
SPARSE_STEP = np.radians(1.0)  # wider gaps between views are filled


def patient_radius_mm(scan: Measurement) -> float:
    """How far from the isocentre the patient may reach."""
    return max(PATIENT_RADIUS_MM, scan.radius_mm + LEAST_BEYOND_MM) if scan.truncated else scan.radius_mm


def full_scan(scan: Measurement, *, learned: bool) -> Completion:
    """The rays that a full scan would have had. Only the prior can fill whole views."""
    return Completion(scan.geometry.rays, patient_radius_mm(scan) * scan.truncated, SPARSE_STEP if learned else TURN)


class Filler:
    """Fills a scan's missing rays among those of `completion`, from the prior or by a classical method's name."""

    def __init__(self, scan: Measurement, completion: Completion, method: LearnedCompletion | Method) -> None:
        self.completion = completion
        self._method = method
        self._task: Task = "truncation" if scan.truncated else "missing-rays"
        self.searcher = None if isinstance(method, str) else method.searcher

    def fill(self, sinograms: Tensor, measured: Tensor, indices: list[int]) -> tuple[Tensor, list[SliceRecord]]:
        if measured.all():
            return sinograms, []
        if not isinstance(self._method, str):
            return self._method(sinograms, measured, indices, self._task)
        completed = complete_classically(self._method, sinograms, measured, self.completion.rays)
        return completed, slice_records(indices, self._task, self._method)


class LearnedCompletion:
    """Fills unmeasured rays from the prior (Eq. 2 and 3 of Kabelac et al., Med Phys 2025)."""

    def __init__(self, prior: Prior, settings: Settings, backend: Backend, scan: Measurement, full: Completion) -> None:
        rays = full.rays
        truncated = scan.truncated
        used = full.widen(torch.from_numpy(scan.used)[None])[0].numpy()
        # The canvas must hold everything that the rays cross.
        zoom = max(0.6, (patient_radius_mm(scan) + 6 * (not truncated)) / (prior.canvas().size_mm[0] / 2))
        self._prior = prior
        self._scan = scan
        self._full = full
        self._rays = rays
        self._grid = prior.canvas(zoom)
        self._truncated = truncated
        self._can_be_judged = truncated and used.any(1).all() and prior.architecture.reads_damage
        self.searcher = Searcher(prior, settings, TRUNCATION_BUDGET if truncated else BUDGET)
        self._wider = Resampler(self._grid, prior.canvas(1.1 * zoom), backend.device)
        grid = self._grid
        pixel_mm = self._grid.pixel_mm[0]
        self._projector = backend.projector(grid, rays)
        trained_views = training_views(prior.architecture)
        self._coarse = CoarseRays(rays, used, pixel_mm, np.pi / trained_views)
        self._coarse_projector = backend.projector(grid, self._coarse.rays)
        reach_mm = min(abs(rays.distances_mm).max(), grid.size_mm[0] / 2)
        self._support = backend.tensor(grid.distance_mm() < reach_mm - pixel_mm)
        # The encoder was taught on tapered views that reach the canvas's corners.
        self._wide = Completion(self._coarse.rays, float(np.hypot(*grid.size_mm)) / 2, step=TURN)
        self._wide_projector = backend.projector(grid, self._wide.rays)
        views = np.pi / Sweep.of(self._coarse.rays, TURN if rays.is_fan else np.pi).step
        self._density = views / trained_views if views < 0.4 * trained_views else 1.0

    def _coarsen(self, sinograms: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
        """The coarse rays, and how much each counts."""
        weights = self._coarse.share(measured) * (self._coarse.share(past_the_ends(measured) > 0) == 0)
        return self._coarse.resample(taper(sinograms, measured, self._rays)), weights

    def _estimate(self, coarse: Tensor, weights: Tensor) -> tuple[Encoding, Tensor, Tensor]:
        """The encoder's answer, with the classical image and the coverage that it started from."""
        wide = self._wide
        projector = self._wide_projector
        image = projector.fbp(taper(wide.widen(coarse), wide.widen(weights) > 0, wide.rays), "ram-lak")
        coverage = ray_coverage(projector, wide.widen(weights)) * self._density
        estimate = self._prior.encode(image, coverage, mirror=True)
        if self._truncated:  # the level inside the field rests on the encoder, so a second zoom is averaged in
            seen = self._wider.to_target(image), self._wider.to_target(coverage)
            other = self._wider.to_source(self._prior.encode(*seen, mirror=True).images)
            estimate = dataclasses.replace(estimate, images=(estimate.images + other) / 2)
        return estimate, image, coverage

    def _misfit_hu(self, images: Tensor, coarse: Tensor, weights: Tensor, coverage: Tensor) -> Tensor:
        residual = interpolate_gaps(coarse - self._coarse_projector.project(images), weights > 0)
        trusted = (images > 0.6) & (coverage > 0.9 * coverage.amax((1, 2), keepdim=True))
        return misfit_hu(self._coarse_projector.fbp(residual), trusted, self._grid.pixel_mm[0])

    def why_not(self) -> str | None:
        """The reason not to extend this scan, if a few of its slices show one."""
        if not self._can_be_judged:
            return None
        sample = sorted({len(self._scan) * sixth // 6 for sixth in (1, 3, 5)})
        sinograms, measured = map(self._full.widen, self._scan.read(sample, self._projector.device))
        estimate, image, coverage = self._estimate(*self._coarsen(sinograms, measured))
        inside = coverage > 0.97 * coverage.amax()
        pixel_mm = self._grid.pixel_mm[0]
        difference = image - estimate.images
        unbiased = image - masked_blur(difference, inside, 8 / pixel_mm)
        misfits = misfit_hu(unbiased - estimate.images, inside, pixel_mm)
        return why_not_extend(unbiased, estimate.images, inside, pixel_mm, misfits) or why_not_trust(estimate, inside)

    def __call__(
        self, sinograms: Tensor, measured: Tensor, indices: list[int], task: Task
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
        residual = masked_blur(sinograms - generated, measured, (0, 1.5))
        fade = torch.exp(past_the_ends(measured) * (-self._rays.centre_bin_mm / FADE_MM))
        generated = generated + interpolate_gaps(residual, measured) * fade
        records = slice_records(indices, task, "lsr", self._misfit_hu(images, coarse, weights, coverage), steps)
        return torch.where(measured, sinograms, generated), records


def past_the_ends(measured: Tensor) -> Tensor:
    """How many bins each ray lies beyond the outermost measured ray of its view."""
    below, above = nearest_measured(measured)
    bins = torch.arange(measured.shape[-1], device=measured.device)
    return torch.where(below < 0, above - bins, torch.where(above == len(bins), bins - below, 0))
