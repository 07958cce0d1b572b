"""The filters of filtered back projection (Kak and Slaney, Principles of Computerized Tomographic Imaging, ch. 3)."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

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
    """Filter along the last axis. `soften` adds the blur that a back projector gets from linear interpolation."""
    bins = sinograms.shape[-1]
    length = even_fast_length(2 * bins)
    response = _response(length, name, soften).to(sinograms.device) / bin_mm
    return torch.fft.irfft(torch.fft.rfft(sinograms, length) * response, length)[..., :bins]
