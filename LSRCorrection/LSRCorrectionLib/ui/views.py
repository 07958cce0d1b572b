"""Arrange, link and aim the slice views. Without a main window there are none, and all of this does nothing.

A scene stores only its layout's number, and Slicer shows no views for a number that it does not know. So the module
has no number of its own. It borrows one that Slicer has and offers in no menu, and a scene that is saved meanwhile
opens in Slicer's default layout, with or without the extension.

This file is imported when Slicer starts, so it imports nothing of the engine.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import slicer
from slicer import vtkMRMLLayoutNode, vtkMRMLModelNode, vtkMRMLScalarVolumeNode, vtkMRMLSliceLogic
from slicer.i18n import tr as _

if TYPE_CHECKING:
    from ..logic.scan import Scan

OWN_VIEWS = "Before", "After", "Difference"  # the Data Probe shows these names
BEFORE, AFTER, DIFFERENCE = OWN_VIEWS
SINOGRAMS_TAG = "lsrsinograms"
BORROWED = vtkMRMLLayoutNode.SlicerLayoutDefaultView
VERSION_1_LAYOUTS = range(7311, 7318)
STANDARD_VIEWS = ("Red", "Green", "Yellow")
VIEW_GROUP = 731
PARALLEL = 0.7  # the cosine up to which two planes count as showing the same slices
FITTED = 0.93, 1.03  # the share of a view that its volume fills while the user has not zoomed
TOWARD_THE_CAMERA = 0.0, 0.8, 0.6  # a unit vector in RAS
SETTLING_TICKS = 2  # Slicer sizes new views, and may refit them, only after the layout has changed


class Layout(NamedTuple):
    """Which views stand beside the scan's. With none, the user's own layout is shown."""

    after: bool = False
    difference: bool = False
    three_d: bool = False
    sinogram: bool = False

    @property
    def slice_views(self) -> list[str]:
        return [BEFORE, *[AFTER] * self.after, *[DIFFERENCE] * self.difference] if any(self) else []

    def description(self) -> str:
        looks = {
            BEFORE: (_("Before"), "#b0b0b0"),
            AFTER: (_("After"), "#6eb04b"),
            DIFFERENCE: (_("Difference"), "#edd54c"),
        }
        views = [
            _view("vtkMRMLSliceNode", name, orientation="Axial", viewlabel=looks[name][0], viewcolor=looks[name][1])
            for name in self.slice_views
        ]
        views += [_view("vtkMRMLViewNode", "1", viewlabel="1")] * self.three_d
        pairs = ["".join(views[first : first + 2]) for first in range(0, len(views), 2)]
        rows = "".join(f'<item splitSize="500"><layout type="horizontal">{pair}</layout></item>' for pair in pairs)
        rows += f'<item splitSize="300"><{SINOGRAMS_TAG}/></item>' * self.sinogram
        return f'<layout type="vertical" split="true">{rows}</layout>'


def _view(class_name: str, tag: str, **properties: str) -> str:
    body = "".join(
        f'<property name="{key}" action="default">{escape(text)}</property>' for key, text in properties.items()
    )
    return f'<item><view class="{class_name}" singletontag="{tag}">{body}</view></item>'


@dataclass(frozen=True)
class Framing:
    """What a view shows of a scan.

    Attributes:
        centre: The world point in the view's middle.
        mm_per_pixel: The user's zoom; `None` while the view just fits its volume.
    """

    index: int
    centre: np.ndarray
    mm_per_pixel: float | None


class Views:
    """Borrows the layout from the user, and gives it back."""

    def __init__(self) -> None:
        self._layout = Layout()
        self._users_layout = vtkMRMLLayoutNode.SlicerLayoutFourUpView
        self._slicers_description = ""
        self._aiming: list[tuple[Scan, Framing]] = []

    @property
    def abandoned(self) -> bool:
        """Whether the user has chosen another layout in place of ours."""
        node = layout_node()
        return node is not None and any(self._layout) and node.GetViewArrangement() != BORROWED

    def current_index(self, scan: Scan) -> int:
        """The slice in the Before view, or else in the standard view that lies most nearly along the slices."""
        return self._framing(scan).index

    def arrange(self, layout: Layout, scan: Scan, volumes: dict[str, vtkMRMLScalarVolumeNode]) -> None:
        """Show each volume in the view of that name, at the slice and the zoom that the user has now."""
        node = layout_node()
        if node is None or not any(layout):
            self.give_back()
            return
        framing = self._framing(scan)
        if not any(self._layout):
            self._users_layout = node.GetViewArrangement()
            self._slicers_description = node.GetLayoutDescription(BORROWED)
        if layout != self._layout:
            node.RemoveAllMaximizedViewNodes()
        self._layout = layout
        node.SetLayoutDescription(BORROWED, layout.description())
        node.SetViewArrangement(BORROWED)
        for name, view in _own_views().items():
            _link(view)
            view.GetSliceCompositeNode().SetBackgroundVolumeID(volumes[name].GetID() if name in volumes else None)
        self._aiming = [(scan, framing)] * (1 + SETTLING_TICKS)
        self.settle()

    def settle(self) -> None:
        if self._aiming:
            _aim(*self._aiming.pop(), self._layout)

    def give_back(self) -> None:
        """Restore the user's layout at our slice. Our views are emptied, or their volumes' eyes would stay open."""
        node = layout_node()
        if node is None or not any(self._layout):
            return
        if not self.abandoned:
            node.RemoveAllMaximizedViewNodes()
            node.SetViewArrangement(self._users_layout)
        self._layout = Layout()
        self._aiming = []
        node.SetLayoutDescription(BORROWED, self._slicers_description)
        before = slice_logic(BEFORE)
        for view in _standard_views():
            if before and abs(_normal(view) @ _normal(before)) > PARALLEL:
                view.GetSliceNode().JumpSliceByOffsetting(*_middle(before))
        for view in _own_views().values():
            composite = view.GetSliceCompositeNode()
            composite.SetBackgroundVolumeID(None)
            composite.SetForegroundVolumeID(None)
            composite.SetLabelVolumeID(None)

    def _framing(self, scan: Scan) -> Framing:
        if self._aiming:
            return self._aiming[0][1]
        index = scan.stack.count // 2
        normal = scan.view_axes(index)[:, 2]
        ours = [view for name, view in _own_views().items() if name in self._layout.slice_views[:2]]
        view = ours[-1] if ours else max(_standard_views(), key=lambda view: abs(_normal(view) @ normal), default=None)
        if view is None:
            return Framing(index, scan.world(index), None)
        return Framing(scan.index_at(_middle(view)), _middle(view), _zoom(view))


def layout_node() -> vtkMRMLLayoutNode | None:
    """`None` when Slicer runs without a main window."""
    manager = slicer.app.layoutManager()
    return manager.layoutLogic().GetLayoutNode() if manager else None


def slice_logic(name: str) -> vtkMRMLSliceLogic | None:
    return slicer.app.applicationLogic().GetSliceLogicByLayoutName(name) if layout_node() else None


def open_version_1_scenes() -> None:
    """From now on, open the scenes that version 1 saved in layouts of its own."""
    if node := layout_node():
        for number in itertools.filterfalse(node.IsLayoutDescription, VERSION_1_LAYOUTS):  # or Slicer would warn
            node.AddLayoutDescription(number, node.GetLayoutDescription(BORROWED))
    slicer.mrmlScene.AddObserver(slicer.mrmlScene.EndImportEvent, lambda scene, event: _migrate_version_1())
    _migrate_version_1()  # Slicer starts in the layout that it last had, and may have been given a scene


def _migrate_version_1() -> None:
    """Turn to a layout of Slicer's, and empty the views that only that version showed."""
    node = layout_node()
    if node and node.GetViewArrangement() in VERSION_1_LAYOUTS:
        node.SetViewArrangement(vtkMRMLLayoutNode.SlicerLayoutFourUpView)
    for name in ("LSRBefore", "LSRAfter"):
        composite = slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode")
        if isinstance(composite, slicer.vtkMRMLSliceCompositeNode):
            composite.SetBackgroundVolumeID(None)


