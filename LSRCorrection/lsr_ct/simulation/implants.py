"""Implants as rods with round ends, and where in a patient to put them. Points are (right, down) in millimetres."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from ..errors import LsrError
from ..tomo.geometry import Grid, centred
from .materials import METALS

KINDS = {"screws": "titanium", "ball": "cobalt-chrome", "fillings": "amalgam"}
"""The implants that `place_implants` knows, each with its usual metal."""


@dataclass(frozen=True)
class Implant:
    """Everything within half a diameter of the line between two points, in every slice."""

    start: tuple[float, float]
    end: tuple[float, float]
    diameter_mm: float
    material: str

    def __post_init__(self) -> None:
        if self.material not in METALS:
            raise LsrError(f"There is no metal {self.material!r}. Choose one of {', '.join(METALS)}.")
        if not (math.isfinite(sum((*self.start, *self.end, self.diameter_mm))) and self.diameter_mm > 0):
            raise LsrError("An implant needs a place and a diameter above zero. Give them in millimetres.")


def rod_share(
    grid: Grid,
    right: torch.Tensor,
    down: torch.Tensor,
    turn: torch.Tensor,
    half_length: torch.Tensor,
    radius: torch.Tensor,
) -> torch.Tensor:
    """The share of each pixel that lies in a rod, for a batch of rods whose measures are `[rod, 1, 1]`."""
    rows, columns = (
        torch.from_numpy(centred(n, mm)).to(right) for n, mm in zip(grid.shape, grid.pixel_mm, strict=True)
    )
    x, y = columns - right, rows[:, None] - down
    along = ((x * turn.cos() + y * turn.sin()).abs() - half_length).clamp(min=0)
    depth = radius - torch.hypot(along, y * turn.cos() - x * turn.sin())
    return (depth / max(grid.pixel_mm) + 0.5).clamp(0, 1)


def metal_shares(implants: Sequence[Implant], grid: Grid) -> dict[str, torch.Tensor]:
    """For each metal, `[1, row, column]`: its share of each pixel. Where implants overlap, the first one counts."""
    shares: dict[str, torch.Tensor] = {}
    taken = torch.zeros(1, *grid.shape)
    for implant in implants:
        middle, (dx, dy) = np.add(implant.start, implant.end) / 2, np.subtract(implant.end, implant.start)
        measures = [*middle, math.atan2(dy, dx), math.hypot(dx, dy) / 2, implant.diameter_mm / 2]
        share = rod_share(grid, *torch.tensor(measures, dtype=torch.float32).view(5, 1, 1, 1))
        if not share.any():
            raise LsrError(f"The implant at {implant.start} mm lies outside the field. Move it toward (0, 0).")
        added = (share - taken).clamp(min=0)
        shares[implant.material], taken = shares.get(implant.material, 0) + added, taken + added
    return shares


def place_implants(
    image: np.ndarray, grid: Grid, kind: str, random: np.random.Generator, material: str | None = None
) -> tuple[Implant, ...]:
    """Put one of `KINDS` where an image has the most bone, or else the most tissue."""
    material = material or KINDS[kind]
    sigma = [12 / mm for mm in grid.pixel_mm]
    mass = ndimage.gaussian_filter(np.clip(image - 1.2, 0, 0.3) + 0.01 * image.clip(0, 1), sigma)
    row, column = np.unravel_index(mass.argmax(), mass.shape)
    x = float(centred(grid.shape[1], grid.pixel_mm[1])[column]) + random.uniform(-2, 2)
    y = float(centred(grid.shape[0], grid.pixel_mm[0])[row]) + random.uniform(-2, 2)
    if kind == "ball":
        return (Implant((x, y), (x, y), random.uniform(22, 30), material),)
    if kind == "screws":
        diameter = random.uniform(4.5, 6.5)
        return tuple(Implant((x + 8 * side, y - 16), (x + 16 * side, y + 16), diameter, material) for side in (-1, 1))
    spots = [(x + 17 * place + random.uniform(-3, 3), y + random.uniform(-8, 8)) for place in (-1, 0, 1)]
    return tuple(Implant(spot, spot, random.uniform(3, 6), material) for spot in spots)
