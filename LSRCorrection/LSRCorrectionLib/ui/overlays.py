"""What is drawn over the scan: the metal, and the fields. These nodes are in no list and are never saved."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
import slicer
import vtk
from lsr_ct.tomo.geometry import Grid
from lsr_ct.truncation.field import Field
from slicer import vtkMRMLDisplayableNode, vtkMRMLModelNode, vtkMRMLSliceLogic
from slicer.i18n import tr as _
from vtkmodules.util import numpy_support

from ..logic import nodes
from ..logic.scan import Scan

METAL_COLOUR = 1.0, 0.25, 0.2
MEASURED_COLOUR = 0.2, 0.6, 1.0
EXTENDED_COLOUR = 0.45, 0.85, 0.45
METAL_OPACITY = 0.7
WORK_SECONDS = 0.04  # of each tick, so that Slicer stays responsive
CIRCLE_CORNERS = 120


class MetalOverlay:
    """Shows the current slice's metal at once, and the other slices' when `advance` has found time for them all.

    It is a label map. A hidden segmentation makes Slicer log errors, and a listed one would be saved and painted into.
    """

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._colours = slicer.vtkMRMLColorTableNode()
        self._colours.SetTypeToUser()
        self._colours.SetNumberOfColors(2)
        self._colours.SetColor(0, _("No metal"), 0, 0, 0, 0)
        self._colours.SetColor(1, _("Metal"), *METAL_COLOUR, METAL_OPACITY)
        self._colours.SetHideFromEditors(True)
        self._colours.SetSaveWithScene(False)
        slicer.mrmlScene.AddNode(self._colours)
        self.node = nodes.add_scratch(slicer.vtkMRMLLabelMapVolumeNode(), _("Metal to correct"))
        nodes.ensure_display(self.node).SetAndObserveColorNodeID(self._colours.GetID())
        self.node.SetAndObserveTransformNodeID(scan.node.GetTransformNodeID())

    def restart(self, mask_of: Callable[[int], np.ndarray], indices: Sequence[int]) -> None:
        """Show the masks of these slices, and nothing in the others."""
        self._mask_of = mask_of
        self._indices = indices
        self._waiting = set(indices)
        self._masks = np.zeros(self._scan.stack.voxels.shape, bool)  # pages that stay zero take no memory
        self._shown: tuple[int, int] | None = None

    def advance(self, current: int) -> None:
        deadline = time.monotonic() + WORK_SECONDS
        for index in sorted(self._waiting, key=lambda index: abs(index - current)):
            self._waiting.remove(index)
            self._masks[index] = self._mask_of(index)
            if time.monotonic() > deadline:
                break
        whole = (self._indices[0], self._indices[-1]) if self._indices else (0, 0)
        first, last = (current, current) if self._waiting else whole
        if (first, last) != self._shown:
            self._shown = first, last
            masks, to_ras = self._scan.place(first, self._masks[first : last + 1])
            nodes.fill_volume(self.node, masks.view(np.uint8), to_ras)

    def show_in(self, view: vtkMRMLSliceLogic, shown: bool) -> None:
        """A view has one layer for label maps. Where the user's own fills it, that stays."""
        composite = view.GetSliceCompositeNode()
        if composite.GetLabelVolumeID() in (None, self.node.GetID()):
            composite.SetLabelVolumeID(self.node.GetID() if shown else None)

    def clear(self) -> None:
        nodes.remove(self.node)
        if self._colours.GetScene():
            slicer.mrmlScene.RemoveNode(self._colours)


class FieldOverlay:
    """A tube along the scan axis: a closed line in the slices, and two lines in the other views."""

    def __init__(self, name: str, colour: tuple[float, float, float]) -> None:
        self.node: vtkMRMLModelNode | None = None
        self._name = name
        self._colour = colour

    def show(self, scan: Scan, rings: Sequence[tuple[float, np.ndarray]]) -> None:
        """Each ring is a slice's index, and the corners of a polygon there in (down, right) mm."""
        if self.node is None or not self.node.GetScene():
            self.node = nodes.add_scratch(vtkMRMLModelNode(), self._name)
            self.node.SetSelectable(False)
            display = nodes.ensure_display(self.node)
            display.SetColor(self._colour)
            display.SetVisibility2D(True)
            display.SetVisibility3D(False)
            display.SetSliceIntersectionThickness(2)
        corners = np.stack([scan.ras(index, outline) for index, outline in rings])
        ids = np.arange(corners.size // 3).reshape(corners.shape[:2])
        turned = np.roll(ids, -1, axis=1)
        quads = np.stack([ids[:-1], ids[1:], turned[1:], turned[:-1]], axis=-1)
        points = vtk.vtkPoints()
        points.SetData(numpy_support.numpy_to_vtk(corners.reshape(-1, 3), deep=True))
        cells = vtk.vtkCellArray()
        cells.SetData(4, numpy_support.numpy_to_vtkIdTypeArray(quads.astype(np.int64).ravel(), deep=True))
        tube = vtk.vtkPolyData()
        tube.SetPoints(points)
        tube.SetPolys(cells)
        self.node.SetAndObserveTransformNodeID(scan.node.GetTransformNodeID())
        self.node.SetAndObservePolyData(tube)

    def show_in(self, views: Sequence[vtkMRMLSliceLogic]) -> None:
        if node := nodes.if_in_scene(self.node):
            node.SetDisplayVisibility(bool(views))
            restrict(node, [view.GetSliceNode().GetID() for view in views])

    def clear(self) -> None:
        nodes.remove(self.node)
        self.node = None


def restrict(node: vtkMRMLDisplayableNode, view_ids: Sequence[str]) -> None:
    """Show something in these views only, or in all if there are none."""
    display = node.GetDisplayNode()
    if display and list(display.GetViewNodeIDs()) != list(view_ids):
        display.SetViewNodeIDs(view_ids)


def rings_of(field: Field, grid: Grid, indices: Sequence[int]) -> list[tuple[float, np.ndarray]]:
    """The field's edge from the first slice to the last, with a ring in each slice only where it varies."""
    between = [(float(index), edge_of(field.at(index), grid)) for index in indices if field.slices]
    first, last = (edge_of(field.at(index), grid) for index in (indices[0], indices[-1]))
    return [(indices[0] - 0.5, first), *between, (indices[-1] + 0.5, last)]


def edge_of(field: Field, grid: Grid) -> np.ndarray:
    """The corners of a polygon along one slice's edge, `[corner, (down, right)]` in mm."""
    if field.circular:
        corners = field.radius_mm * np.exp(2j * np.pi * np.arange(CIRCLE_CORNERS) / CIRCLE_CORNERS)
    else:
        height, width = field.sides_mm or grid.size_mm
        corners = (np.array([-1, 1, 1, -1]) * width + 1j * np.array([-1, -1, 1, 1]) * height) / 2
    corners = corners * np.exp(1j * field.turn)
    return field.centre + np.stack([corners.imag, corners.real], axis=1)
