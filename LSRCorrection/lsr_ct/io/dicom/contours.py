"""From masks to closed outlines and back. In a slice, points are (column, row), with pixel centres at whole numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import contourpy
import numpy as np

from ...errors import LsrError
from ...tomo.geometry import bounding_box
from ...volume.volume import Volume

THICKEST_SLICE_MM = 5.5  # Contours further apart were drawn on only some slices, and are not spread over the gaps.
SAME_PLANE_MM = 0.05


def outlines(mask: np.ndarray) -> list[np.ndarray]:
    """One polygon `[point, 2]` for each piece of a mask, halfway between its pixels and their neighbours.

    A hole is joined to the outline around it by a channel of no width, DICOM's keyhole technique, which means the same
    whether a reader adds or subtracts nested contours.
    """
    if not mask.any():
        return []
    rows, columns = bounding_box(mask)
    pieces = contourpy.contour_generator(z=np.pad(mask[rows, columns], 1), fill_type="OuterOffset").filled(0.5, 2)
    polygons = []
    for points, starts in zip(*pieces, strict=True):
        polygon, *holes = (_corners(ring[:-1]) for ring in np.split(points, starts[1:-1]))
        for hole in sorted(holes, key=lambda hole: hole[:, 0].min()):
            polygon = _with_keyhole(polygon, hole)
        polygons.append(polygon + np.array([columns.start - 1, rows.start - 1]))
    return polygons


def enclosed(polygons: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie inside an odd number of the polygons, so that one inside another is a hole."""
    crossings = np.zeros((shape[0], shape[1] + 1), np.int32)
    for polygon in polygons:
        _, row, column = _crossings(polygon, np.arange(shape[0]))
        np.add.at(crossings, (row, np.ceil(column.round(6)).clip(0, shape[1]).astype(int)), 1)
    return crossings.cumsum(1)[:, :-1] % 2 == 1


def filled(contours: Sequence[np.ndarray], all_contours: Sequence[np.ndarray], scan: Volume, path: Path) -> np.ndarray:
    """The scan's voxels inside contours `[point, 3]` in LPS mm, which are some of all those in the set at `path`.

    A plane of contours stands for a slab as thick as the planes of the set lie apart. A slice takes every plane that
    lies within it, and any whose slab holds its centre. So a set drawn on thicker or thinner slices leaves no gaps.
    """
    steps = scan.affine[:3, :3].T
    normals = np.linalg.inv(scan.affine[:3, :3])  # Each row is normal to the planes across one axis.
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    spread_mm = np.max([np.ptp(points @ normals.T, axis=0) for points in contours], axis=0)
    across = min((2, 1, 0), key=lambda axis: round(spread_mm[axis], 2))
    normal = normals[across]
    step_mm = steps[across] @ normal
    if spread_mm[across] > step_mm / 2:
        raise LsrError(f"The contours in {path} lie at an angle to this scan's slices. Draw them on this scan.")

    def height(points: np.ndarray) -> float:
        return round(float((points @ normal).mean()), 2)

    gaps = np.diff(np.unique([height(points) for points in all_contours]))
    least_gap_mm = gaps[gaps > SAME_PLANE_MM].min(initial=np.inf)
    thickness_mm = least_gap_mm if least_gap_mm <= THICKEST_SLICE_MM else 0.0

    mask = np.zeros(scan.voxels.shape, bool)
    slices: np.ndarray = np.moveaxis(mask, 2 - across, 0)
    corners = scan.affine[:3, 3] + np.outer(np.arange(len(slices)), steps[across])
    if scan.slice_shifts is not None and across == 2:
        corners += scan.slice_shifts
    to_pixels = np.linalg.pinv(np.delete(steps, across, axis=0))
    for plane, group in groupby(sorted(contours, key=height), height):
        drawn = list(group)
        distances = abs(corners @ normal - plane)
        reached = distances < thickness_mm / 2 + 0.01
        reached[distances.argmin()] |= distances.min() <= step_mm / 2 + 0.01
        for index in np.flatnonzero(reached):
            slices[index] |= enclosed(((points - corners[index]) @ to_pixels for points in drawn), slices.shape[1:])
    if not mask.any():
        raise LsrError(f"That structure of {path} lies outside the scan. Give the set that was drawn on this scan.")
    return mask


def _corners(ring: np.ndarray) -> np.ndarray:
    """The ring without the points that lie on a straight line."""
    before = ring - np.roll(ring, 1, axis=0)
    after = np.roll(before, -1, axis=0)
    return ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _with_keyhole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """The polygon with a detour around the hole, by a channel that runs straight left from the hole's leftmost point.

    Holes must come from left to right, so that no channel crosses one that is still to come.
    """
    hole = np.roll(hole, -int(hole[:, 0].argmin()), axis=0)
    column, row = hole[0]
    edges, columns = _crossings(polygon, np.array([row]))[::2]
    nearest = int(np.where(columns < column, columns, -np.inf).argmax())
    mouth = [[columns[nearest], row]]
    after = edges[nearest] + 1
    return np.concatenate([polygon[:after], mouth, hole, hole[:1], mouth, polygon[after:]])


def _crossings(polygon: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Wherever an edge crosses one of the rows: the edge's index, the row's index and the column."""
    start, end = polygon, np.roll(polygon, -1, axis=0)
    edge, row = np.nonzero((start[:, 1:] <= rows) != (end[:, 1:] <= rows))
    start, end = start[edge], end[edge]
    return edge, row, start[:, 0] + (rows[row] - start[:, 1]) * (end[:, 0] - start[:, 0]) / (end[:, 1] - start[:, 1])
