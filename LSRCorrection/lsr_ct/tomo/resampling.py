"""Blur, dilate and resample batches of slices, and thin a scan's rays."""

import dataclasses
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .fbp import Sweep
from .geometry import Grid, Rays, centred

_LEAST_ROLL = np.radians(5)  # the prior was trained on slices turned this far
_FADE_PIXELS = 4  # of a target, over which `Resampler.reach` falls to zero; the kernel rings within three
_SHORT_KERNEL = 5  # samples to either side, up to which a sum of shifted copies is quicker than a matrix


@lru_cache(maxsize=32)
def _gaussian(count: int, sigma: float, device: torch.device) -> Tensor:
    lag = (np.arange(count)[:, None] - np.arange(count)) / sigma
    kernel = np.exp(-(lag.clip(-5, 5) ** 2) / 2) * (abs(lag) < 4)
    return torch.tensor(kernel / kernel.sum(1, keepdims=True), dtype=torch.float32, device=device)


def _blur_along(slices: Tensor, axis: int, sigma: float) -> Tensor:
    count, reach = slices.shape[axis], round(3 * sigma)
    if reach > _SHORT_KERNEL or reach >= count:
        matrix = _gaussian(count, sigma, slices.device)
        return slices @ matrix.T if axis == -1 else matrix @ slices
    weights = np.exp(-((np.arange(-reach, reach + 1) / sigma) ** 2) / 2)
    total = slices.clone()
    for shift, weight in enumerate(weights[reach + 1 :].tolist(), 1):
        total.narrow(axis, shift, count - shift).add_(slices.narrow(axis, 0, count - shift), alpha=weight)
        total.narrow(axis, 0, count - shift).add_(slices.narrow(axis, shift, count - shift), alpha=weight)
    scale = slices.new_tensor(1 / np.convolve(np.ones(count), weights)[reach : reach + count])
    return total.mul_(scale if axis == -1 else scale[:, None])


def blur(slices: Tensor, sigma: float | tuple[float, float]) -> Tensor:
    """A Gaussian blur of the last two axes, with sigma in samples."""
    slices = slices.float()
    for axis, along in zip((-2, -1), sigma if isinstance(sigma, tuple) else (sigma, sigma), strict=True):
        slices = _blur_along(slices, axis, along) if along else slices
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


def lanczos(to: np.ndarray, to_mm: float, source: np.ndarray, source_mm: float, device: torch.device | str) -> Tensor:
    """The matrix that resamples values at the places `source` to the places `to`, given the pitch of each."""
    distance = (to[:, None] - source) / max(to_mm, source_mm)
    weights = np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3) * source_mm / max(to_mm, source_mm)
    return torch.tensor(weights / weights.sum(1, keepdims=True).clip(0.5), dtype=torch.float32, device=device)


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
        return _turn(self._to_target[0] @ images.float() @ self._to_target[1].T, self.roll)

    def to_source(self, images: Tensor) -> Tensor:
        return self._to_source[0] @ _turn(images, -self.roll) @ self._to_source[1].T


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
        self._matrix = lanczos(self.rays.detector_mm, self.rays.bin_mm, rays.detector_mm, rays.bin_mm, "cpu").T

    def resample(self, sinograms: Tensor) -> Tensor:
        """Values on the coarse rays, as sharp as those can hold."""
        return sinograms[:, self._views] @ self._matrix.to(sinograms.device)

    def share(self, flags: Tensor) -> Tensor:
        """The share of each coarse ray's fine rays that are flagged."""
        return functional.avg_pool1d(flags[:, self._views, self._bins].float(), self._group)
