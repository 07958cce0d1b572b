"""Where each view's measured rays end, and how the sinogram behaves there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..tomo.geometry import Rays

SLOPE_MM = 7.0
SLOPE_DEGREES = 4.0


@dataclass(frozen=True)
class Edge:
    """One end of every view's measured rays. Each field is `[slice, view, 1]`, except `past_mm`.

    Attributes:
        side: -1 for the end toward bin 0, +1 for the other.
        at_mm: The last measured ray's signed distance from the isocentre.
        value: Its reading, in millimetres of water; zero in a view with no measured ray.
        slope: The change of the reading per millimetre outward.
        past_mm: `[slice, view, bin]`: how far each ray lies beyond that ray; not above zero for the others.
    """

    side: int
    at_mm: torch.Tensor
    value: torch.Tensor
    slope: torch.Tensor
    past_mm: torch.Tensor

    @property
    def room_mm(self) -> torch.Tensor:
        """The distance to the end of the detector."""
        return self.past_mm.amax(-1, keepdim=True).clamp(min=1e-3)


def find_edges(sinogram: torch.Tensor, measured: torch.Tensor, rays: Rays) -> list[Edge]:
    """Both ends of each view, which need not be symmetric nor the same in every view."""
    measured = measured.expand_as(sinogram)
    sinogram = torch.where(measured, sinogram, 0)
    distance = torch.from_numpy(rays.distances_mm).to(sinogram)
    bins = torch.arange(rays.bins, device=sinogram.device)
    inward = torch.arange(max(3, round(SLOPE_MM / rays.centre_bin_mm)), device=sinogram.device)
    first = torch.where(measured, bins, rays.bins - 1).amin(-1, keepdim=True)
    last = torch.where(measured, bins, 0).amax(-1, keepdim=True)
    edges = []
    for side, end in ((-1, first), (1, last)):
        near = (end - side * inward).clamp(0, rays.bins - 1)
        x, y, weight = side * distance[near], sinogram.gather(-1, near), measured.gather(-1, near).to(sinogram)
        x = weight * (x - (weight * x).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp(min=1))
        # A least-squares line through the last rays, pooled over neighbouring views.
        rise, run = (_pool_views((x * other).sum(-1, keepdim=True), rays) for other in (y, x))
        slope = rise / run.clamp(min=1e-6)
        edges.append(Edge(side, distance[end], y[..., :1].clamp(min=0), slope, side * (distance - distance[end])))
    return edges


def _pool_views(values: torch.Tensor, rays: Rays) -> torch.Tensor:
    """A Gaussian sum over nearby angles, in whatever order the views are stored."""
    angles = np.degrees(rays.angles)
    apart = (angles[:, None] - angles + 180) % 360 - 180
    weights = np.exp(-0.5 * (apart / SLOPE_DEGREES) ** 2) * (abs(apart) < 4 * SLOPE_DEGREES)
    return (values[..., 0] @ torch.from_numpy(weights).to(values))[..., None]
