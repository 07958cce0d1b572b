"""Parallel projection through the Fourier slice theorem.

A view's spectrum is a line through the image's spectrum. The image's FFT is taken on an oversampled grid and read along
those lines with a Kaiser-Bessel kernel (gridding: Jackson et al., IEEE TMI 1991; Beatty et al., IEEE TMI 2005). That
takes 16 weights for each frequency where a ray through 512 pixels takes a thousand, so the matrix is small and quick to
build, and its transpose gives the exact adjoint. Images and views are taken to be band-limited.
"""

import numpy as np
import torch
from scipy.special import i0
from torch import Tensor

from .fbp import even_fast_length
from .geometry import Grid, Rays
from .projector import ParallelProjector
from .sparse import SparseMatrix

TAPS = 4
OVERSAMPLING = 2
_BETA = np.pi * np.sqrt((TAPS / OVERSAMPLING * (OVERSAMPLING - 0.5)) ** 2 - 0.8)
_MARGIN = TAPS // 2
_TABLE_STEPS = 1 << 14


def _inverse_real_fft(spectrum: Tensor, length: int, norm: str) -> Tensor:
    """`irfft` of an even length, after making the zero-frequency and the Nyquist term real, in place.

    The CPU ignores their imaginary parts. cuFFT reads them at some lengths, which shifts a slice by over 100 HU.
    """
    torch.view_as_real(spectrum)[..., :: length // 2, 1] = 0
    return torch.fft.irfft(spectrum, length, norm=norm)


def _as_table(spectra: Tensor) -> Tensor:
    """Complex `[slice, ...]` as real `[sample, slice and part]`, so that a weight is read once for all slices."""
    return torch.view_as_real(torch.stack(spectra.unbind(), -1)).view(-1, 2 * len(spectra))


def _from_table(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `_as_table`. `stack` is several times as quick here as `contiguous`."""
    return torch.stack(torch.view_as_complex(table.view(*shape, -1, 2)).unbind(-1))


class _Axis:
    """One axis of the image, padded so that pixel `count // 2` lies in the middle of the FFT."""

    def __init__(self, count: int, pixel_mm: float) -> None:
        self.length = even_fast_length(max(OVERSAMPLING * count, 4 * TAPS))
        self.pixel_mm = pixel_mm
        start = self.length // 2 - count // 2
        self.pixels = slice(start, start + count)
        self.middle_mm = (count // 2 - (count - 1) / 2) * pixel_mm
        root = np.sqrt(_BETA**2 - (np.pi * TAPS * (np.arange(count) - count // 2) / self.length) ** 2)
        self.compensation = root / (TAPS * np.sinh(root)) * i0(_BETA)

    def taps(self, frequency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The FFT samples around each frequency (in cycles per mm), and their weights."""
        place = frequency * (self.length * self.pixel_mm)
        below = np.floor(place)
        offsets = np.arange(1 - _MARGIN, 1 + _MARGIN, dtype=np.int32)
        distance = (np.arange(_TABLE_STEPS)[:, None] + 0.5) / _TABLE_STEPS - offsets
        kernel = (i0(_BETA * np.sqrt(1 - (distance / _MARGIN) ** 2)) / i0(_BETA) * (-1.0) ** offsets).astype(np.float32)
        weights = kernel[((place - below) * _TABLE_STEPS).astype(np.int32).clip(max=_TABLE_STEPS - 1)]
        # The alternating sign moves the origin to the middle of the FFT.
        first = below.astype(np.int32)
        weights *= (1 - 2 * (first & 1)).astype(np.float32)[:, None]
        return first[:, None] + offsets, weights


class FourierProjector(ParallelProjector):
    """Our own projector, for the CPU and CUDA."""

    band_limited = True

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        super().__init__(grid, rays, device)
        self._down, self._right = (_Axis(n, mm) for n, mm in zip(grid.shape, grid.pixel_mm, strict=True))
        self._columns = self._right.length // 2 + 1 + 2 * _MARGIN
        compensation = np.outer(self._down.compensation, self._right.compensation)
        self._compensation = torch.tensor(compensation, dtype=torch.float32, device=device)

        # A view repeats with this period, which must keep the image's copies off the detector.
        reach_mm = np.hypot(*grid.size_mm) / 2 + abs(rays.detector_mm).max()
        self._period = even_fast_length(max(reach_mm / rays.bin_mm + 1, rays.bins))
        frequency = np.arange(self._period // 2) / (self._period * rays.bin_mm)
        frequency = frequency[frequency < np.hypot(0.5 / grid.pixel_mm[0], 0.5 / grid.pixel_mm[1])]
        angles = np.array(rays.angles)[:, None]
        down, right = -np.sin(angles) * frequency, np.cos(angles) * frequency

        # The real FFT holds only frequencies to the right. The others are read from their mirror image, conjugated.
        side = np.where(np.cos(angles) < 0, -1.0, 1.0)
        self._mirrored = torch.tensor(np.stack([np.ones_like(side), side], -1), dtype=torch.float32, device=device)
        held = (abs(down) * grid.pixel_mm[0] <= 0.5) & (abs(right) * grid.pixel_mm[1] <= 0.5)
        rows, row_weights = self._down.taps((down * side * held).ravel())
        columns, column_weights = self._right.taps((right * side * held).ravel())
        index = torch.from_numpy(rows % self._down.length)[:, :, None]
        index = index + torch.from_numpy((columns + _MARGIN) * self._down.length)[:, None]
        weights = torch.from_numpy(row_weights)[:, :, None] * torch.from_numpy(column_weights)[:, None]
        width = self._down.length * self._columns
        self._gridding = SparseMatrix.of_taps(index.flatten(1).numpy(), weights.flatten(1).numpy(), width, device)

        shift = frequency * rays.detector_mm[0] - down * self._down.middle_mm - right * self._right.middle_mm
        scale = held * grid.pixel_mm[0] * grid.pixel_mm[1] / rays.bin_mm
        self._phase = torch.polar(torch.tensor(scale), torch.tensor(2 * np.pi * shift)).to(device, torch.complex64)

    def _project(self, images: Tensor) -> Tensor:
        count, down, right = len(images), self._down, self._right
        padded = images.new_zeros(count, images.shape[1], right.length)
        torch.mul(images, self._compensation, out=padded[..., right.pixels])
        half = torch.fft.rfft(padded).transpose(1, 2)
        spectrum = half.new_zeros(count, self._columns, down.length)
        spectrum[:, _MARGIN:-_MARGIN, down.pixels] = half
        spectrum[:, :_MARGIN, down.pixels] = half[:, 1 : 1 + _MARGIN].flip(1).conj()
        spectrum[:, -_MARGIN:, down.pixels] = half[:, -1 - _MARGIN : -1].flip(1).conj()
        lines = _from_table(self._gridding.apply(_as_table(torch.fft.fft(spectrum))), self._phase.shape)
        torch.view_as_real(lines)[..., 1].mul_(self._mirrored[..., 1])
        return _inverse_real_fft(lines.mul_(self._phase), self._period, "backward")[..., : self.rays.bins]

    def _adjoint(self, sinograms: Tensor) -> Tensor:
        down, right = self._down, self._right
        lines = torch.fft.rfft(sinograms, self._period, norm="forward")[..., : self._phase.shape[1]]
        lines = lines * self._phase.conj()
        lines[..., 0] /= 2  # every other frequency stands for its negative too
        torch.view_as_real(lines)[..., 1].mul_(self._mirrored[..., 1])
        spectrum = _from_table(self._gridding.apply(_as_table(lines), transposed=True), (self._columns, down.length))
        wide = torch.fft.ifft(spectrum, norm="forward")[..., down.pixels]
        half = wide[:, _MARGIN:-_MARGIN]
        half[:, 1 : 1 + _MARGIN] += wide[:, :_MARGIN].flip(1).conj()
        half[:, -1 - _MARGIN : -1] += wide[:, -_MARGIN:].flip(1).conj()
        half[:, :: half.shape[1] - 1] *= 2
        padded = _inverse_real_fft(half.transpose(1, 2).contiguous(), right.length, "forward")
        return padded[..., right.pixels] * self._compensation