def all_views() -> list[vtkMRMLSliceLogic]:
    return list(slicer.app.applicationLogic().GetSliceLogics()) if layout_node() else []


def volume_in(view: vtkMRMLSliceLogic) -> vtkMRMLScalarVolumeNode | None:
    volume = view.GetBackgroundLayer().GetVolumeNode()
    return volume if isinstance(volume, vtkMRMLScalarVolumeNode) else None


def background() -> vtkMRMLScalarVolumeNode | None:
    """The volume in the user's own layout."""
    return next(map(volume_in, _standard_views()), None)


def show_whole(volume: vtkMRMLScalarVolumeNode) -> None:
    """Put a volume into the standard views, and fit those that do not show it already."""
    if layout_node():
        slicer.app.applicationLogic().GetSelectionNode().SetActiveVolumeID(volume.GetID())
    for view in _standard_views():
        bounds = [0.0] * 6
        view.GetVolumeSliceBounds(volume, bounds)
        if volume_in(view) is not volume or not bounds[4] <= view.GetSliceOffset() <= bounds[5]:
            view.GetSliceCompositeNode().SetBackgroundVolumeID(volume.GetID())
            view.FitSliceToBackground()
            view.SnapSliceOffsetToIJK()


def show_in_place_of(volume: vtkMRMLScalarVolumeNode, replaced: list[vtkMRMLScalarVolumeNode]) -> None:
    """Let the user's own views show a volume wherever they show one of these, at the same slice and zoom."""
    for view in all_views():
        if view.GetSliceNode().GetLayoutName() not in OWN_VIEWS and volume_in(view) in replaced:
            offset = view.GetSliceOffset()
            fitted = _zoom(view) is None
            view.GetSliceCompositeNode().SetBackgroundVolumeID(volume.GetID())
            if fitted:
                view.FitSliceToBackground()
                view.SetSliceOffset(offset)


