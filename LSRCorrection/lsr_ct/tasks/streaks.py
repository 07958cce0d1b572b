"""Calm the fine streaks that reprojection cannot remove.

A scanner's pixels are coarser than its rays, so the sharpest streaks are stored aliased: they no longer point at the
metal and do not fall into its trace. They show as excess fine detail just where the removed streaks were strong.
"""

import itertools
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.resampling import blur

# For each band: where it fades out (cycles per pixel), the share of the removed streaks' energy that may be left in it,
# and the share of the prior's edge energy that is anatomy.
_BANDS = [((0.33, 0.46), 6.0, 0.03), ((0.2, 0.33), 1.0, 0.03), ((0.1, 0.2), 0.15, 0.1)]
_CELL = 4
_CALM_QUANTILE = 0.05  # the calmest tissue shows the scan's own noise
_NOISE_MARGIN = 1.2
_NOISE_REMOVED = 0.5  # replacing rays removes some ordinary noise too, which is no sign of streaks


@lru_cache(maxsize=8)
def _low_pass(shape: tuple[int, int], fade: tuple[float, float], device: torch.device) -> Tensor:
    frequency = torch.hypot(torch.fft.fftfreq(shape[0])[:, None], torch.fft.rfftfreq(shape[1]))
    return (torch.cos(((frequency - fade[0]) / (fade[1] - fade[0])).clamp(0, 1) * torch.pi / 2) ** 2).to(device)


def _below(images: Tensor, *fades: tuple[float, float]) -> list[Tensor]:
    spectrum, shape = torch.fft.rfft2(images), (images.shape[1], images.shape[2])
    return [torch.fft.irfft2(spectrum * _low_pass(shape, fade, images.device), shape) for fade in fades]


def _cells(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, _CELL, ceil_mode=True)


def calm(corrected: Tensor, prior: Tensor, removed: Tensor) -> Tensor:
    """Shrink each band of `corrected - prior` to the slice's own noise, as far as streaks explain the excess."""
    tissue = _cells(prior) > 0.5

    def calmest(energy: Tensor) -> Tensor:
        return (
            torch.where(tissue, energy, torch.nan).flatten(1).nanquantile(_CALM_QUANTILE, 1).nan_to_num()[:, None, None]
        )

    edges = blur(_cells((prior - _below(prior, (0.05, 0.2))[0]) ** 2), 0.4)
    detail = corrected - prior
    levels = [detail, *_below(detail, *(fade for fade, _, _ in _BANDS))]
    bands = [upper - lower for upper, lower in itertools.pairwise(levels)]
    energies = [blur(_cells(band**2), 1.0) + 1e-12 for band in bands]
    noises = [calmest(energy) for energy in energies]
    streaks = blur(_cells((removed - _below(removed, (0.15, 0.35))[0]) ** 2), 1.0)
    streaks = (streaks - _NOISE_REMOVED * (noises[0] + noises[1])).clamp_(min=0)
    for band, energy, noise, (_, leak, anatomy) in zip(bands, energies, noises, _BANDS, strict=True):
        excess = (energy - _NOISE_MARGIN * noise - anatomy * edges).clamp(min=0).minimum(leak * streaks)
        share = functional.interpolate((excess / energy)[None], scale_factor=_CELL, mode="bilinear")[0]
        corrected = corrected - band * share[:, : band.shape[1], : band.shape[2]]
    return corrected
