"""Slices with metal, together with their rays."""

from functools import cached_property

import torch
from torch import Tensor

from ..tomo.inpainting import Gaps
from ..tomo.projector import Projector
from ..tomo.trace import metal_trace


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
        self.bridge = Gaps(~self.trace).bridge

    @cached_property
    def lost(self) -> Tensor:
        return self.projector.back_project(self.trace.float()).div_(torch.pi).clamp_(0, 1)

    @cached_property
    def linear(self) -> Tensor:
        """The slices with the trace interpolated linearly."""
        return self.reconstruct(self.bridge(self.rays))

    def filled(self, prior_rays: Tensor) -> Tensor:
        """The prior's rays in the trace, with their difference from the measured ones bridged across it."""
        return torch.where(self.trace, prior_rays + self.bridge(self.rays - prior_rays), self.rays)

    def reconstruct(self, completed: Tensor) -> Tensor:
        """Only the change is reconstructed, so the scan keeps its own sharpness and noise."""
        return self.scan + self.projector.fbp(completed - self.rays, self._filter)

    def add(self, change: Tensor) -> None:
        """Change the slices, and their rays with them."""
        self.scan, self.rays = self.scan + change, self.rays + self.projector.project(change)
