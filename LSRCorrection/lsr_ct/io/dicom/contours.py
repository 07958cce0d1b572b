"""From a slice's mask to closed outlines and back. Points are (column, row), with pixel centres at whole numbers."""

from __future__ import annotations

from collections.abc import Iterable

import contourpy
import numpy as np


def outlines(mask: np.ndarray) -> list[np.ndarray]:
    """One polygon `[point, 2]` for each piece of a mask, halfway between its pixels and their neighbours.

    A hole is joined to the outline around it by a channel of no width, DICOM's keyhole technique, which means the same
    whether a reader adds or subtracts nested contours.
    """
    if not mask.any():
        return []
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    box = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    pieces = contourpy.contour_generator(z=box, fill_type="OuterOffset").filled(0.5, 2)
    polygons = []
    for points, starts in zip(*pieces, strict=True):
        polygon, *holes = (_corners(ring[:-1]) for ring in np.split(points, starts[1:-1]))
        for hole in sorted(holes, key=lambda hole: hole[:, 0].min()):
            polygon = _with_keyhole(polygon, hole)
        polygons.append(polygon + np.array([columns[0] - 1, rows[0] - 1]))
    return polygons


def enclosed(polygons: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie inside an odd number of the polygons, so that one inside another is a hole."""
    crossings = np.zeros((shape[0], shape[1] + 1), np.int32)
    for polygon in polygons:
        _, row, column = _crossings(polygon, np.arange(shape[0]))
        np.add.at(crossings, (row, np.ceil(column.round(6)).clip(0, shape[1]).astype(int)), 1)
    return crossings.cumsum(1)[:, :-1] % 2 == 1


def _corners(ring: np.ndarray) -> np.ndarray:
    """The ring without the points that lie on a straight line."""
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    return ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _with_keyhole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """The polygon with a detour around the hole, by a channel that runs straight left from the hole's leftmost point.

    Holes must come from left to right, so that no channel crosses one that is still to come.
    """
    hole = np.roll(hole, -int(hole[:, 0].argmin()), axis=0)
    column, row = hole[0]
    edges, columns = _crossings(polygon, np.array([row]))[::2]
    nearest = int(np.where(columns < column, columns, -np.inf).argmax())
    mouth, after = [[columns[nearest], row]], edges[nearest] + 1
    return np.concatenate([polygon[:after], mouth, hole, hole[:1], mouth, polygon[after:]])


def _crossings(polygon: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Wherever an edge crosses one of the rows: the edge's index, the row's index and the column."""
    start, end = polygon, np.roll(polygon, -1, axis=0)
    edge, row = np.nonzero((start[:, 1:] <= rows) != (end[:, 1:] <= rows))
    start, end = start[edge], end[edge]
    return edge, row, start[:, 0] + (rows[row] - start[:, 1]) * (end[:, 0] - start[:, 0]) / (end[:, 1] - start[:, 1])
