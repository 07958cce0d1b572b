"""Continuing truncated views beyond their last measured ray.

Sinograms are `[slice, view, bin]` in millimetres of water, and `measured` is true for the rays to keep. Gaps within a
view are bridged linearly. A view with no measured ray stays empty.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize

from ..errors import LsrError
from ..tomo.extrapolation import Edge, find_edges, join_tails, water_cylinder
from ..tomo.geometry import Rays

# These were tuned on clinical chest and abdomen slices, with fields of 150 to 270 mm.
LENGTHS = (0.2, 1.5)  # the shortest and the longest tail, relative to the reading at the edge
HULL_SHARE = 0.8  # an ellipse through a patient's middle reaches further than the patient does
MASS_QUANTILE = 0.85  # of the views' estimates; too little mass cuts tails off, which costs more than too much
FITTED_RAYS = 3000
DENSITY = 0.9  # of the ellipse, relative to water
DENSITY_PULL = 150.0  # the misfit in mm that a unit of deviation from that costs


def complete_classically(method: str, sinograms: torch.Tensor, measured: torch.Tensor, rays: Rays) -> torch.Tensor:
    if not measured.any(2).all():
        raise LsrError(f"The method {method} cannot fill whole views. Choose the method lsr.")
    return {"adt": adt, "water-cylinder": water_cylinder}[method](sinograms, measured, rays)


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
    distances = np.broadcast_to(rays.distances_mm, rays.shape)
    kept = measured[0].cpu().numpy()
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
    inner = total(join_tails(sinogram, measured, edges, [torch.zeros_like(sinogram)] * 2))
    seen = measured.any(-1, keepdim=True)
    mass = None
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
    return join_tails(sinogram, measured, edges, tails)


def _root_of_parabola(edge: Edge, length_mm: torch.Tensor) -> torch.Tensor:
    """value * sqrt((1 - t)(1 + k t)) for t from 0 to 1, with k set by the slope at t = 0."""
    t = edge.past_mm / length_mm
    k = (1 + 2 * edge.slope * length_mm / edge.value.clamp(min=1e-3)).clamp(-1, 1)
    return edge.value * ((1 - t) * (1 + k * t)).clamp(min=0).sqrt() * ((t > 0) & (t < 1))


@dataclass(frozen=True)
class Ellipse:
    """The uniform ellipse that best explains a slice's measured rays: an estimate of the patient's hull.

    Half-axes and centre in millimetres, turn in radians, and attenuation relative to water.
    """

    a: float
    b: float
    x: float
    y: float
    turn: float
    density: float

    def shadow(self, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The middle and the half width of its shadow in parallel views."""
        middle = self.x * np.cos(angles) + self.y * np.sin(angles)
        return middle, np.hypot(self.a * np.cos(angles - self.turn), self.b * np.sin(angles - self.turn))

    def project(self, angles: np.ndarray, distances_mm: np.ndarray) -> np.ndarray:
        middle, half = self.shadow(angles)
        chord = 2 * self.a * self.b / half**2 * np.sqrt(np.maximum(half**2 - (distances_mm - middle) ** 2, 0))
        return self.density * chord

    @classmethod
    def fit(cls, readings: np.ndarray, angles: np.ndarray, distances_mm: np.ndarray) -> Ellipse:
        """Least squares on a sample of rays, each given by its reading, parallel angle and signed distance.

        Central rays cannot tell a small dense body from a large light one, so the density is held near a torso's.
        """
        pick = np.random.default_rng(0).integers(len(readings), size=FITTED_RAYS)
        readings = readings[pick]
        angles = angles[pick]
        distances_mm = distances_mm[pick]

        def misfit(values: np.ndarray) -> np.ndarray:
            error = (cls(*values).project(angles, distances_mm) - readings) / FITTED_RAYS**0.5
            return np.append(error, DENSITY_PULL * (values[-1] - DENSITY))

        radius = max(float(np.percentile(readings, 75)) / 2, 5)
        start = [1.2 * radius, radius, 0, 0, 0, DENSITY]
        bounds = ([2, 2, -np.inf, -np.inf, -np.inf, 0.3], np.inf)
        scale = [50, 50, 50, 50, 0.5, 0.2]
        return cls(*optimize.least_squares(misfit, start, bounds=bounds, x_scale=scale, ftol=1e-5, max_nfev=40).x)