def look_at(model: vtkMRMLModelNode) -> None:
    """Fill the 3D view with a model, seen from the front and above, so that even a few slices have a shape."""
    camera = slicer.mrmlScene.GetSingletonNode("1", "vtkMRMLCameraNode")
    if isinstance(camera, slicer.vtkMRMLCameraNode):
        bounds = [0.0] * 6
        model.GetRASBounds(bounds)
        low, high = np.reshape(bounds, (3, 2)).T
        radius_mm = max(high - low) / 2
        distance_mm = radius_mm / np.tan(np.radians(camera.GetViewAngle() / 2))
        camera.SetFocalPoint(*(low + high) / 2)
        camera.SetPosition(*(low + high) / 2 + distance_mm * np.array(TOWARD_THE_CAMERA))
        camera.SetViewUp(0, 0, 1)
        camera.SetParallelScale(radius_mm)
        camera.ResetClippingRange()


def _standard_views() -> list[vtkMRMLSliceLogic]:
    return [view for name in STANDARD_VIEWS if (view := slice_logic(name))]


def _own_views() -> dict[str, vtkMRMLSliceLogic]:
    return {name: view for name in OWN_VIEWS if (view := slice_logic(name))}


def _link(view: vtkMRMLSliceLogic) -> None:
    """Let a view move with our others, but keep its own volume, and stay out of saved scenes."""
    node = view.GetSliceNode()
    composite = view.GetSliceCompositeNode()
    node.SetViewGroup(VIEW_GROUP)
    node.SetSaveWithScene(False)
    composite.SetSaveWithScene(False)
    composite.SetDoPropagateVolumeSelection(False)
    composite.SetLinkedControl(True)
    composite.SetHotLinkedControl(True)
    composite.SetInteractionFlagsModifier(0)


def _aim(scan: Scan, framing: Framing, layout: Layout) -> None:
    """Show the same part of the same slice, at one scale, in the linked views."""
    lead = slice_logic(AFTER if layout.after else BEFORE)
    if lead is None:
        return
    plane = np.eye(4)
    plane[:3] = np.column_stack([scan.view_axes(framing.index), framing.centre])
    node = lead.GetSliceNode()
    node.SetXYZOrigin(0, 0, 0)
    node.GetSliceToRAS().DeepCopy(slicer.util.vtkMatrixFromArray(plane))
    node.UpdateMatrices()
    if framing.mm_per_pixel is None:
        lead.FitSliceToBackground()
    node.JumpSliceByOffsetting(*scan.world(framing.index))
    mm_per_pixel = framing.mm_per_pixel or _mm_per_pixel(lead)
    for view in _own_views().values():
        other = view.GetSliceNode()
        width, height, _depth = other.GetDimensions()
        other.GetSliceToRAS().DeepCopy(node.GetSliceToRAS())
        other.SetXYZOrigin(*node.GetXYZOrigin())
        other.SetFieldOfView(width * mm_per_pixel, height * mm_per_pixel, node.GetFieldOfView()[2])
        other.UpdateMatrices()


def _zoom(view: vtkMRMLSliceLogic) -> float | None:
    """See `Framing.mm_per_pixel`."""
    if (volume := volume_in(view)) is None:
        return None
    bounds = [0.0] * 6
    view.GetVolumeSliceBounds(volume, bounds)
    filled = max(np.diff(bounds)[[0, 2]] / view.GetSliceNode().GetFieldOfView()[:2])
    return None if FITTED[0] < filled < FITTED[1] else _mm_per_pixel(view)


def _mm_per_pixel(view: vtkMRMLSliceLogic) -> float:
    return view.GetSliceNode().GetFieldOfView()[0] / view.GetSliceNode().GetDimensions()[0]


def _middle(view: vtkMRMLSliceLogic) -> np.ndarray:
    width, height, _depth = view.GetSliceNode().GetDimensions()
    return (slicer.util.arrayFromVTKMatrix(view.GetSliceNode().GetXYToRAS()) @ (width / 2, height / 2, 0, 1))[:3]


def _normal(view: vtkMRMLSliceLogic) -> np.ndarray:
    return slicer.util.arrayFromVTKMatrix(view.GetSliceNode().GetSliceToRAS())[:3, 2]
