"""Use what the rays through thin metal still tell about the bone beside it.

Most of a light implant's artifact is beam hardening, a smooth function of each ray's path through metal. That function
is fitted in the image, as in empirical beam hardening correction (Kyriakou et al., Med Phys 2010), and taken off. What
then remains in the trace is anatomy that the prior missed, or noise and a poor fit; it is kept where it is small enough
to be anatomy.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..pipelines.run import Run
from ..tomo.coarse import CoarseRays
from ..tomo.filters import EXACT
from ..tomo.geometry import Grid
from ..tomo.projector import Projector
from ..tomo.redundancy import Sweep
from ..tomo.resampling import Resampler, blur
from .traced import Traced

_TYPICAL_ERROR = 0.03
_USUAL_WIDTH_MM = 20.0


def _terms(path: Tensor, tissue: Tensor) -> Tensor:
    """Functions of a ray's path through metal and through tissue, `[term, ray]`, that are zero without metal."""
    share = path / path.max().clamp(min=1e-6)
    water = (tissue - (tissue * share).sum() / share.sum().clamp(min=1e-6)) / 100
    square = share**2
    return torch.stack(
        [share, 1 - (-10 * share).exp(), 1 - (-3 * share).exp(), square, square * share, share * water, square * water]
    )


class Hardening:
    """Fits the function on a grid of half the resolution, which is four times as quick and does as well."""

    def __init__(self, run: Run, projector: Projector) -> None:
        grid, rays = projector.grid, projector.rays
        half = Grid((grid.shape[0] // 2, grid.shape[1] // 2), (2 * grid.pixel_mm[0], 2 * grid.pixel_mm[1]))
        self._rays = CoarseRays(rays, np.ones(rays.shape, bool), min(half.pixel_mm), 3 * Sweep.of(rays).step)
        self._projector, self._half = projector, run.projector(half, self._rays.rays)
        self._shrink = Resampler(grid, half, run.device).there

    def fit(self, path: Tensor, tissue: Tensor, artifact: Tensor, weights: Tensor) -> Tensor:
        """The part of `artifact` that a function of each ray's `path` through metal and through `tissue` explains."""
        readable = self._shrink(weights > 0)
        targets = self._shrink(artifact * (weights > 0)) / readable.clamp(min=0.5)
        trusts = self._shrink(weights).clamp(min=0) * (abs(readable - 1) < 0.03)
        fitted = torch.zeros_like(path)
        for metal, water, target, trust, curve in zip(path, tissue, targets, trusts, fitted, strict=True):
            crossing = metal.flatten().nonzero()[:, 0]
            if not len(crossing):
                continue
            terms = _terms(metal.flatten()[crossing], water.flatten()[crossing])
            sinograms = terms.new_zeros(len(terms), metal.numel()).index_copy_(1, crossing, terms)
            basis = self._half.fbp(self._rays.resample(sinograms.view(-1, *metal.shape)), EXACT)
            curve.view(-1)[crossing] = _robust_fit(basis.flatten(1), target.flatten(), trust.flatten()) @ terms
        return self._projector.fbp(fitted, "ram-lak")


def _robust_fit(basis: Tensor, target: Tensor, trust: Tensor) -> Tensor:
    used = trust.nonzero()[:, 0]
    basis, target, trust = basis[:, used].double(), target[used].double(), trust[used]
    weights = trust
    for _ in range(3):
        weighted = basis * weights
        gram = weighted @ basis.T
        coefficients = torch.linalg.solve(gram + torch.diag(1e-6 * gram.diag() + 1e-12), weighted @ target)
        weights = trust * (1 + ((target - coefficients @ basis) / _TYPICAL_ERROR) ** 2).rsqrt()
    return coefficients.float()


def credible_part(surplus: Tensor, traced: Traced) -> Tensor:
    """Of what the trace's rays hold beyond the prior, in mm of water, the part that can be anatomy.

    Two Wiener filters, for the smooth and the fine part. A wide trace can hide more anatomy than a narrow one.
    """
    trace, gaps, bin_mm = traced.trace, traced.gaps, traced.projector.rays.centre_bin_mm
    smooth = blur(surplus, 2.0) * trace
    fine = surplus - smooth
    width = gaps.widths * (bin_mm / _USUAL_WIDTH_MM)
    sums = blur(
        functional.avg_pool2d(torch.stack([trace.float(), smooth**2, fine**2, width], 1), 3, ceil_mode=True), 1.2
    )
    smooth_power, fine_power, width = (sums[:, 1:] / sums[:, :1].clamp(min=1e-4)).unbind(1)
    noise = (sums[:, 2].sum((1, 2)) / sums[:, 0].sum((1, 2)).clamp(min=1e-4))[:, None, None]
    width = width.clamp(min=0.05)
    # The weights were fitted to simulated implants. The smooth part is trusted far less: a poor fit ends up in it.
    gains = [
        1 / (1 + (smooth_power + 5 * fine_power + 10 * noise + 3) / width**3),
        1 / (1 + (0.01 * smooth_power + 1.5 * fine_power + 0.3 * noise) / width**0.8),
    ]
    gain = functional.interpolate(torch.stack(gains, 1), scale_factor=3, mode="bilinear")[
        ..., : trace.shape[1], : trace.shape[2]
    ]
    return smooth * gain[:, 0] + fine * gain[:, 1]
