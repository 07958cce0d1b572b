"""The module's own slice views and their arrangements. Light enough to import at start-up."""

from __future__ import annotations

from typing import Any, NamedTuple

import slicer
from slicer.i18n import tr as _

BEFORE, AFTER, DIFFERENCE, SINOGRAM, COMPLETED = (
    f"LSR{name}" for name in ("Before", "After", "Difference", "Sinogram", "Completed")
)
FIRST_ID = 7310


class Layout(NamedTuple):
    """Which views stand beside the input's. With none, the user's own layout is shown."""

    after: bool = False
    difference: bool = False
    sinogram: bool = False

    @property
    def id(self) -> int:
        return FIRST_ID + self.after + 2 * self.difference + 4 * self.sinogram

    @property
    def rows(self) -> list[list[str]]:
        if not self.after:
            return [[BEFORE, SINOGRAM]]
        return [[BEFORE, AFTER, *[DIFFERENCE] * self.difference], *[[SINOGRAM, COMPLETED]] * self.sinogram]


LAYOUTS = (Layout(sinogram=True), *(Layout(True, bool(index & 1), bool(index & 2)) for index in range(4)))


def layout_node() -> Any:
    """`None` when Slicer runs without a main window."""
    manager = slicer.app.layoutManager()
    return manager.layoutLogic().GetLayoutNode() if manager else None


def in_own_layout() -> bool:
    node = layout_node()
    return node is not None and node.GetViewArrangement() in {layout.id for layout in LAYOUTS}


def register_layouts() -> None:
    node = layout_node()
    for layout in LAYOUTS if node else ():
        if not node.IsLayoutDescription(layout.id):
            node.AddLayoutDescription(layout.id, _describe(layout))


def _describe(layout: Layout) -> str:
    from xml.sax.saxutils import escape

    looks = {
        BEFORE: (_("Before"), "#b0b0b0"),
        AFTER: (_("After"), "#6eb04b"),
        DIFFERENCE: (_("Difference"), "#edd54c"),
        SINOGRAM: (_("Sinogram"), "#8fb4e3"),
        COMPLETED: (_("Completed"), "#6eb04b"),
    }

    def view(name: str) -> str:
        values = zip(("orientation", "viewlabel", "viewcolor"), ("Axial", *looks[name]), strict=True)
        body = "".join(f'<property name="{key}" action="default">{escape(value)}</property>' for key, value in values)
        return f'<item><view class="vtkMRMLSliceNode" singletontag="{name}">{body}</view></item>'

    rows = "".join(f'<item><layout type="horizontal">{"".join(map(view, row))}</layout></item>' for row in layout.rows)
    return f'<layout type="vertical">{rows}</layout>'
