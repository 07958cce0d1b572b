"""Use what the rays through thin metal still tell about the bone beside it.

Most of a light implant's artifact is beam hardening, a smooth function of each ray's path through metal. That function
is fitted in the image, as in empirical beam hardening correction (Kyriakou et al., Med Phys 2010), and taken off. What
then remains in the trace is anatomy that the prior missed, or noise and a poor fit.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.fbp import EXACT, Sweep
from ..tomo.geometry import Grid, Rays
from ..tomo.projector import Projector
from ..tomo.resampling import CoarseRays, Resampler, blur, dilate
from .trace import Trace

PRIOR_ERROR = 0.02  # relative to water: how far the prior misses flat tissue
OUTLIER = 0.03  # relative to water: larger residuals count less and less in the fit
USUAL_TRACE_MM = 20.0


class Hardening:
    """Fits the function on a grid of half the resolution, which is four times as quick and does as well."""

    def __init__(self, projector: Projector, make_projector: Callable[[Grid, Rays], Projector]) -> None:
        grid, rays = projector.grid, projector.rays
        half = Grid((grid.shape[0] // 2, grid.shape[1] // 2), (2 * grid.pixel_mm[0], 2 * grid.pixel_mm[1]))
        self._rays = CoarseRays(rays, np.ones(rays.shape, bool), min(half.pixel_mm), 3 * Sweep.of(rays).step)
        self._half = make_projector(half, self._rays.rays)
        self._shrink = Resampler(grid, half, projector.device).to_target

    def artifacts(self, trace: Trace, scan: Tensor, prior: Tensor, readable: Tensor, lost: Tensor) -> Tensor:
        """FBP(sum_k c_k f_k(metal path, tissue path)), with the c_k that best explain `scan - prior` where readable."""
        metal = (scan - prior).clamp_(min=0) * dilate(trace.mask)
        paths = trace.projector.project(blur(metal, 0.5)).clamp_(min=0) * trace.rays
        small_prior, covered = self._shrink(prior), self._shrink(readable)
        tissues = functional.interpolate(self._half.project(small_prior)[None], paths.shape[1:], mode="bilinear")[0]
        targets = self._shrink((scan - prior) * readable) / covered.clamp(min=0.5)
        # The prior errs at edges, and where it has few rays to go by.
        edges = blur((small_prior - blur(small_prior, 0.75)) ** 2, 0.75)
        trusts = (abs(covered - 1) < 0.03) / (PRIOR_ERROR**2 + 2 * edges + (0.3 * self._shrink(lost)) ** 2)

        fitted = torch.zeros_like(paths)
        for path, tissue, target, trust, curve in zip(paths, tissues, targets, trusts, fitted, strict=True):
            crossing = path.flatten().nonzero()[:, 0]
            if len(crossing):
                terms = _terms(path.flatten()[crossing], tissue.flatten()[crossing])
                sinograms = terms.new_zeros(len(terms), path.numel()).index_copy_(1, crossing, terms)
                basis = self._half.fbp(self._rays.resample(sinograms.view(-1, *path.shape)), EXACT)
                curve.view(-1)[crossing] = _robust_fit(basis.flatten(1), target.flatten(), trust.flatten()) @ terms
        return trace.projector.fbp(fitted, "ram-lak")


def _terms(path: Tensor, tissue: Tensor) -> Tensor:
    """Functions of a ray's path through metal and through tissue, `[term, ray]`, that are zero without metal."""
    share = path / path.max().clamp(min=1e-6)
    water = (tissue - (tissue * share).sum() / share.sum().clamp(min=1e-6)) / 100
    square = share**2
    return torch.stack(
        [share, 1 - (-10 * share).exp(), 1 - (-3 * share).exp(), square, square * share, share * water, square * water]
    )


def _robust_fit(basis: Tensor, target: Tensor, trust: Tensor) -> Tensor:
    """Iteratively reweighted least squares."""
    used = trust.nonzero()[:, 0]
    basis, target, trust = basis[:, used].double(), target[used].double(), trust[used]
    weights = trust
    for _ in range(3):
        weighted = basis * weights
        gram = weighted @ basis.T
        coefficients = torch.linalg.solve(gram + torch.diag(1e-6 * gram.diag() + 1e-12), weighted @ target)
        weights = trust * (1 + ((target - coefficients @ basis) / OUTLIER) ** 2).rsqrt()
    return coefficients.float()


def anatomy_in(excess: Tensor, trace: Trace) -> Tensor:
    """Of what the trace's rays hold beyond the prior, in mm of water, the part that is small enough to be anatomy.

    Two Wiener filters, for the smooth and the fine part. A wide trace can hide more anatomy than a narrow one.
    """
    smooth = blur(excess, 2.0) * trace.rays
    fine = excess - smooth
    width = trace.gaps.widths * (trace.projector.rays.centre_bin_mm / USUAL_TRACE_MM)
    planes = torch.stack([trace.rays.float(), smooth**2, fine**2, width], 1)
    sums = blur(functional.avg_pool2d(planes, 3, ceil_mode=True), 1.2)
    smooth_power, fine_power, width = (sums[:, 1:] / sums[:, :1].clamp(min=1e-4)).unbind(1)
    noise = (sums[:, 2].sum((1, 2)) / sums[:, 0].sum((1, 2)).clamp(min=1e-4))[:, None, None]
    width = width.clamp(min=0.05)
    # The weights were fitted to simulated implants. The smooth part is trusted far less: a poor fit ends up in it.
    smooth_gain = 1 / (1 + (smooth_power + 5 * fine_power + 10 * noise + 3) / width**3)
    fine_gain = 1 / (1 + (0.01 * smooth_power + 1.5 * fine_power + 0.3 * noise) / width**0.8)
    gains = functional.interpolate(torch.stack([smooth_gain, fine_gain], 1), scale_factor=3, mode="bilinear")
    gains = gains[..., : excess.shape[1], : excess.shape[2]]
    return smooth * gains[:, 0] + fine * gains[:, 1]
