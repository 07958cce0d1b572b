"""What the panel remembers, kept in the module's parameter node so that it is saved with the scene."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from lsr_ct.errors import LsrError
from lsr_ct.settings import Settings

from .nodes import Node

STATE_VERSION = 1
PARAMETER = "State"
ROLES = {"source": "Input", "target": "Output", "segmentation": "MetalSegmentation", "result": "Result"}
SETTINGS = {field.name for field in dataclasses.fields(Settings)}
OF_ONE_SCAN = ("threshold_hu", "fom_radius_mm", "fom_centre_mm", "slices", "air", "water")


@dataclass(frozen=True, kw_only=True)
class State:
    """The engine's settings, and the choices that only the panel has.

    Attributes:
        target: The volume to fill, or `None` for a new one.
        result: The output of the last run on `source`.
    """

    settings: Settings = dataclasses.field(default_factory=lambda: Settings(metal=True))
    source: Node = None
    target: Node = None
    result: Node = None
    segmentation: Node = None
    segment_id: str = ""
    use_segment: bool = False
    current_slice_only: bool = False
    show_overlays: bool = True
    show_sinogram: bool = False
    show_comparison: bool = True
    show_difference: bool = False

    def changed(self, **changes: Any) -> State:
        """A copy with other values, which may be the state's own or its settings'."""
        settings = {name: changes.pop(name) for name in SETTINGS & changes.keys()}
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **settings), **changes)

    def for_source(self, source: Node) -> State:
        """Turn to another scan. What was set for the last one would be wrong here, and its result is not reused."""
        target = self.target if self.source is None and self.target is not source else None
        forgotten = dict.fromkeys(("result", "segmentation", *OF_ONE_SCAN))
        return self.changed(source=source, target=target, segment_id="", use_segment=False, **forgotten)

    def save(self, node: Node) -> None:
        stored = {name: value for name, value in vars(self).items() if name not in ROLES}
        modifying = node.StartModify()
        stored |= {"version": STATE_VERSION, "settings": self.settings.to_dict()}
        node.SetParameter(PARAMETER, json.dumps(stored))
        for name, role in ROLES.items():
            node.SetNodeReferenceID(role, getattr(self, name).GetID() if getattr(self, name) else None)
        node.EndModify(modifying)

    @classmethod
    def load(cls, node: Node) -> State:
        references = {name: node.GetNodeReference(role) for name, role in ROLES.items()}
        if not node.GetParameter(PARAMETER):
            return cls(**references)
        stored = json.loads(node.GetParameter(PARAMETER))
        if stored.pop("version") > STATE_VERSION:
            raise LsrError("This scene's LSR settings were saved by a newer release. Update the extension to use them.")
        return cls(**stored | references | {"settings": Settings.from_dict(stored["settings"])})
