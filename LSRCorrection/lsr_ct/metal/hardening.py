"""Use what the rays through thin metal still tell about the bone beside it.

Most of a light implant's artifact is beam hardening, a smooth function of each ray's path through metal. That function
is fitted in the image, as in empirical beam hardening correction (Kyriakou et al., Med Phys 2010), and taken off. What
then remains in the trace is anatomy that the prior missed, or noise and a poor fit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.fbp import EXACT, Sweep
from ..tomo.geometry import Grid, Rays, bounding_box
from ..tomo.projector import Projector
from ..tomo.resampling import CoarseRays, Resampler, blur, dilate
from .trace import Trace

PRIOR_ERROR = 0.02  # relative to water: how far the prior misses flat tissue
OUTLIER = 0.03  # relative to water: larger residuals count less and less in the fit
LOST_ERROR = 0.3  # relative to water: how far it misses a pixel that has lost all of its rays
USUAL_TRACE_MM = 20.0
SMOOTH_BINS = 2.0  # the sigma that parts the trace's smooth content from the fine
_POOLED = 3  # rays along each side of a cell that shares one gain
_MARGIN_BINS = 18  # beyond the reach of the blurs


class WienerFilter(NamedTuple):
    """The gain 1 / (1 + (a S + b F + c N + d) / w^e), whose weights were fitted to simulated implants.

    S and F are the local powers of the trace's smooth and fine parts, and N the mean of F over the slice, all in mm² of
    water. w is the trace's width over the usual one: a wide trace can hide more anatomy than a narrow one.
    """

    smooth: float
    fine: float
    noise: float
    floor_mm2: float
    exponent: float

    def gain(self, smooth_power: Tensor, fine_power: Tensor, noise: Tensor, width: Tensor) -> Tensor:
        error = self.smooth * smooth_power + self.fine * fine_power + self.noise * noise + self.floor_mm2
        return 1 / (1 + error / width.clamp(min=0.05) ** self.exponent)


SMOOTH_PART = WienerFilter(smooth=1, fine=5, noise=10, floor_mm2=3, exponent=3)
"""It is trusted far less than the fine part, since a poor fit of the hardening ends up in it."""
FINE_PART = WienerFilter(smooth=0.01, fine=1.5, noise=0.3, floor_mm2=0, exponent=0.8)


class Hardening:
    """Fits the function on a grid of half the resolution, which is four times as quick and does as well."""

    def __init__(self, projector: Projector, make_projector: Callable[[Grid, Rays], Projector]) -> None:
        grid = projector.grid
        rays = projector.rays
        half = Grid((grid.shape[0] // 2, grid.shape[1] // 2), (2 * grid.pixel_mm[0], 2 * grid.pixel_mm[1]))
        self._rays = CoarseRays(rays, np.ones(rays.shape, bool), min(half.pixel_mm), 3 * Sweep.of(rays).step)
        self._half = make_projector(half, self._rays.rays)
        self._shrink = Resampler(grid, half, projector.device).to_target

    def artifacts(self, trace: Trace, scan: Tensor, prior: Tensor, readable: Tensor, lost: Tensor) -> Tensor:
        """FBP(sum_k c_k f_k(metal path, tissue path)), with the c_k that best explain `scan - prior` where readable."""
        metal = (scan - prior).clamp_(min=0) * dilate(trace.mask)
        paths = trace.projector.project(blur(metal, 0.5)).clamp_(min=0) * trace.rays
        small_prior = self._shrink(prior)
        covered = self._shrink(readable)
        tissues = functional.interpolate(self._half.project(small_prior)[None], paths.shape[1:], mode="bilinear")[0]
        targets = self._shrink((scan - prior) * readable) / covered.clamp(min=0.5)
        # The prior errs at edges, and where it has few rays to go by.
        edges = blur((small_prior - blur(small_prior, 0.75)) ** 2, 0.75)
        trusts = (abs(covered - 1) < 0.03) / (PRIOR_ERROR**2 + 2 * edges + (LOST_ERROR * self._shrink(lost)) ** 2)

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
    basis = basis[:, used].double()
    target = target[used].double()
    trust = trust[used]
    weights = trust
    for _ in range(3):
        weighted = basis * weights
        gram = weighted @ basis.T
        coefficients = torch.linalg.solve(gram + torch.diag(1e-6 * gram.diag() + 1e-12), weighted @ target)
        weights = trust * (1 + ((target - coefficients @ basis) / OUTLIER) ** 2).rsqrt()
    return coefficients.float()


def anatomy_in(excess: Tensor, trace: Trace) -> Tensor:
    """Of what the trace's rays hold beyond the prior, in mm of water, the part that is small enough to be anatomy.

    That is g_s s + g_f f, for the smooth part s and the fine part f. See `WienerFilter` for the gains.
    """
    anatomy = torch.zeros_like(excess)
    if not trace.rays.any():
        return anatomy
    (span,) = bounding_box(trace.rays.any(1).any(0).cpu().numpy(), _MARGIN_BINS)
    bins = slice(span.start - span.start % _POOLED, span.stop)
    rays = trace.rays[..., bins]
    smooth = blur(excess[..., bins], SMOOTH_BINS) * rays
    fine = excess[..., bins] - smooth
    width = trace.gaps.widths[..., bins] * (trace.projector.rays.centre_bin_mm / USUAL_TRACE_MM)

    planes = torch.stack([rays.float(), smooth**2, fine**2, width], 1)
    sums = blur(functional.avg_pool2d(planes, _POOLED, ceil_mode=True), 1.2)
    smooth_power, fine_power, width = (sums[:, 1:] / sums[:, :1].clamp(min=1e-4)).unbind(1)
    noise = (sums[:, 2].sum((1, 2)) / sums[:, 0].sum((1, 2)).clamp(min=1e-4))[:, None, None]
    gains = torch.stack([part.gain(smooth_power, fine_power, noise, width) for part in (SMOOTH_PART, FINE_PART)], 1)
    gains = functional.interpolate(gains, scale_factor=_POOLED, mode="bilinear")[..., : fine.shape[1], : fine.shape[2]]
    anatomy[..., bins] = smooth * gains[:, 0] + fine * gains[:, 1]
    return anatomy
