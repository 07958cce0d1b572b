"""Arrange, link and aim the slice views. Without a main window there are none, and all of this does nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
import slicer

from . import layouts
from .layouts import AFTER, BEFORE, COMPLETED, DIFFERENCE, SINOGRAM, Layout
from .nodes import Node
from .scan import Scan

GROUPS = {BEFORE: 731, AFTER: 731, DIFFERENCE: 731, SINOGRAM: 732, COMPLETED: 733}
STANDARD_VIEWS = ("Red", "Green", "Yellow")


class Views:
    """Borrows the layout from the user, and gives it back."""

    def __init__(self) -> None:
        self._users_layout = slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView

    def arrange(self, layout: Layout) -> None:
        node = layouts.layout_node()
        if node is None:
            return
        if not any(layout):
            if layouts.in_own_layout():
                _hand_back_slice()
                node.SetViewArrangement(self._users_layout)
            return
        if not layouts.in_own_layout():
            self._users_layout = node.GetViewArrangement()
        layouts.register_layouts()
        node.SetViewArrangement(layout.id)
        for name, group in GROUPS.items():
            if view := slice_logic(name):
                view.GetSliceNode().SetViewGroup(group)
                composite = view.GetSliceCompositeNode()
                composite.SetDoPropagateVolumeSelection(False)
                composite.SetLinkedControl(group == GROUPS[BEFORE])
                composite.SetHotLinkedControl(group == GROUPS[BEFORE])


def slice_logic(name: str) -> Any:
    return slicer.app.applicationLogic().GetSliceLogicByLayoutName(name) if layouts.layout_node() else None


def put(name: str, volume: Node) -> None:
    """Make a volume all that a view shows."""
    if view := slice_logic(name):
        composite = view.GetSliceCompositeNode()
        composite.SetBackgroundVolumeID(volume.GetID() if volume else None)
        composite.SetForegroundVolumeID(None)
        composite.SetLabelVolumeID(None)


def background() -> Node:
    """The volume that the user is looking at."""
    view = slice_logic(STANDARD_VIEWS[0])
    return view.GetBackgroundLayer().GetVolumeNode() if view else None


def show_in_standard_views(volume: Node) -> None:
    if layouts.layout_node() and background() is not volume:
        application = slicer.app.applicationLogic()
        application.GetSelectionNode().SetActiveVolumeID(volume.GetID())
        application.PropagateBackgroundVolumeSelection(1)


def current_index(scan: Scan) -> int:
    """The slice in the Before view, or else in the standard view that lies most nearly along the slices."""
    middle = scan.stack.count // 2
    names = [BEFORE] if layouts.in_own_layout() else STANDARD_VIEWS
    planes = [_plane(view) for name in names if (view := slice_logic(name))]
    if not planes:
        return middle
    normal = scan.view_axes(middle)[:, 2]
    return scan.index_at(max(planes, key=lambda plane: abs(plane[:3, 2] @ normal))[:3, 3])


def aim(scan: Scan, index: int, layout: Layout) -> None:
    """Show the same slice, whole and at one scale, in the linked views."""
    lead = slice_logic(AFTER if layout.after else BEFORE)
    if lead is None:
        return
    plane = np.eye(4)
    plane[:3, :3] = scan.view_axes(index)
    node = lead.GetSliceNode()
    node.GetSliceToRAS().DeepCopy(slicer.util.vtkMatrixFromArray(plane))
    node.UpdateMatrices()
    lead.FitSliceToBackground()
    node.JumpSliceByOffsetting(*scan.world(index))
    for name in layout.rows[0]:
        if name != SINOGRAM and (view := slice_logic(name)) and view is not lead:
            other = view.GetSliceNode()
            other.GetSliceToRAS().DeepCopy(node.GetSliceToRAS())
            other.SetXYZOrigin(*node.GetXYZOrigin())
            mm_per_pixel = node.GetFieldOfView()[0] / node.GetDimensions()[0]
            width, height, _depth = other.GetDimensions()
            other.SetFieldOfView(width * mm_per_pixel, height * mm_per_pixel, node.GetFieldOfView()[2])
            other.UpdateMatrices()


def fit(name: str) -> None:
    if view := slice_logic(name):
        view.GetSliceNode().SetOrientationToAxial()
        view.FitSliceToBackground()


def _hand_back_slice() -> None:
    """Let the standard views that lie along the Before view show its slice."""
    if before := slice_logic(BEFORE):
        for view in filter(None, map(slice_logic, STANDARD_VIEWS)):
            if abs(_plane(view)[:3, 2] @ _plane(before)[:3, 2]) > 0.7:
                view.GetSliceNode().JumpSliceByOffsetting(*_plane(before)[:3, 3])


def _plane(view: Any) -> np.ndarray:
    return slicer.util.arrayFromVTKMatrix(view.GetSliceNode().GetSliceToRAS())
