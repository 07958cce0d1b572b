"""What is drawn over the input: the metal, and the fields. These nodes are in no list and are never saved."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
import slicer
import vtk
from lsr_ct.tomo.geometry import Grid
from lsr_ct.truncation.field import Field
from vtk.util import numpy_support

from . import nodes, segments
from .nodes import Node
from .scan import Scan
from .sinogram import METAL_COLOUR, OUTSIDE_COLOUR

METAL = "Metal"
WORK_SECONDS = 0.04
EXTENDED_COLOUR = (0.45, 0.85, 0.45)


class MetalOverlay:
    """Shows the current slice's metal at once, and the other slices' when `advance` has found time for them all."""

    def __init__(self, scan: Scan, mask_of: Callable[[int], np.ndarray], indices: Sequence[int]) -> None:
        self.node = nodes.add_scratch(segments.SEGMENTATION, "LSR metal preview")
        self.node.GetDisplayNode().SetVisibility3D(False)
        self.node.SetAndObserveTransformNodeID(scan.node.GetTransformNodeID())
        self._scan = scan
        self.restart(mask_of, indices)

    def restart(self, mask_of: Callable[[int], np.ndarray], indices: Sequence[int]) -> None:
        self._mask_of, self._waiting = mask_of, set(indices)
        self._masks = np.zeros(self._scan.stack.voxels.shape, bool)  # pages that stay zero take no memory
        self._with_metal: set[int] = set()
        self._shown: int | None = None

    def advance(self, current: int) -> None:
        if not self._waiting:
            return
        deadline = time.monotonic() + WORK_SECONDS
        for index in sorted(self._waiting, key=lambda index: abs(index - current)):
            self._waiting.remove(index)
            if (mask := self._mask_of(index)).any():
                self._masks[index] = mask
                self._with_metal.add(index)
            if time.monotonic() > deadline:
                break
        if not self._waiting:
            self._show(min(self._with_metal, default=current), max(self._with_metal, default=current))
        elif self._shown != current:
            self._show(current, current)
            self._shown = current

    def _show(self, first: int, last: int) -> None:
        placed = self._scan.place(first, self._masks[first : last + 1])
        segments.write_segment(self.node, METAL, METAL_COLOUR, *placed)


class FieldOverlay:
    """A tube along the scan axis: a closed line in the slices, and two straight ones in the other views."""

    def __init__(self, name: str, colour: tuple[float, float, float]) -> None:
        self.node: Node = None
        self._name, self._colour = name, colour

    def show(self, scan: Scan, outline: np.ndarray, indices: Sequence[int]) -> None:
        """`outline` holds the corners of a polygon, in (down, right) mm."""
        if not nodes.in_scene(self.node):
            self.node = nodes.add_scratch("vtkMRMLModelNode", self._name)
            self.node.SetSelectable(False)
            display = self.node.GetDisplayNode()
            display.SetColor(self._colour)
            display.SetVisibility2D(True)
            display.SetVisibility3D(False)
            display.SetSliceIntersectionThickness(2)
        ends = indices[0] - 0.5, indices[-1] + 0.5
        corners = np.array([scan.ras(end, point) for point in (*outline, outline[0]) for end in ends])
        points, strip, tube = vtk.vtkPoints(), vtk.vtkCellArray(), vtk.vtkPolyData()
        points.SetData(numpy_support.numpy_to_vtk(corners, deep=True))
        for first in range(0, len(corners) - 2, 2):
            strip.InsertNextCell(4, [first, first + 1, first + 3, first + 2])
        tube.SetPoints(points)
        tube.SetPolys(strip)
        self.node.SetAndObserveTransformNodeID(scan.node.GetTransformNodeID())
        self.node.SetAndObservePolyData(tube)

    def clear(self) -> None:
        nodes.remove(self.node)
        self.node = None


def editable_metal(scan: Scan, threshold_hu: float | None) -> Node:
    """The metal of every slice as an ordinary segmentation, the user's to edit and to keep."""
    masks = np.empty(scan.stack.voxels.shape, bool)
    for index in range(scan.stack.count):
        masks[index] = scan.finder(threshold_hu).mask(index)
    segmentation = segments.add_segmentation(scan.node, f"{scan.node.GetName()} metal")
    segments.write_segment(segmentation, METAL, METAL_COLOUR, *scan.place(0, masks))
    return segmentation


def edge_of(field: Field, grid: Grid) -> np.ndarray:
    if not field.circular:
        return rectangle(grid.size_mm, field.centre)
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    return field.centre + field.radius_mm * np.stack([np.sin(angles), np.cos(angles)], axis=1)


def rectangle(size_mm: Sequence[float], centre: tuple[float, float]) -> np.ndarray:
    return centre + np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * size_mm / 2


def hide_from(node: Node, view_names: Sequence[str]) -> None:
    """Show a node in every slice view but these."""
    if nodes.in_scene(node):
        views = slicer.util.getNodesByClass("vtkMRMLSliceNode")
        wanted = tuple(view.GetID() for view in views if view.GetLayoutName() not in view_names)
        if tuple(node.GetDisplayNode().GetViewNodeIDs()) != wanted:
            node.GetDisplayNode().SetViewNodeIDs(wanted)


def field_overlays() -> tuple[FieldOverlay, FieldOverlay]:
    """For the field that was measured, and for the one to fill."""
    return FieldOverlay("LSR measured field", OUTSIDE_COLOUR), FieldOverlay("LSR extended field", EXTENDED_COLOUR)
