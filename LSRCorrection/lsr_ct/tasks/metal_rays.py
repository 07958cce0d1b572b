"""Replace the rays that cross metal, whether they were measured or reprojected from a finished slice."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..classical.metal import nmar
from ..record import SliceRecord
from ..search.misfits import ray_misfit
from ..search.searcher import Effort
from ..tomo.filters import EXACT
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.inpainting import Gaps
from ..tomo.projector import Projector
from ..tomo.resampling import Resampler, blur, grow
from ..tomo.trace import metal_trace
from .hardening import credible_part, fit_hardening
from .run import Run
from .streaks import calm

EFFORT = Effort(first_steps=0, next_steps=0, pull=1e-4)
BRIGHTEST = 4.071  # the encoder was taught on scans that end at 3071 HU
O = dict(lb=1.2, ib=0, declip=2, second=1.5, mirror=False, zoom=(0.6, 0.8), soft=True, relax=1.5)


class Traced:
    """Slices, their rays, and which of those cross the metal."""

    def __init__(self, projector: Projector, filter: str, scan: Tensor, rays: Tensor, metal: Tensor) -> None:
        self.projector, self._filter = projector, filter
        self.scan, self.rays, self.metal = scan, rays, metal
        self.trace = metal_trace(metal, projector)
        self.lost = projector.back_project(self.trace.float()).div_(torch.pi).clamp_(0, 1)
        self.bridge = Gaps(~self.trace).bridge

    @cached_property
    def linear(self) -> Tensor:
        """The slices with the trace interpolated linearly."""
        return self.reconstruct(self.bridge(self.rays))

    def filled(self, prior_rays: Tensor) -> Tensor:
        """The prior's rays in the trace, with their difference from the measured ones bridged across it."""
        return prior_rays + self.bridge(self.rays - prior_rays)

    def reconstruct(self, completed: Tensor) -> Tensor:
        """Only the change is reconstructed, so the scan keeps its own sharpness and noise."""
        return self.scan + self.projector.fbp(completed - self.rays, self._filter)

    def add(self, change: Tensor) -> None:
        self.scan, self.rays = self.scan + change, self.rays + self.projector.project(change)


@dataclass(frozen=True)
class Repaired:
    """Slices without their metal and streaks, their completed rays, and what was done."""

    images: Tensor
    rays: Tensor
    records: list[SliceRecord]


def body_outline(images: Tensor) -> np.ndarray:
    """Where any of these slices holds something thicker than a couch or a streak."""
    return (blur(images.clamp(max=1.2), 4.0) > 0.7).any(0).cpu().numpy()


def canvas_for(run: Run, grid: Grid, body: np.ndarray, metal: np.ndarray, roll: float) -> Resampler:
    """A canvas as tight around the body as the prior allows, which holds all the metal. Both are masks on the grid."""
    native_mm, spans = run.prior.canvas().size_mm[0], []
    for mask in (body | metal, metal):
        places = [centred(n, mm)[mask.any(1 - axis)] for axis, (n, mm) in enumerate(zip(grid.shape, grid.pixel_mm, strict=True))]
        spans.append(np.array([[along[0], along[-1]] for along in places]))
    whole, implants = spans[0], spans[1] + [-25, 25]
    size_mm = max(np.clip(1.05 * np.diff(whole).max(), O["zoom"][0] * native_mm, O["zoom"][1] * native_mm), np.diff(implants).max())
    down, right = whole.mean(1).clip(implants[:, 1] - size_mm / 2, implants[:, 0] + size_mm / 2)
    return Resampler(grid, run.prior.canvas(float(size_mm) / native_mm), run.device, (down, right), roll)


def repair_classically(traced: Traced, method: str, indices: list[int]) -> Repaired:
    if method == "linear":
        rays = traced.bridge(traced.rays)
    else:
        rays = nmar(traced.rays, ~traced.trace, traced.metal, traced.projector)
    return Repaired(traced.reconstruct(rays), rays, [SliceRecord(index=i, task="metal", method=method) for i in indices])


