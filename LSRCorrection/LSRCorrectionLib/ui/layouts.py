"""The module's own arrangements of views. Light enough to import at start-up.

A scene stores only its layout's number, and Slicer shows no views for a number that it does not know. So the module
has no number of its own. It borrows one that Slicer has and offers in no menu, and a scene that is saved meanwhile
opens in Slicer's default layout, with or without the extension.
"""

from __future__ import annotations

import itertools
from html import escape
from typing import NamedTuple

import slicer
from slicer import vtkMRMLLayoutNode, vtkMRMLSliceLogic
from slicer.i18n import tr as _

BEFORE, AFTER, DIFFERENCE = OWN_VIEWS = "Before", "After", "Difference"  # the Data Probe shows these names
SINOGRAMS_TAG = "lsrsinograms"
BORROWED = vtkMRMLLayoutNode.SlicerLayoutDefaultView
VERSION_1_LAYOUTS = range(7311, 7318)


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
        if composite := slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode"):
            composite.SetBackgroundVolumeID(None)
