"""Slices with metal, together with their rays."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ..tomo.inpainting import Gaps
from ..tomo.projector import Projector
from ..tomo.resampling import blur, grow
from ..tomo.trace import metal_trace

STILL_METAL = 3.0


class Traced:
    """Slices, their rays (measured, or reprojected from them), and which of those cross the metal.

    Attributes:
        trace: The rays that cross the metal.
        lost: The share of each pixel's rays that do.
        bridge: Interpolates any sinogram linearly across the trace.
    """

    def __init__(self, projector: Projector, filter: str, scan: Tensor, rays: Tensor, metal: Tensor) -> None:
        self.projector, self._filter = projector, filter
        self.scan, self.rays, self.metal = scan, rays, metal
        self.trace = metal_trace(metal, projector)
        self.gaps = Gaps(~self.trace)
        self.bridge = self.gaps.bridge

    @cached_property
    def lost(self) -> Tensor:
        return self.projector.back_project(self.trace.float()).div_(torch.pi).clamp_(0, 1)

    @cached_property
    def linear(self) -> Tensor:
        """The slices with the trace interpolated linearly."""
        return self.reconstruct(self.bridge(self.rays))

    @cached_property
    def smooth(self) -> Tensor:
        """`linear` without its noise and fine streaks."""
        return blur(self.linear, 1.2)

    def with_spurs(self, candidates: Tensor) -> Traced:
        """Add the candidates that stay dense without the rays through the metal. A streak would have vanished."""
        doubtful = candidates & ~self.metal
        if doubtful.any() and (spurs := doubtful & (blur(self.linear, 0.5) > STILL_METAL)).any():
            return Traced(self.projector, self._filter, self.scan, self.rays, self.metal | doubtful & grow(spurs, 2))
        return self

    def filled(self, prior_rays: Tensor) -> Tensor:
        """The prior's rays in the trace, with their difference from the measured ones bridged across it."""
        return prior_rays + self.bridge(self.rays - prior_rays)

    def reconstruct(self, completed: Tensor) -> Tensor:
        """Only the change is reconstructed, so the scan keeps its own sharpness and noise."""
        return self.scan + self.projector.fbp(completed - self.rays, self._filter)

    def add(self, change: Tensor) -> None:
        """Change the slices, and their rays with them."""
        self.scan, self.rays = self.scan + change, self.rays + self.projector.project(change)
