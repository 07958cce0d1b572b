"""Fill the rays that were never measured: past the detector's edge, in missing views, or in dead channels."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..record import SliceRecord
from ..search.misfits import pixel_misfit, ray_misfit, weighted_sum
from ..search.searcher import Effort
from ..tomo.geometry import Rays
from ..tomo.inpainting import bridge, nearest_measured, taper
from ..tomo.redundancy import TURN, Sweep
from ..tomo.resampling import blur
from .run import Run

EFFORT = Effort(first_steps=30, next_steps=10, pull=3e-5)
SEARCH_VIEWS = 180  # in half a turn
SPARSE_GAP = np.radians(15)  # a wider gap between views is a limited angle
O = dict(hold=3e3, fade=40.0, zoom=1.0, level=1, well=0)


class CoarseRays:
    """The measured part of some rays, thinned to what the prior's canvas can resolve."""

    def __init__(self, rays: Rays, used: np.ndarray, pixel_mm: float) -> None:
        views, bins = np.flatnonzero(used.any(1)), np.flatnonzero(used.any(0))
        sweep = Sweep.of(dataclasses.replace(rays, angles=tuple(np.array(rays.angles)[views])))
        self._views = views[sweep.order[:: max(1, round(np.pi / SEARCH_VIEWS / sweep.step))]].tolist()
        self._group = int(np.clip(round(pixel_mm / rays.centre_bin_mm), 1, max(1, (bins[-1] + 1 - bins[0]) // 2)))
        count = max(2, (bins[-1] + 1 - bins[0]) // self._group)
        first = min(bins[0], rays.bins - count * self._group)
        self._bins = slice(first, first + count * self._group)
        self.rays = dataclasses.replace(
            rays,
            angles=tuple(np.array(rays.angles)[self._views].tolist()),
            bins=int(count),
            bin_mm=rays.bin_mm * self._group,
            offset_mm=float(rays.detector_mm[self._bins].mean()),
        )

    def thin(self, sinograms: Tensor) -> Tensor:
        return functional.avg_pool1d(sinograms[:, self._views, self._bins].float(), self._group)


class LearnedCompletion:
    """Fills unmeasured rays from the prior (Eq. 2 and 3 of Kabelac et al., Med Phys 2025).

    Args:
        used: `[view, bin]`, true for the rays that any slice measured.
        zoom: Of the prior's canvas.
    """

    def __init__(self, run: Run, rays: Rays, used: np.ndarray, zoom: float) -> None:
        self._prior, self._rays = run.prior, rays
        self.searcher = run.searcher(EFFORT)
        grid = run.prior.canvas(zoom)
        self._projector = run.projector(grid, rays)
        self._coarse = CoarseRays(rays, used, grid.pixel_mm[0])
        self._coarse_projector = run.projector(grid, self._coarse.rays)
        self._support = run.tensor(grid.distance_mm() < min(abs(rays.distances_mm).max(), grid.size_mm[0] / 2) - grid.pixel_mm[0])
        self._sweep = Sweep.of(rays, TURN if rays.is_fan else np.pi)

    def _first_image(self, sinograms: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
        """The classical reconstruction and the coverage that the encoder was taught to start from."""
        seen = measured.any(2)
        gains = []
        for views in seen.cpu().numpy():
            angles = self._sweep.angles[views[self._sweep.order]]
            gaps = np.diff(angles)
            gains.append(max(1, gaps[gaps < SPARSE_GAP].mean() / self._sweep.step) if (gaps < SPARSE_GAP).any() else 1 / max(views.mean(), 1e-3))
        image = self._projector.fbp(taper(sinograms, measured, self._rays), "ram-lak") * sinograms.new_tensor(gains)[:, None, None]
        coverage = self._projector.back_project(blur(measured, (0, 1.0))) / torch.pi
        return image * self._support, (coverage * 1.003).clamp_(0, 1)

    def __call__(self, sinograms: Tensor, measured: Tensor, indices: list[int], task: str) -> tuple[Tensor, list[SliceRecord]]:
        image, coverage = self._first_image(sinograms, measured)
        estimate = self._prior.encode(image, coverage, mirror=True)
        bridged, paper = bridge(sinograms, measured), self.searcher.paper
        weights = self._coarse.thin(measured)
        below, above = nearest_measured(measured)
        beyond = (below < 0) | (above == self._rays.bins)
        weights = weights * (self._coarse.thin(beyond) == 0)
        data = ray_misfit(self._coarse_projector, self._coarse.thin(bridged), weights, plain=paper)
        misfit = data
        if not paper:
            # The measured rays of a truncated scan hardly fix the level inside the field, so a free search drifts.
            inside = (coverage > 0.999).float() * beyond.flatten(1).any(1)[:, None, None]
            held = pixel_misfit(estimate.images, inside, block=max(1, image.shape[1] // 16))
            misfit = weighted_sum((1, lambda images, rows: data(images * self._support, rows)), (O["hold"], held))
        images, steps = self.searcher.solve(indices, estimate, misfit)
        generated = self._projector.project(images.clamp(min=O.get("floor", -1)) * self._support)
        if not paper:
            residual = (sinograms - generated) * measured
            smooth = blur(residual, (0, 1.5)) / blur(measured, (0, 1.5)).clamp(min=1e-3)
            bins = torch.arange(self._rays.bins, device=measured.device)
            past_mm = torch.where(below < 0, above - bins, bins - below) * beyond * self._rays.centre_bin_mm
            generated = generated + bridge(smooth, measured) * torch.exp(-past_mm / O["fade"])
        misfits = data(images, list(range(len(indices)))).sqrt() * 1000 / 100
        records = [SliceRecord(index=i, task=task, method="lsr", misfit_hu=round(m, 1), steps=n) for i, m, n in zip(indices, misfits.tolist(), steps, strict=True)]
        return torch.where(measured, sinograms, generated), records
