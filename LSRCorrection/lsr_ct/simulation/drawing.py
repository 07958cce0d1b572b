"""Soft-edged shapes painted on one slice. Points are (right, down) in millimetres. Free of torch."""

from __future__ import annotations

import math

import numpy as np

from ..tomo.geometry import Grid, centred

Point = tuple[float, float]
Window = tuple[slice, slice]
WHOLE: Window = (slice(None), slice(None))
WOBBLE_MM = 1.1
MARGIN_MM = 8.0  # around a shape's window, for the wobble and the soft edge


class Drawing:
    """A slice in HU whose coordinates wobble smoothly in three dimensions, so that no outline is a perfect curve.

    A shape is given by its *depth*: millimetres inside its outline, negative outside.
    """

    def __init__(self, grid: Grid, z_mm: float, seed: int) -> None:
        self.z_mm, self.seed = z_mm, seed
        self.down, self.right = (centred(n, mm) for n, mm in zip(grid.shape, grid.pixel_mm, strict=True))
        self.edge_mm = 1.4 * max(grid.pixel_mm)
        self.hu = np.full(grid.shape, -1000, np.float32)
        self.x = self.right.astype(np.float32) + WOBBLE_MM * (self.texture(1, 110) + 0.4 * self.texture(2, 35))
        self.y = self.down.astype(np.float32)[:, None] + WOBBLE_MM * (self.texture(3, 110) + 0.4 * self.texture(4, 35))

    def texture(self, name: int, wavelength_mm: float) -> np.ndarray:
        """A smooth random field of unit variance: a sum of plane waves, and so the same on every grid."""
        waves = 48
        random = np.random.default_rng([self.seed, name])
        kx, ky, kz = random.normal(0, 4 / wavelength_mm, (3, waves))
        phase = random.uniform(0, 2 * math.pi, waves) + 0.6 * kz * self.z_mm
        rows, columns = self.down[:, None] * ky + phase, kx[:, None] * self.right
        field = np.cos(rows) @ np.cos(columns) - np.sin(rows) @ np.sin(columns)
        return (field * math.sqrt(2 / waves)).astype(np.float32)

    def paint(self, depth: np.ndarray, hu: float | np.ndarray, window: Window = WHOLE) -> None:
        value = hu[window] if isinstance(hu, np.ndarray) else hu
        self.hu[window] += np.clip(depth / self.edge_mm + 0.5, 0, 1) * (value - self.hu[window])

    def depth(self, at: Point, radii: Point, turn: float = 0, power: float = 2, window: Window = WHOLE) -> np.ndarray:
        """Depth inside a superellipse that is turned clockwise by `turn` degrees."""
        cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
        x, y = self.x[window] - at[0], self.y[window] - at[1]
        u, v = abs(x * cos + y * sin) / radii[0] + 1e-3, abs(y * cos - x * sin) / radii[1] + 1e-3
        level = (u**power + v**power) ** (1 / power)
        slope = np.hypot((u / level) ** (power - 1) / radii[0], (v / level) ** (power - 1) / radii[1])
        return (1 - level) / slope

    def oval(
        self,
        at: Point,
        radii: Point,
        hu: float | np.ndarray,
        turn: float = 0,
        *,
        power: float = 2,
        rim: tuple[float, float] | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        """Paint a superellipse, with a rim of (mm, HU), and cut to the depth `within`."""
        if min(radii) < 0.3:
            return
        reach = max(radii) * 2 ** max(0.5 - 1 / power, 0) + MARGIN_MM
        window = (
            slice(*np.searchsorted(self.down, [at[1] - reach, at[1] + reach])),
            slice(*np.searchsorted(self.right, [at[0] - reach, at[0] + reach])),
        )
        depth = self.depth(at, radii, turn, power, window)
        if within is not None:
            depth = np.minimum(depth, within[window])
        if rim:
            self.paint(depth, rim[1], window)
        self.paint(depth - (rim[0] if rim else 0), hu, window)

    def section(self, low_mm: float, high_mm: float, power: float = 2) -> float:
        """The relative width, in this slice, of a rounded organ that lies between two heights."""
        along = abs(2 * (self.z_mm - low_mm) / (high_mm - low_mm) - 1)
        return max(1 - along**power, 0) ** 0.5
