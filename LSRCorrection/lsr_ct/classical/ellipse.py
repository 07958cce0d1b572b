"""The uniform ellipse that best explains a slice's measured rays: an estimate of the patient's hull."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import optimize

FITTED_RAYS = 3000
DENSITY, DENSITY_PULL = 0.9, 150.0


@dataclass(frozen=True)
class Ellipse:
    """Half-axes and centre in millimetres, turn in radians, and attenuation relative to water."""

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
        readings, angles, distances_mm = readings[pick], angles[pick], distances_mm[pick]

        def misfit(values: np.ndarray) -> np.ndarray:
            error = (cls(*values).project(angles, distances_mm) - readings) / FITTED_RAYS**0.5
            return np.append(error, DENSITY_PULL * (values[-1] - DENSITY))

        radius = max(float(np.percentile(readings, 75)) / 2, 5)
        start = [1.2 * radius, radius, 0, 0, 0, DENSITY]
        bounds = ([2, 2, -np.inf, -np.inf, -np.inf, 0.3], np.inf)
        scale = [50, 50, 50, 50, 0.5, 0.2]
        return cls(*optimize.least_squares(misfit, start, bounds=bounds, x_scale=scale, ftol=1e-5, max_nfev=40).x)
