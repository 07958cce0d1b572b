"""Continuing truncated views beyond their last measured ray.

Sinograms are `[slice, view, bin]` in millimetres of water, and `measured` is true for the rays to keep. Gaps within a
view are bridged linearly. A view with no measured ray stays empty.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ..tomo.geometry import Rays
from ..tomo.inpainting import bridge
from .edges import Edge, find_edges
from .ellipse import Ellipse

# These were tuned on clinical chest and abdomen slices, with fields of 150 to 270 mm.
SLOPES = (0.0, 4.0)  # the least and the most that a view is taken to fall at its edge, per millimetre
LENGTHS = (0.2, 1.5)  # the shortest and the longest tail, relative to the reading at the edge
HULL_SHARE = 0.8  # an ellipse through a patient's middle reaches further than the patient does
MASS_QUANTILE = 0.85  # of the views' estimates; too little mass cuts tails off, which costs more than too much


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
    return _join(sinogram, measured, edges, tails)


def adt(sinogram: torch.Tensor, measured: torch.Tensor, rays: Rays) -> torch.Tensor:
    """Adaptive detruncation, after Sourbelle, Kachelriess and Kalender (Eur Radiol 2005).

    An ellipse fitted to the measured rays estimates the patient's hull. Each end of each view continues as the root of
    a parabola that matches its value and slope and vanishes at the hull. The ends then stretch or shrink until the
    views agree on the patient's mass, as those of any real object do.
    """
    measured = measured.expand_as(sinogram)
    return torch.cat([_adt_slice(one[None], kept[None], rays) for one, kept in zip(sinogram, measured, strict=True)])


def _adt_slice(sinogram: torch.Tensor, measured: torch.Tensor, rays: Rays) -> torch.Tensor:
    if measured.all() or not measured.any():
        return torch.where(measured, sinogram, 0)
    angles = np.array(rays.angles)[:, None] - rays.fan_angles
    distances, kept = np.broadcast_to(rays.distances_mm, rays.shape), measured[0].cpu().numpy()
    hull = Ellipse.fit(sinogram[0].cpu().numpy()[kept], angles[kept], distances[kept])
    middle, half = hull.shadow(angles)
    shadow = torch.from_numpy(abs(distances - middle) < half).to(sinogram.device)
    widths = torch.from_numpy(np.gradient(rays.distances_mm)).to(sinogram)

    def total(values: torch.Tensor) -> torch.Tensor:
        return (values * widths).sum(-1, keepdim=True)

    edges = find_edges(sinogram, measured, rays)
    lengths = [HULL_SHARE * total(shadow & (edge.past_mm > 0)) for edge in edges]
    # A fan's views of one object differ in mass. The hull's own views say by how much.
    expected = total(torch.from_numpy(hull.project(angles, distances)).to(sinogram)).clamp(min=1)
    inner = total(_join(sinogram, measured, edges, [torch.zeros_like(sinogram)] * 2))
    seen, mass = measured.any(-1, keepdim=True), None
    for _ in range(4):
        lengths = [
            length.clamp(LENGTHS[0] * edge.value, LENGTHS[1] * edge.value).minimum(edge.room_mm).clamp(min=1e-3)
            for edge, length in zip(edges, lengths, strict=True)
        ]
        tails = [_root_of_parabola(edge, length) for edge, length in zip(edges, lengths, strict=True)]
        outer = total(tails[0] + tails[1]).clamp(min=1e-3)
        if mass is None:
            mass = expected * ((inner + outer) / expected)[seen].quantile(MASS_QUANTILE)
        lengths = [length * (mass - inner) / outer for length in lengths]
    return _join(sinogram, measured, edges, tails)


def _root_of_parabola(edge: Edge, length_mm: torch.Tensor) -> torch.Tensor:
    """value * sqrt((1 - t)(1 + k t)) for t from 0 to 1, with k set by the slope at t = 0."""
    t = edge.past_mm / length_mm
    k = (1 + 2 * edge.slope * length_mm / edge.value.clamp(min=1e-3)).clamp(-1, 1)
    return edge.value * ((1 - t) * (1 + k * t)).clamp(min=0).sqrt() * ((t > 0) & (t < 1))


def _join(
    sinogram: torch.Tensor, measured: torch.Tensor, edges: Sequence[Edge], tails: Sequence[torch.Tensor]
) -> torch.Tensor:
    measured = measured.expand_as(sinogram)
    whole = bridge(torch.where(measured, sinogram, 0), measured)
    for edge, tail in zip(edges, tails, strict=True):
        whole = torch.where(edge.past_mm > 0, tail, whole)
    return torch.where(measured, sinogram, whole)
