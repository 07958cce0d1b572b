"""Where each view's measured rays end, and the water cylinders with which scanners continue them.

Sinograms are `[slice, view, bin]` in millimetres of water, and `measured` is true for the rays to keep.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .geometry import Rays
from .inpainting import interpolate_gaps

SLOPE_MM = 7.0
SLOPE_DEGREES = 4.0
SLOPES = (0.0, 4.0)  # the least and the most that a view is taken to fall at its edge, per millimetre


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


def water_cylinder(sinogram: torch.Tensor, measured: torch.Tensor, rays: Rays) -> torch.Tensor:
    """Continue each end of each view with the water cylinder that matches its value and slope (Hsieh et al., 2004).

    A cylinder of radius R reads p = 2 sqrt(R^2 - d^2) at a distance d from its axis, so d = -p p' / 4 at the edge.
    """
    edges, tails = find_edges(sinogram, measured, rays), []
    for edge in edges:
        from_axis = (-edge.slope).clamp(*SLOPES) * edge.value / 4
        # Any nearer to the axis, and the cylinder would not end on the detector.
        from_axis = from_axis.maximum((edge.value**2 / 4 - edge.room_mm**2) / (2 * edge.room_mm))
        tails.append((edge.value**2 - 4 * edge.past_mm * (2 * from_axis + edge.past_mm)).clamp(min=0).sqrt())
    return join_tails(sinogram, measured, edges, tails)


def join_tails(
    sinogram: torch.Tensor, measured: torch.Tensor, edges: Sequence[Edge], tails: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The measured rays with their gaps bridged, and each edge's tail beyond it."""
    measured = measured.expand_as(sinogram)
    whole = interpolate_gaps(torch.where(measured, sinogram, 0), measured)
    for edge, tail in zip(edges, tails, strict=True):
        whole = torch.where(edge.past_mm > 0, tail, whole)
    return torch.where(measured, sinogram, whole)
