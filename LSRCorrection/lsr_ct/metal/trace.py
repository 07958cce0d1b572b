"""The rays that cross metal, and what they hold."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..tomo.fbp import EXACT
from ..tomo.geometry import Grid, Rays
from ..tomo.inpainting import Gaps
from ..tomo.projector import Projector, metal_trace

VIEWS_PER_PIXEL = 1.4  # across the grid; more views changed no result


def virtual_rays(grid: Grid) -> Rays:
    """Parallel rays that cover the grid and lose none of its detail."""
    bin_mm = min(grid.pixel_mm)
    views = max(round(VIEWS_PER_PIXEL * max(grid.size_mm) / bin_mm), 32)
    return Rays.parallel(views, int(np.hypot(*grid.size_mm) / bin_mm) + 4, bin_mm)


class Trace:
    """The metal trace of masks `[slice, row, column]`.

    Attributes:
        rays: `[slice, view, bin]`, true where a ray crosses the mask.
        gaps: Those rays with their measured neighbours, for linear interpolation (LI).
    """

    def __init__(self, projector: Projector, mask: Tensor) -> None:
        self.projector = projector
        self.mask = mask
        self.rays = metal_trace(mask, projector)
        self.gaps = Gaps(~self.rays)

    def lost(self) -> Tensor:
        """`[slice, row, column]`: the share of each pixel's rays that cross the mask."""
        return self.projector.back_project(self.rays.float()).div_(torch.pi).clamp_(0, 1)

    def excess(self, images: Tensor) -> Tensor:
        """p - LI(p) for the images' projections p, in mm of water. It is zero outside the trace."""
        sinograms = self.projector.project(images)
        return sinograms - self.gaps.interpolate(sinograms)

    def reconstruct(self, sinograms: Tensor) -> Tensor:
        return self.projector.fbp(sinograms, EXACT)

    def inpaint(self, images: Tensor, prior: Tensor | float = 0.0) -> Tensor:
        """The images with p_prior + LI(p - p_prior) in the trace; without a prior, that is linear interpolation.

        Only the change is reconstructed, so the images keep their sharpness and noise.
        """
        return images - self.reconstruct(self.excess(images - prior))
