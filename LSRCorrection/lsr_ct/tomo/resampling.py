"""Blur, dilate and resample batches of slices, and thin a scan's rays."""

import dataclasses
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .fbp import Sweep
from .geometry import Grid, Rays, centred
from .sparse import BandedMatrix

_LEAST_ROLL = np.radians(5)  # the prior was trained on slices turned this far
_FADE_PIXELS = 4  # of a target, over which `Resampler.reach` falls to zero; the kernel rings within three


@lru_cache(maxsize=256)
def _gaussian(count: int, sigma: float, device: torch.device) -> BandedMatrix:
    lag = (np.arange(count)[:, None] - np.arange(count)) / sigma
    kernel = np.exp(-(lag.clip(-5, 5) ** 2) / 2) * (abs(lag) <= 4)
    return BandedMatrix(kernel / kernel.sum(1, keepdims=True), device)


def blur(slices: Tensor, sigma: float | tuple[float, float]) -> Tensor:
    """A Gaussian blur of the last two axes, with sigma in samples."""
    down, right = sigma if isinstance(sigma, tuple) else (sigma, sigma)
    slices = slices.float()
    if down:
        slices = _gaussian(slices.shape[-2], down, slices.device).along_columns(slices)
    if right:
        slices = _gaussian(slices.shape[-1], right, slices.device).along_rows(slices)
    return slices


def masked_blur(values: Tensor, weights: Tensor, sigma: float | tuple[float, float], least: float = 1e-3) -> Tensor:
    """The local mean of the weighted values, G * (w f) / max(G * w, least): a normalised convolution.

    It fades to zero where the blurred weights fall below `least`.

    >>> masked_blur(torch.tensor([[2.0, 99.0, 2.0]]), torch.tensor([[True, False, True]]), (0, 0.5))
    tensor([[2., 2., 2.]])
    """
    return blur(values * weights, sigma) / blur(weights, sigma).clamp(min=least)


def dilate(mask: Tensor, pixels: int = 1) -> Tensor:
    """Dilate the last two axes by a square.

    >>> dilate(torch.tensor([[True, False, False]]))
    tensor([[ True,  True, False]])
    """
    for axis in (-2, -1):
        for _ in range(pixels):
            count, grown = mask.shape[axis] - 1, mask.clone()
            grown.narrow(axis, 0, count).logical_or_(mask.narrow(axis, 1, count))
            grown.narrow(axis, 1, count).logical_or_(mask.narrow(axis, 0, count))
            mask = grown
    return mask


def lanczos(
    to: np.ndarray, to_mm: float, source: np.ndarray, source_mm: float, device: torch.device | str
) -> BandedMatrix:
    """The matrix that resamples values at the places `source` to the places `to`, given the pitch of each."""
    distance = (to[:, None] - source) / max(to_mm, source_mm)
    weights = np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3) * source_mm / max(to_mm, source_mm)
    return BandedMatrix(weights / weights.sum(1, keepdims=True).clip(0.5), device)


class Resampler:
    """Carries images between a source grid and a target grid that lies centred on a point of it, and perhaps turned.

    Beyond either grid an image counts as zero.

    Args:
        centre: Where the target's middle lies, in mm (down, right) of the source's.
        roll: How far the target is turned clockwise, in radians. It must be square to be turned.

    Attributes:
        grid: The target.
        reach: On the source: 1 where the target covers it, fading to 0 at the target's edge.
    """

    def __init__(
        self, source: Grid, target: Grid, device: torch.device, centre: tuple[float, float] = (0, 0), roll: float = 0
    ) -> None:
        self.grid = target
        self.roll = roll if abs(roll) > _LEAST_ROLL else 0
        self._to_target = []
        self._to_source = []
        for axis in (0, 1):
            on_source = centred(source.shape[axis], source.pixel_mm[axis]), source.pixel_mm[axis]
            on_target = centred(target.shape[axis], target.pixel_mm[axis]) + centre[axis], target.pixel_mm[axis]
            self._to_target.append(lanczos(*on_target, *on_source, device))
            self._to_source.append(lanczos(*on_source, *on_target, device))
        fades = [((n - 1) / 2 - abs(centred(n)) - 1).clip(0, _FADE_PIXELS) / _FADE_PIXELS for n in target.shape]
        window = torch.tensor(np.outer(*fades)[None], dtype=torch.float32, device=device)
        self.reach = self.to_source(window).clamp(0, 1)

    def to_target(self, images: Tensor) -> Tensor:
        return _turn(self._to_target[1].along_rows(self._to_target[0].along_columns(images.float())), self.roll)

    def to_source(self, images: Tensor) -> Tensor:
        return self._to_source[0].along_columns(self._to_source[1].along_rows(_turn(images, -self.roll)))


def _turn(images: Tensor, roll: float) -> Tensor:
    if not roll:
        return images
    matrix = images.new_tensor([[[np.cos(roll), -np.sin(roll), 0], [np.sin(roll), np.cos(roll), 0]]])
    places = functional.affine_grid(matrix, [1, *images.shape], align_corners=False)
    return functional.grid_sample(images[None], places, mode="bicubic", align_corners=False)[0]


class CoarseRays:
    """Keeps some of the views and merges neighbouring bins.

    Args:
        used: `[view, bin]`, true for the rays that matter. Views and outer bins with none are left out.
        pixel_mm: The pitch to aim for at the isocentre.
        step: The angle between views to aim for.
    """

    def __init__(self, rays: Rays, used: np.ndarray, pixel_mm: float, step: float) -> None:
        angles = np.array(rays.angles)
        views = np.flatnonzero(used.any(1))
        bins = np.flatnonzero(used.any(0))
        sweep = Sweep.of(dataclasses.replace(rays, angles=tuple(angles[views])))
        self._views = views[sweep.order[:: max(1, round(step / sweep.step))]].tolist()
        span = int(bins[-1] + 1 - bins[0])
        self._group = int(np.clip(round(pixel_mm / rays.centre_bin_mm), 1, max(1, span // 2)))
        count = max(2, span // self._group)
        first = min(bins[0], rays.bins - count * self._group)
        self._bins = slice(first, first + count * self._group)
        self.rays = dataclasses.replace(
            rays,
            angles=tuple(angles[self._views].tolist()),
            bins=count,
            bin_mm=rays.bin_mm * self._group,
            offset_mm=float(rays.detector_mm[self._bins].mean()),
        )
        self._matrix = lanczos(self.rays.detector_mm, self.rays.bin_mm, rays.detector_mm, rays.bin_mm, "cpu")

    def resample(self, sinograms: Tensor) -> Tensor:
        """Values on the coarse rays, as sharp as those can hold."""
        return self._matrix.along_rows(sinograms[:, self._views])

    def share(self, flags: Tensor) -> Tensor:
        """The share of each coarse ray's fine rays that are flagged."""
        return functional.avg_pool1d(flags[:, self._views, self._bins].float(), self._group)
