"""Replace the rays that cross metal, whether they were measured or reprojected from a finished slice."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..classical.metal import nmar
from ..pipelines.run import Run, slice_records
from ..prior.checks import WORST_MISFIT_HU, mean_over, misfit_hu
from ..prior.prior import TAUGHT_RANGE, Estimate
from ..prior.search.misfits import Misfit, ray_misfit
from ..prior.search.searcher import Effort
from ..record import SliceRecord
from ..settings import METAL_METHODS
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.projector import Projector
from ..tomo.resampling import Resampler, blur, grow
from .hardening import Hardening, credible_part
from .streaks import calm
from .traced import Traced

EFFORT = Effort(first_steps=6, next_steps=2, pull=2e-4, rate=0.05)
ZOOMS = 0.6, 0.78  # a finer canvas helps beside metal, as long as most of the body fits
FAINTEST_HARDENING, FAINTEST_STREAKS = 0.018, 0.025


@dataclass(frozen=True)
class Repaired:
    """Slices without their metal and streaks, and their completed rays. A slice with no record needed no repair."""

    images: Tensor
    rays: Tensor
    records: list[SliceRecord]


def body_outline(images: Tensor) -> np.ndarray:
    """Where any of these slices holds something thicker than a couch or a streak."""
    return (blur(images.clamp(max=1.2), 4.0) > 0.7).any(0).cpu().numpy()


def _span_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    return np.array([centred(grid.shape[a], grid.pixel_mm[a])[mask.any(1 - a)][[0, -1]] for a in (0, 1)])


class MetalRepair:
    """Fills the trace by the run's method.

    Args:
        body: Where the patient lies on the grid, in any slice. Likewise `metal`.
        roll: See `Stack.roll`.
    """

    def __init__(self, run: Run, grid: Grid, body: np.ndarray, metal: np.ndarray, roll: float = 0) -> None:
        self._run, self._grid, self._method = run, grid, run.settings.method_for(METAL_METHODS)
        self._hardening: Hardening | None = None
        self.searcher = run.searcher(EFFORT) if run.learned else None
        if run.learned:
            native_mm = run.prior.canvas().size_mm[0]
            whole, implants = _span_mm(body | metal, grid), _span_mm(metal, grid) + np.array([-25, 25])
            zoom = max(np.clip(1.05 * np.diff(whole).max() / native_mm, *ZOOMS), np.diff(implants).max() / native_mm)
            zoom = max(zoom, 1) if run.paper or not run.prior.architecture.reads_damage else zoom
            down, right = whole.mean(1).clip(
                implants[:, 1] - zoom * native_mm / 2, implants[:, 0] + zoom * native_mm / 2
            )
            self._canvas = Resampler(grid, run.prior.canvas(float(zoom)), run.device, (down, right), roll)

    def __call__(self, traced: Traced, indices: list[int], clipped: tuple[Tensor, Tensor] | None = None) -> Repaired:
        """`clipped` marks the pixels that the dark and the bright end of a finished scan's grey scale cut off."""
        if not self._run.learned:
            rays = traced.bridge(traced.rays) if self._method == "linear" else self._nmar(traced)
            return Repaired(_classical_image(traced, rays), rays, slice_records(indices, "metal", self._method))
        coverage = 1 - self._canvas.there(traced.lost).clamp(0, 1)
        estimate = self._encode(blur(traced.linear, 0.6), traced.scan, coverage)
        if not self._run.paper:
            return self._repair(traced, indices, estimate, coverage, clipped)
        guess, steps = self._search(traced, indices, estimate, traced.linear)
        rays = torch.where(traced.trace, traced.projector.project(guess), traced.rays)
        misfits = self._misfit(traced, traced.linear, guess)
        return Repaired(traced.reconstruct(rays), rays, slice_records(indices, "metal", "lsr", misfits, steps))

    def _repair(
        self,
        traced: Traced,
        indices: list[int],
        first: Estimate,
        coverage: Tensor,
        clipped: tuple[Tensor, Tensor] | None,
    ) -> Repaired:
        project, stored = traced.projector.project, traced.scan
        self._hardening = self._hardening or Hardening(self._run, traced.projector)
        near = grow(traced.metal)
        halo = grow(near)
        guess = self._on_grid(first.images, traced)
        guess_rays = project(guess)
        image = traced.reconstruct(traced.filled(guess_rays))
        readable = ~halo
        if clipped:
            image = _restore_clipped(traced, clipped[0], clipped[1] & ~near, guess, guess_rays, image)
            readable &= ~(clipped[0] | clipped[1])

        # What the trace would hold without its beam hardening.
        weights = readable / (0.02**2 + 2 * blur((guess - blur(guess, 1.5)) ** 2, 1.5) + (0.3 * traced.lost) ** 2)
        path = project(blur(traced.metal, 0.5)).clamp_(min=0) * traced.trace
        hardening = self._hardening.fit(path, guess_rays, stored - guess, weights)
        softened = traced.scan - hardening
        surplus = project((softened - image) * (1 - 1.5 * blur(near, 0.7)).clamp_(min=0))
        surplus -= traced.bridge(surplus)
        filled = traced.filled(guess_rays)
        softened_rays, kept = filled + surplus, credible_part(surplus, traced)
        around = (
            ~halo
            & (guess > 0.6)
            & (traced.lost > 0.25 * (traced.lost * ~halo).amax((1, 2), keepdim=True).clamp(max=0.24))
        )
        is_clean = (mean_over(hardening**2, around) < FAINTEST_HARDENING**2) & around.flatten(1).any(1)
        is_clean &= mean_over(blur((stored - image) * ~halo, 1.0) ** 2, around) < FAINTEST_STREAKS**2
        image = traced.reconstruct(filled + kept)

        # A second look helps as far as the trace was credible. Otherwise the encoder would correct twice.
        second = self._encode(blur(image, 0.6), torch.where(near, stored, softened), coverage)
        credit = (kept * surplus).sum((1, 2), keepdim=True) / (surplus**2).sum((1, 2), keepdim=True).clamp(min=1e-6)
        images = torch.lerp(first.images, second.images, (1.5 * credit.clamp(min=0).sqrt()).clamp(max=1))
        guess, steps = self._search(traced, indices, dataclasses.replace(second, images=images), image)
        filled = traced.filled(project(guess))
        rays = filled + credible_part(softened_rays - filled, traced)
        image = traced.reconstruct(rays)
        misfits = self._misfit(traced, image, guess)
        image = calm(image, guess, (stored - image) * ~halo)

        records = slice_records(indices, "metal", "lsr", misfits, steps)
        if (unfit := ~(misfits <= WORST_MISFIT_HU)).any():
            rays = torch.where(unfit[:, None, None], self._nmar(traced), rays)
            image = torch.where(unfit[:, None, None], _classical_image(traced, rays), image)
            records = [
                dataclasses.replace(r, method="nmar") if bad else r for r, bad in zip(records, unfit, strict=True)
            ]
            self._run.note("The model does not fit some slices, so NMAR corrected those.")
        if clipped and (is_clean := is_clean & ~unfit).any():
            records = [record for record, clean in zip(records, is_clean, strict=True) if not clean]
            self._run.note("Slices whose metal casts no streaks were left as they are.")
        return Repaired(image, rays, records)

    def _nmar(self, traced: Traced) -> Tensor:
        return nmar(traced.rays, ~traced.trace, traced.metal, traced.projector)

    def _encode(self, image: Tensor, raw: Tensor, coverage: Tensor) -> Estimate:
        raw = self._canvas.there(raw.clamp(*TAUGHT_RANGE)).clamp_(*TAUGHT_RANGE)
        return self._run.prior.encode(self._canvas.there(image), coverage, raw)

    def _on_grid(self, images: Tensor, traced: Traced) -> Tensor:
        """Beyond the canvas, the linear correction stands in for the prior."""
        return torch.lerp(traced.smooth, self._canvas.back(images), self._canvas.reach)

    def _misfit(self, traced: Traced, image: Tensor, guess: Tensor) -> Tensor:
        trusted = (image > 0.6) & (traced.lost < 0.15) & (self._canvas.reach > 0.99)
        return misfit_hu(image - guess, trusted, min(self._grid.pixel_mm))

    @cached_property
    def _coarse(self) -> Projector:
        grid = self._canvas.grid
        size = grid.shape[0]
        return self._run.projector(grid, Rays.parallel(size, round(1.42 * size), grid.pixel_mm[0]))

    def _search(
        self, traced: Traced, indices: list[int], estimate: Estimate, image: Tensor
    ) -> tuple[Tensor, list[int]]:
        """Fit the rays that miss the metal. `image` agrees with those, so its own coarse rays stand for them."""

        def misfit() -> Misfit:
            crossed_mm = self._coarse.project(blur(self._canvas.there(traced.metal), 0.5))
            rays = self._coarse.project(self._canvas.there(image))
            return ray_misfit(self._coarse, rays, (1 - 2 * crossed_mm).clamp(0, 1), plain=self._run.paper)

        assert self.searcher
        images, steps = self.searcher.solve(indices, estimate, misfit)
        return self._on_grid(images, traced), steps


def _classical_image(traced: Traced, rays: Tensor) -> Tensor:
    image = traced.reconstruct(rays)
    return calm(image, blur(image, 1.2), (traced.scan - image) * ~grow(traced.metal, 2))


def _restore_clipped(
    traced: Traced, dark: Tensor, bright: Tensor, guess: Tensor, guess_rays: Tensor, image: Tensor
) -> Tensor:
    """Estimate what the ends of the grey scale cut off the streaks, and return the slices corrected anew.

    A clipped streak no longer cancels in the rays beside the metal. Its pixels are moved, past the end of the scale
    only, until they come out as the prior has them.
    """
    stored = traced.scan
    for _ in range(2 if dark.any() or bright.any() else 0):
        wanted = traced.scan - stored + 1.5 * (guess - image)
        traced.add(stored + wanted.clamp(max=0) * dark + wanted.clamp(min=0) * bright - traced.scan)
        image = traced.reconstruct(traced.filled(guess_rays))
    return image
