"""Find the field of measurement from the padding around it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..errors import LsrError
from ..tomo.geometry import Grid, centred
from ..volume.stack import Stack

_SAMPLED_SLICES = 12
_RINGS = 6
_TISSUE = 900  # HU above air
_FULL = 0.85  # a ring this dense, as a share of the innermost, is not blended with the padding
_LEAST_ARC = 0.06  # the share of a circle that must be seen for it to count


@dataclass(frozen=True)
class Field:
    """The part of each slice that the scanner measured.

    Attributes:
        centre: In mm (down, right) of the slice's middle.
        circular: False where the scan fills its rectangle; the radius then reaches the corners.
    """

    radius_mm: float
    centre: tuple[float, float] = (0.0, 0.0)
    circular: bool = True

    def inside(self, grid: Grid) -> np.ndarray:
        return grid.distance_mm(self.centre) <= self.radius_mm + 1e-3


def find_field(stack: Stack, radius_mm: float | None = None, centre_mm: tuple[float, float] | None = None) -> Field:
    """The field that the padding shows, with what the user gave in place of what was found."""
    found = _from_padding(stack)
    if radius_mm is None and centre_mm is None:
        return found
    centre = found.centre if centre_mm is None else stack.from_patient(centre_mm)
    field = Field(radius_mm or (found.radius_mm if found.circular else min(stack.grid.size_mm) / 2), centre)
    if field.inside(stack.grid).sum() < 64:
        raise LsrError("The field of measurement holds almost none of the scan. Check its radius and centre, in mm.")
    return field


def _from_padding(stack: Stack) -> Field:
    grid = stack.grid
    rectangle = Field(float(np.hypot(*grid.size_mm)) / 2, circular=False)
    sample = stack.voxels[np.unique(np.linspace(0, stack.count - 1, _SAMPLED_SLICES).astype(int))]
    fill = stack.scale.padding
    if fill is not None:
        scanned = np.asarray(~stack.scale.is_padding(sample).all(0))
    else:
        corners = sample[:, [0, 0, -1, -1], [0, -1, 0, -1]]
        steady = corners[0, (corners == corners[0]).all(0) & (stack.scale.hu_of(corners[0]) < -900)]
        if not steady.size:
            return rectangle
        scanned = (sample != steady.min()).any(0)
    if not scanned.any():
        return rectangle
    field = _enclosing_arc(scanned, grid)
    # Padding at the value of air also surrounds any round object in noise-free air. A field reaches the image's edge,
    # or ends more sharply than an object can.
    if field:
        rings = _rings(field, stack, sample)
        if fill is not None or _reaches_the_edge(field, grid) or _ends_sharply(rings):
            return Field(field.radius_mm - _dark_rings(rings) * max(grid.pixel_mm) / 2, field.centre)
    inscribed = Field(min(grid.size_mm) / 2)
    return rectangle if (scanned & (grid.distance_mm() > inscribed.radius_mm + 2)).any() else inscribed


def _outline(scanned: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The outermost scanned pixels of each row and column in mm, and which of them are clear of the image's edge."""
    found = []
    for view, order in ((scanned, [0, 1]), (scanned.T, [1, 0])):
        lines = np.flatnonzero(view.any(1))
        for ends in (view[lines].argmax(1), view.shape[1] - 1 - view[lines, ::-1].argmax(1)):
            found.append(np.stack([lines, ends], 1)[:, order])
    index = np.unique(np.concatenate(found), axis=0)
    places = np.stack([centred(grid.shape[axis], grid.pixel_mm[axis])[index[:, axis]] for axis in (0, 1)], 1)
    return places, ((index > 0) & (index < np.array(grid.shape) - 1)).all(1)


def _circles(points: np.ndarray) -> np.ndarray:
    """Least-squares centres of groups of points `[group, point, 2]`."""
    matrix = np.concatenate([2 * points, np.ones_like(points[..., :1])], -1)
    return (np.linalg.pinv(matrix) @ (points**2).sum(-1, keepdims=True))[:, :2, 0]


def _enclosing_arc(scanned: np.ndarray, grid: Grid) -> Field | None:
    """The circle around everything scanned that most of the outline lies on."""
    outline, clear = _outline(scanned, grid)
    if clear.sum() < 12:
        return None
    pixel_mm, free = max(grid.pixel_mm), outline[clear]

    def on_rim(centres: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
        distances = np.linalg.norm(outline - centres[:, None], axis=2)
        radii = distances.max(1)
        return radii, distances[:, clear] > radii[:, None] - width * pixel_mm

    centres = _circles(free[np.random.default_rng(0).integers(len(free), size=(300, 3))])
    centres = np.concatenate([[[0, 0]], centres[(abs(centres) < grid.size_mm).all(1)]])
    centre = centres[[on_rim(centres, 1.5)[1].sum(1).argmax()]]
    for _ in range(2):
        rim = free[on_rim(centre, 1.5)[1][0]]
        if len(rim) < 12:
            return None
        centre = _circles(rim[None])
    centres = np.concatenate([[[0, 0]], centre])
    radii, rims = on_rim(centres, 1.0)
    best = int(rims[1].sum() > 1.05 * rims[0].sum())  # most fields are centred exactly
    if rims[best].sum() * pixel_mm < _LEAST_ARC * 2 * np.pi * radii[best] or radii[best] > np.hypot(*grid.size_mm):
        return None
    return Field(float(radii[best]), (float(centres[best, 0]), float(centres[best, 1])))


def _reaches_the_edge(field: Field, grid: Grid) -> bool:
    room_mm = min(size / 2 - abs(at) for size, at in zip(grid.size_mm, field.centre, strict=True))
    return field.radius_mm > 0.96 * room_mm - max(grid.pixel_mm)


def _rings(field: Field, stack: Stack, sample: np.ndarray) -> list[np.ndarray]:
    """The density of the field's outermost pixels, in rings of half a pixel from the outside in."""
    ring = (2 * (field.radius_mm - stack.grid.distance_mm(field.centre)) / max(stack.grid.pixel_mm) + 1e-3) // 1
    return [(stack.scale.hu_of(sample[:, ring == k]) + 1000).clip(0) for k in range(_RINGS) if (ring == k).any()]


def _densest(ring: np.ndarray) -> float:
    return float(np.percentile(ring.clip(max=_TISSUE), 99))


def _ends_sharply(rings: list[np.ndarray]) -> bool:
    """Whether the outermost pixels get as dense as those just within, and are not all alike as a drawn disc's are."""
    return _densest(rings[0]) > _FULL * _densest(rings[-1]) and bool(rings[0].std() > 0)


def _dark_rings(rings: list[np.ndarray]) -> int:
    """Some scanners put a ring of air just inside their padding, and resampling blends the two."""
    if _densest(rings[-1]) < _TISSUE / 2 or _densest(rings[0]) > _FULL * _densest(rings[-1]):
        return 0
    densities = np.array([ring.clip(max=_TISSUE).mean() for ring in rings])
    return int((densities >= _FULL * densities[-1]).argmax()) + 1
