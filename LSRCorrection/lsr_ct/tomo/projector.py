"""What every projector offers: project, adjoint, back_project and fbp."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .fbp import EXACT, ramp_filter, view_shares
from .geometry import Grid, Rays

Operator = Callable[[Tensor], Tensor]

_CPU_BLOCK, _CUDA_BLOCK = 8, 32  # slices at a time, which bounds the temporaries
_LEAST_CHORD = 0.25  # pixels of blurred mask that a ray must cross to be in the trace; ringing stays below it


class _Linear(torch.autograd.Function):
    """A linear operator whose gradient is its adjoint."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, operator: Operator, adjoint: Operator, block: int) -> Tensor:
        context.reverse = adjoint, operator, block
        parts = [operator(part) for part in tensor.float().split(block)]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return _Linear.apply(gradient, *context.reverse), None, None, None


class Projector(ABC):
    """The X-ray transform X from a grid to a set of rays, with the same verbs for every geometry.

    Images are `[slice, row, column]`. Sinograms are `[slice, view, bin]`, and for a cone `[row, view, bin]`.
    """

    grid: Grid
    rays: Rays
    device: torch.device

    @abstractmethod
    def project(self, images: Tensor) -> Tensor:
        """X f: the line integrals, with lengths in mm. It is differentiable."""

    @abstractmethod
    def adjoint(self, sinograms: Tensor) -> Tensor:
        """The transpose of `project`, so that <X f, p> = <f, adjoint(p)>."""

    @abstractmethod
    def back_project(self, sinograms: Tensor) -> Tensor:
        """The integral over half a turn of the rays through each pixel, so a sinogram of ones gives pi."""

    @abstractmethod
    def fbp(self, sinograms: Tensor, filter: str = "shepp-logan") -> Tensor:
        """Filtered back projection, which undoes `project`. For a cone it is FDK."""


class SliceProjector(Projector):
    """A projector of parallel rays or fans. It takes any number of slices, and all its verbs are differentiable."""

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        self.grid = grid
        self.rays = rays
        self.device = device
        self._block = _CPU_BLOCK if device.type == "cpu" else _CUDA_BLOCK

    def project(self, images: Tensor) -> Tensor:
        return _Linear.apply(images, self._project, self._adjoint, self._block)

    def adjoint(self, sinograms: Tensor) -> Tensor:
        return _Linear.apply(sinograms, self._adjoint, self._project, self._block)

    @property
    @abstractmethod
    def parallel(self) -> ParallelProjector:
        """A projector of parallel rays that see the same lines. It is the quicker one for repeated use."""

    def to_parallel(self, sinograms: Tensor) -> Tensor:
        """The same data on the rays of `parallel`, with each line counted once."""
        return sinograms

    def from_parallel(self, sinograms: Tensor) -> Tensor:
        """Data on the rays of `parallel`, carried to our own."""
        return sinograms

    @abstractmethod
    def _project(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def _adjoint(self, sinograms: Tensor) -> Tensor: ...


class ParallelProjector(SliceProjector):
    """A projector of parallel rays, whose adjoint serves as the back projection."""

    band_limited = False
    """Whether it reads pixels and bins as samples of a smooth function, and so blurs neither."""

    @property
    def parallel(self) -> ParallelProjector:
        return self

    def back_project(self, sinograms: Tensor) -> Tensor:
        scale = self.rays.bin_mm / (self.grid.pixel_mm[0] * self.grid.pixel_mm[1])
        shares = torch.tensor(view_shares(self.rays) * scale, dtype=torch.float32, device=sinograms.device)
        return self.adjoint(sinograms * shares[:, None])

    def fbp(self, sinograms: Tensor, filter: str = "shepp-logan") -> Tensor:
        # A named filter gives the sharpness that it has in other software, which interpolates linearly.
        soften = self.band_limited and filter != EXACT
        return self.back_project(ramp_filter(sinograms, self.rays.bin_mm, filter, soften=soften))


def metal_trace(mask: Tensor, projector: Projector) -> Tensor:
    """True for each ray that passes through `mask`, `[slice, row, column]`, or within about a pixel of it."""
    soft = mask.float()
    for axis in (1, 2):  # a binomial blur keeps a band-limited projector from ringing
        padded = torch.nn.functional.pad(soft, (0, 0, 1, 1) if axis == 1 else (1, 1))
        count = soft.shape[axis]
        soft = soft / 2 + (padded.narrow(axis, 0, count) + padded.narrow(axis, 2, count)) / 4
    return projector.project(soft) > _LEAST_CHORD * max(projector.grid.pixel_mm)
