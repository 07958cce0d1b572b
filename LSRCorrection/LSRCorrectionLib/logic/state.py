"""What the panel remembers, kept in the module's parameter node so that it is saved with the scene."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from lsr_ct.errors import LsrError
from lsr_ct.settings import Settings
from slicer import vtkMRMLScalarVolumeNode, vtkMRMLScriptedModuleNode, vtkMRMLSegmentationNode

from .surfaces import BONE_HU

STATE_VERSION = 2  # version 1 lacks the reference and the last three fields, which then take their defaults
PARAMETER = "State"
ROLES = {
    "source": "Input",
    "target": "Output",
    "segmentation": "MetalSegmentation",
    "result": "Result",
    "reference": "Reference",
}
SETTINGS = {field.name for field in dataclasses.fields(Settings)}
OF_ONE_SCAN = ("threshold_hu", "fom_radius_mm", "fom_centre_mm", "slices", "air", "water", "fov_mm")


@dataclass(frozen=True, kw_only=True)
class State:
    """The engine's settings, and the choices that only the panel has.

    Attributes:
        target: The volume to fill, or `None` for a new one.
        result: The output of the last run on `source`.
        reference: An earlier, complete scan from which to extend the field.
        use_segment: The metal is the segment `segment_id` of `segmentation`, and not what a threshold finds.
    """

    settings: Settings = dataclasses.field(default_factory=lambda: Settings(metal=True))
    source: vtkMRMLScalarVolumeNode | None = None
    target: vtkMRMLScalarVolumeNode | None = None
    result: vtkMRMLScalarVolumeNode | None = None
    reference: vtkMRMLScalarVolumeNode | None = None
    segmentation: vtkMRMLSegmentationNode | None = None
    segment_id: str = ""
    use_segment: bool = False
    current_slice_only: bool = False
    show_overlays: bool = True
    show_sinogram: bool = False
    show_comparison: bool = True
    show_difference: bool = False
    show_outlines: bool = True
    show_3d: bool = False
    bone_hu: float = BONE_HU

    def changed(self, **changes: Any) -> State:
        """A copy with other values, which may be the state's own or its settings'."""
        settings = {name: changes.pop(name) for name in SETTINGS & changes.keys()}
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **settings), **changes)

    def for_source(self, source: vtkMRMLScalarVolumeNode | None) -> State:
        """Turn to another scan. What was set for the last one would be wrong here, and its result is not reused."""
        target = self.target if self.source is None and self.target is not source else None
        forgotten = dict.fromkeys(("result", "reference", "segmentation", *OF_ONE_SCAN))
        return self.changed(source=source, target=target, segment_id="", use_segment=False, show_3d=False, **forgotten)

    def to_apply(self, current_slice: int) -> Settings:
        """The settings of a run that starts now. The previews draw these, so that they show what Apply will do."""
        changes: dict[str, Any] = {"slices": (current_slice, current_slice)} if self.current_slice_only else {}
        if self.use_segment:
            changes["threshold_hu"] = None
        if self.settings.truncation:
            changes["recipe"] = "default"  # the published one needs measured rays
        else:
            changes |= {"fov_mm": None, "size": None, "inside": "auto"}
        return dataclasses.replace(self.settings, **changes)

    def save(self, node: vtkMRMLScriptedModuleNode) -> None:
        stored = {name: value for name, value in vars(self).items() if name not in ROLES}
        stored |= {"version": STATE_VERSION, "settings": self.settings.to_dict()}
        modifying = node.StartModify()
        node.SetParameter(PARAMETER, json.dumps(stored))
        for name, role in ROLES.items():
            node.SetNodeReferenceID(role, getattr(self, name).GetID() if getattr(self, name) else None)
        node.EndModify(modifying)

    @classmethod
    def load(cls, node: vtkMRMLScriptedModuleNode) -> State:
        references: dict[str, Any] = {name: node.GetNodeReference(role) for name, role in ROLES.items()}
        if not node.GetParameter(PARAMETER):
            return cls(**references)
        stored = json.loads(node.GetParameter(PARAMETER))
        if stored.pop("version") > STATE_VERSION:
            raise LsrError("This scene's LSR settings were saved by a newer release. Update the extension to use them.")
        return cls(**stored | references | {"settings": Settings.from_dict(stored["settings"])})


class Watch:
    """Notices change by comparing values.

    The panel looks at the scene from a timer. One observer for each slice view, volume, transform and segment would
    have to follow every node that comes and goes, and Slicer swallows an exception in any of them.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, ...]] = {}

    def update(self, name: str, *values: object) -> bool:
        """Remember these values under this name, and return whether they differ from the last. The first always do."""
        differs = self._seen.get(name) != values
        self._seen[name] = values
        return differs

    def forget(self, name: str) -> None:
        self._seen.pop(name, None)

    def forget_all_but(self, name: str) -> None:
        self._seen = {key: values for key, values in self._seen.items() if key == name}
