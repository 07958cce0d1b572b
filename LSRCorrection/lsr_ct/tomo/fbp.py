"""The filters of filtered back projection, and the weights that count each line once, however often it was measured.

After Kak and Slaney, Principles of Computerized Tomographic Imaging, chapter 3:

    f(x) = sum over the views of  share(view) * (h * (w p))(view, bin through x)

with the ramp filter h, the redundancy weights w, and the angle that each view stands for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from .geometry import Rays

TURN = 2 * np.pi
_WIDEST_GAP = 2.5  # times the next widest, in a sweep that still counts as closed
_LEAST_OFFSET = 2  # bins; a quarter-bin shift or a misalignment is no half fan
_SAME_ANGLE = 1e-9  # radians

EXACT = "exact"
"""The bare ramp, with which reconstruction undoes projection."""

WINDOWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    EXACT: np.ones_like,
    "ram-lak": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda f: np.cos(np.pi * f),
    "hamming": lambda f: 0.54 + 0.46 * np.cos(2 * np.pi * f),
    "hann": lambda f: 0.5 + 0.5 * np.cos(2 * np.pi * f),
}


def even_fast_length(least: float) -> int:
    """The first even length that the FFT handles quickly."""
    return 2 * next_fast_len(int(np.ceil(least / 2)), real=True)


@lru_cache(maxsize=16)
def _response(length: int, name: str, soften: bool) -> Tensor:
    # Sampling the ramp in space, not in frequency, keeps the mean of the image right.
    lag = np.minimum(np.arange(length), length - np.arange(length))
    kernel = np.where(lag % 2, -1 / (np.pi * lag.clip(1)) ** 2, 0.0)
    kernel[0] = 0.25
    frequency = np.fft.rfftfreq(length)
    response = np.fft.rfft(kernel).real * WINDOWS[name](frequency)
    return torch.tensor(response * np.sinc(frequency) ** (2 * soften), dtype=torch.float32)


def ramp_filter(sinograms: Tensor, bin_mm: float, name: str = EXACT, *, soften: bool = False) -> Tensor:
    """Multiply each view's spectrum by |v| W(v), with v in cycles per mm and the window W of that name.

    `soften` adds the blur that a back projector gets from linear interpolation.
    """
    bins = sinograms.shape[-1]
    # The FFT is half again as quick at these lengths as at others with small factors, such as 1458.
    length = min(factor << (math.ceil(2 * bins / factor) - 1).bit_length() for factor in (4, 6, 10))
    response = _response(length, name, soften).to(sinograms.device) / bin_mm
    return torch.fft.irfft(torch.fft.rfft(sinograms, length) * response, length)[..., :bins]


@dataclass(frozen=True)
class Sweep:
    """A scan's views in the order of rotation.

    Attributes:
        order: Indices of the views. They begin after the widest gap.
        angles: Their angles, ascending.
        step: The usual angle between neighbours.
        closed: Whether the views go all the way round.
    """

    order: np.ndarray
    angles: np.ndarray
    step: float
    closed: bool

    @classmethod
    def of(cls, rays: Rays, period: float = TURN) -> Sweep:
        wrapped = np.mod(rays.angles, period)
        order = np.argsort(wrapped, kind="stable")
        gaps = np.diff(wrapped[order], append=wrapped[order[0]] + period)
        order = np.roll(order, -1 - int(gaps.argmax()))
        angles = wrapped[order[0]] + np.mod(wrapped[order] - wrapped[order[0]], period)
        others = np.sort(gaps)[:-1] if len(gaps) > 1 else gaps
        step = float(others[others > _SAME_ANGLE].mean()) if others.max() > _SAME_ANGLE else period
        return cls(order, angles, step, bool(gaps.max() <= _WIDEST_GAP * others.max()))

    @property
    def arc(self) -> float:
        return float(self.angles[-1] - self.angles[0] + self.step)


def view_shares(rays: Rays, period: float = np.pi) -> np.ndarray:
    """The angle that each view stands for: half the way to each of its neighbours.

    >>> np.degrees(view_shares(Rays.parallel(views=4, bins=2, bin_mm=1.0))).round()
    array([45., 45., 45., 45.])
    """
    sweep = Sweep.of(rays, period)
    last = sweep.angles[0] + period - sweep.angles[-1] if sweep.closed else sweep.step
    gaps = np.concatenate([[last], np.diff(sweep.angles), [last]])
    # Views that coincide, as opposite parallel ones do, share their angle equally.
    group = np.concatenate([[0], np.cumsum(gaps[1:-1] > _SAME_ANGLE)])
    totals = np.bincount(group, (gaps[:-1] + gaps[1:]) / 2) / np.bincount(group)
    shares = np.empty(len(group))
    shares[sweep.order] = totals[group]
    return shares


def _rise(fraction: np.ndarray) -> np.ndarray:
    return np.sin(np.pi / 2 * fraction.clip(0, 1)) ** 2


def is_half_fan(rays: Rays) -> bool:
    """Whether the scan relies on opposite views for the side that its offset detector leaves out."""
    return abs(rays.offset_mm) > _LEAST_OFFSET * rays.bin_mm and Sweep.of(rays).closed


def redundancy_weights(rays: Rays) -> np.ndarray:
    """`[view, bin]` weights that add up to one over a ray and its opposite.

    A short scan gets Parker's weights (Med Phys 1982), stretched over any overscan. A full turn gets one half, which an
    offset detector shifts smoothly toward its longer side.
    """
    sweep = Sweep.of(rays)
    if is_half_fan(rays):
        place = rays.detector_mm * np.sign(rays.offset_mm)
        return np.broadcast_to(_rise(0.5 + place / (2 * max(-place.min(), 1e-6))), rays.shape)
    if sweep.closed:
        return np.full(rays.shape, 0.5)
    turned = np.empty(len(rays.angles))
    turned[sweep.order] = sweep.angles - sweep.angles[0] + sweep.step / 2
    spare = sweep.arc - np.pi
    opening = _rise(turned[:, None] / np.maximum(spare + 2 * rays.fan_angles, _SAME_ANGLE))
    closing = _rise((sweep.arc - turned[:, None]) / np.maximum(spare - 2 * rays.fan_angles, _SAME_ANGLE))
    return opening * closing
