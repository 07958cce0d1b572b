"""Metal in rays and in pixels, from the polygons of `hardware.Part`; and the rods that a user can ask for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ..errors import LsrError
from ..tomo.geometry import Grid, Rays, centred
from .hardware import Part, rod
from .materials import METALS

RAYS_PER_BIN = 3  # A bin averages intensities and not paths, which is what draws streaks from a metal's edges.
SHORTEST_ROD_MM = 1e-3  # A disc is so short a rod, since `chords` needs every edge to have a direction.
KINDS = {"screws": "titanium", "ball": "cobalt-chrome", "fillings": "amalgam"}
"""The implants that `place_implants` knows, each with its usual metal."""


def chords(parts: Sequence[Part], angles: Tensor, bins: int, bin_mm: float) -> Tensor:
    """`[..., view, bin]`: the exact length in mm of parallel rays inside polygons, weighted by their densities.

    Along the detector that length is piecewise linear, and bends where a ray meets a corner. So it is the double
    running sum of each edge's change of slope.

    Args:
        parts: Their outlines are `[..., corner]`, with the same leading axes.
        angles: `[view]` in radians, float64, on the device to use.
    """
    turns = torch.polar(torch.ones_like(angles), angles + 1e-4)[:, None]  # so that no edge lies along a ray
    bends = angles.new_zeros(*parts[0].outline.shape[:-1], len(angles), bins + 2)
    for part in parts:
        corners = torch.from_numpy(part.outline.copy()).to(angles.device)[..., None, :] * turns
        edges = corners.roll(-1, -1) - corners
        area = (corners.conj() * edges).imag[..., :1, :].sum(-1, keepdim=True)
        slopes = edges.imag / edges.real
        change = (slopes.roll(1, -1) - slopes) * area.sign() * angles.new_tensor(part.density) * bin_mm
        place = corners.real / bin_mm + (bins - 1) / 2
        below = place.floor().clamp(0, bins)
        bends.scatter_add_(-1, below.long() + 1, change * (place - below))
        bends.scatter_add_(-1, below.long(), change * (1 - place + below))
    return bends.cumsum_(-1).cumsum_(-1).roll(1, -1)[..., :bins].float().clamp_(min=0)


def metal_paths(parts: Sequence[Part], rays: Rays, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """For each material, `[..., view, bin, RAYS_PER_BIN]`: how many mm each ray runs through it.

    Paths add up where parts overlap. The detector must be centred.
    """
    fine = dataclasses.replace(rays, bins=RAYS_PER_BIN * rays.bins, bin_mm=rays.bin_mm / RAYS_PER_BIN)
    paths = {}
    for material in sorted({part.material for part in parts}):
        own = [part for part in parts if part.material == material]
        if rays.is_fan:
            lengths = _fan_chords(own, fine).to(device)
        else:
            lengths = chords(own, torch.tensor(fine.angles, dtype=torch.float64, device=device), fine.bins, fine.bin_mm)
        paths[material] = lengths.unflatten(-1, (rays.bins, RAYS_PER_BIN))
    return paths


def _fan_chords(parts: Sequence[Part], rays: Rays) -> Tensor:
    """`[view, bin]`. The ray at view angle b and fan angle g is the parallel ray at b - g, which a fine table gives."""
    bin_mm = rays.centre_bin_mm / 2
    bins = 2 * math.ceil(max(abs(part.outline).max() for part in parts) / bin_mm) + 3
    table = chords(parts, torch.linspace(0, 2 * math.pi, 2 * len(rays.angles) + 1, dtype=torch.float64), bins, bin_mm)
    angles = (np.array(rays.angles)[:, None] - rays.fan_angles) % (2 * math.pi)
    places = np.stack(np.broadcast_arrays(rays.distances_mm / (bin_mm * (bins - 1) / 2), angles / math.pi - 1), -1)
    return functional.grid_sample(table[None, None], torch.from_numpy(places).float()[None], align_corners=True)[0, 0]


def metal_share(parts: Sequence[Part], grid: Grid, subpixels: int = 4) -> Tensor:
    """`[row, column]`: the share of each square pixel that the parts cover, up to a subpixel along their outline."""
    rows, columns = (subpixels * count for count in grid.shape)
    picture = Image.new("L", (columns, rows))
    for part in parts:
        corners = part.outline * subpixels / grid.pixel_mm[0] + complex(columns, rows) / 2
        ImageDraw.Draw(picture).polygon([(z.real, z.imag) for z in corners], 255 if part.density > 0 else 0)
    return torch.tensor(np.asarray(picture.reduce(subpixels))) / 255


@dataclass(frozen=True)
class Implant:
    """Everything within half a diameter of the line between two points, (right, down) in mm."""

    start: tuple[float, float]
    end: tuple[float, float]
    diameter_mm: float
    material: str

    def __post_init__(self) -> None:
        if self.material not in METALS:
            raise LsrError(f"There is no metal {self.material!r}. Choose one of {', '.join(METALS)}.")
        if not (math.isfinite(sum((*self.start, *self.end, self.diameter_mm))) and self.diameter_mm > 0):
            raise LsrError("An implant needs a place and a diameter above zero. Give them in millimetres.")

    @property
    def part(self) -> Part:
        return Part(rod([complex(*self.start), complex(*self.end) + SHORTEST_ROD_MM], self.diameter_mm), self.material)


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
