"""Use what the rays through thin metal still tell about the bone beside it.

Most of a light implant's artifact is beam hardening, a smooth function of each ray's path through metal. That function
is fitted in the image, as in empirical beam hardening correction (Kyriakou et al., Med Phys 2010), and taken off. What
then remains in the trace is anatomy that the prior missed, or noise and a poor fit; it is kept where it is small enough
to be anatomy.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.inpainting import nearest_measured
from ..tomo.projector import Projector
from ..tomo.resampling import blur

_TYPICAL_ERROR = 0.03
_USUAL_WIDTH_MM = 20.0


def fit_hardening(projector: Projector, path: Tensor, tissue: Tensor, artifact: Tensor, weights: Tensor) -> Tensor:
    """The part of `artifact` that a function of each ray's `path` through metal and through `tissue` explains."""
    fitted = []
    for metal, water, target, weight in zip(path, tissue, artifact, weights, strict=True):
        share = metal / metal.max().clamp(min=1e-6)
        water = (water - (water * share).sum() / share.sum().clamp(min=1e-6)) / 100
        terms = [share, 1 - (-10 * share).exp(), 1 - (-3 * share).exp(), share**2, share**3, share * water]
        images = projector.fbp(torch.stack([*terms, share**2 * water]), "ram-lak")
        used = weight.flatten().nonzero()[:, 0]
        basis, values, trust = images.flatten(1)[:, used].double(), target.flatten()[used], weight.flatten()[used]
        robust = trust
        for _ in range(3):
            weighted = basis * robust
            gram = weighted @ basis.T
            gram += torch.diag(1e-6 * gram.diag() + 1e-12)
            coefficients = torch.linalg.solve(gram, weighted @ values.double())
            robust = trust * (1 + ((values - coefficients @ basis) / _TYPICAL_ERROR) ** 2).rsqrt()
        fitted.append(torch.tensordot(coefficients.float(), images, 1))
    return torch.stack(fitted)


def credible_part(surplus: Tensor, trace: Tensor, bin_mm: float) -> Tensor:
    """Of what the trace's rays hold beyond the prior, in mm of water, the part that can be anatomy.

    Two Wiener filters, for the smooth and the fine part. A wide trace can hide more anatomy than a narrow one.
    """
    smooth = blur(surplus, 2.0) * trace
    fine = surplus - smooth
    below, above = nearest_measured(~trace)
    width = (above - below) * trace * (bin_mm / _USUAL_WIDTH_MM)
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