class LearnedRepair:
    """Fills the trace from the prior."""

    def __init__(self, run: Run, canvas: Resampler) -> None:
        self._run, self._canvas = run, canvas
        self.searcher = run.searcher(EFFORT)
        size, pixel_mm = canvas.grid.shape[0], canvas.grid.pixel_mm[0]
        self._coarse_rays = Rays.parallel(size, round(1.42 * size), pixel_mm)
        self._coarse = None

    def _on_grid(self, images: Tensor, elsewhere: Tensor) -> Tensor:
        return torch.lerp(elsewhere, self._canvas.back(images), self._canvas.reach)

    def __call__(self, traced: Traced, indices: list[int], too_dark: Tensor, too_bright: Tensor) -> Repaired:
        """`too_dark` and `too_bright` mark the pixels that the ends of the grey scale cut off."""
        prior, canvas, project, stored = self._run.prior, self._canvas, traced.projector.project, traced.scan
        coverage, raw = 1 - canvas.there(traced.lost).clamp(0, 1), canvas.there(stored.clamp(-0.024, BRIGHTEST)).clamp(-0.024, BRIGHTEST)
        linear = blur(traced.linear, O['lb'])
        estimate = prior.encode(canvas.there(blur(traced.linear, O['ib'])), coverage, raw, mirror=O["mirror"])
        guess = self._on_grid(estimate.images, linear)
        guess_rays = project(guess)
        filled = traced.filled(guess_rays)
        image = traced.reconstruct(filled)

        near = grow(traced.metal)
        too_bright = too_bright & ~near
        clipped = too_dark | too_bright
        for _ in range(O["declip"] if clipped.any() else 0):
            wanted = traced.scan - stored + O["relax"] * (guess - image)
            traced.add(wanted.clamp(max=0) * too_dark + wanted.clamp(min=0) * too_bright + stored - traced.scan)
            filled = traced.filled(guess_rays)
            image = traced.reconstruct(filled)

        halo = grow(near)
        edges = blur((guess - blur(guess, 1.5)) ** 2, 1.5)
        weights = ~(clipped | halo) / (0.02**2 + 2 * edges + (0.3 * traced.lost) ** 2)
        path = project(blur(traced.metal, 0.5)).clamp_(min=0) * traced.trace
        hardening = fit_hardening(traced.projector, path, guess_rays, stored - guess, weights)
        softened = traced.scan - hardening
        surplus = project((softened - image) * (1 - 1.5 * blur(near, 0.7)).clamp_(min=0))
        thin_rays = filled + surplus - traced.bridge(surplus)
        bin_mm = traced.projector.rays.centre_bin_mm
        kept = credible_part(thin_rays - filled, traced.trace, bin_mm)
        rays = filled + kept * O["soft"]
        image = calm(traced.reconstruct(rays), guess, (stored - image) * ~halo)
        steps = [0] * len(indices)
        if O["second"]:
            share = (kept * (thin_rays - filled)).sum((1, 2)) / ((thin_rays - filled) ** 2).sum((1, 2))
            self.share = share
            raw = canvas.there(torch.where(near, stored, softened).clamp(-0.024, BRIGHTEST)).clamp(-0.024, BRIGHTEST)
            second = prior.encode(canvas.there(image), coverage, raw, mirror=O["mirror"])
            images = torch.lerp(estimate.images, second.images, O["mix"](share)[:, None, None])
            if self.searcher._steps[0]:
                self._coarse = self._coarse or self._run.projector(canvas.grid, self._coarse_rays)
                trusted = (1 - self._coarse.project(blur(canvas.there(traced.metal), 0.5)) / 0.5).clamp(0, 1)
                misfit = ray_misfit(self._coarse, self._coarse.project(canvas.there(image)), trusted + O.get("w", 0))
                images, steps = self.searcher.solve(indices, type(second)(second.latents, second.decoded, images), misfit)
            guess = self._on_grid(images, linear)
            filled = traced.filled(project(guess))
            rays = filled + credible_part(thin_rays - filled, traced.trace, bin_mm)
            image = traced.reconstruct(rays)
            image = calm(image, guess, (stored - image) * ~halo)
        return Repaired(image, rays, [SliceRecord(index=i, task="metal", method="lsr", steps=n) for i, n in zip(indices, steps)])
O["mix"] = lambda s: (1.5 * s.sqrt()).clamp(max=1)
