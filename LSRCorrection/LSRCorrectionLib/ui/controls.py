"""The form's controls as a picture of the state: `Controls` shows a state, and reports each change by the user."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ctk
import numpy as np
import qt
import slicer
from lsr_ct.errors import LsrError
from lsr_ct.settings import CHOICES, METAL_METHODS, TRUNCATION_METHODS

from ..logic import nodes, segments
from ..logic.scan import Findings, Scan
from ..logic.state import State
from ..logic.surfaces import BONE_HU
from . import words
from .widgets import Form, WheelGuard, connect, offer, parse_number

USUAL_CEILING_HU = 3071  # of a 12-bit scale
HIGHEST_CEILING_HU = 65535
NODE_CHANGED = "currentNodeChanged(vtkMRMLNode*)"
INDEX_CHANGED = "currentIndexChanged(int)"
BY_THRESHOLD = "threshold"
SEGMENT_MISSING = "missing"


class Controls:
    """`change` is called with the values that the user set, under their names in `State` or `Settings`.

    Numbers are typed into plain text fields, where empty means automatic. A spin box would drop the digits beyond its
    range without a word.

    Attributes:
        refusal: Why the typed numbers cannot be used. They stay as typed meanwhile.
    """

    def __init__(self, ui: Form, change: Callable[..., None]) -> None:
        self._ui = ui
        self._change = change
        self.refusal = ""
        self._muted = False
        self._last_slice = 0
        self._found_centre = (0.0, 0.0)
        self._selectors = {"source": ui.inputSelector, "target": ui.outputSelector, "reference": ui.referenceSelector}
        self._switches = {
            "metal": ui.metalCheckBox,
            "truncation": ui.truncationCheckBox,
            "current_slice_only": ui.currentSliceCheckBox,
            "show_overlays": ui.overlaysCheckBox,
            "show_sinogram": ui.sinogramCheckBox,
            "show_comparison": ui.comparisonCheckBox,
            "show_difference": ui.differenceCheckBox,
            "show_outlines": ui.outlinesCheckBox,
            "show_3d": ui.threeDCheckBox,
        }
        names = ("method", "inside", "recipe", "start", "device", "projector")
        self._choices: dict[str, qt.QComboBox] = {name: getattr(ui, f"{name}ComboBox") for name in names}
        self._numbers = {
            "threshold_hu": ui.thresholdEdit,
            "fom_radius_mm": ui.radiusEdit,
            "right": ui.centreRightEdit,
            "anterior": ui.centreAnteriorEdit,
            "fov_mm": ui.fovEdit,
            "size": ui.sizeEdit,
            "first": ui.firstSliceEdit,
            "last": ui.lastSliceEdit,
            "bone_hu": ui.boneEdit,
            "air": ui.airEdit,
            "water": ui.waterEdit,
            "steps": ui.stepsEdit,
        }
        for selector in self._selectors.values():
            selector.setMRMLScene(slicer.mrmlScene)
        ui.modelPathEdit.filters = ctk.ctkPathLineEdit.Files | ctk.ctkPathLineEdit.Readable
        ui.boneEdit.placeholderText = f"{BONE_HU:g}"
        self._wheel_guard = WheelGuard()
        boxes = [box for selector in self._selectors.values() for box in slicer.util.findChildren(selector)]
        sliders = ui.thresholdSlider, ui.radiusSlider, ui.sliceSlider
        for control in (*boxes, *sliders, *self._choices.values(), ui.maskComboBox):
            control.installEventFilter(self._wheel_guard)
        self._connect_all()

    def close(self) -> None:
        """After Reload the old form lives on, and its selectors would go on following the scene."""
        self._muted = True
        for selector in self._selectors.values():
            selector.setMRMLScene(None)

    def show(self, state: State, scan: Scan | None, findings: Findings | None) -> None:
        """Show the state, and what was found wherever it leaves the choice to the engine."""
        self._muted = True
        try:
            self._show_choices(state)
            self._show_masks(state)
            if scan:
                self._show_found(state, scan, findings)
            if not self.refusal:
                self._show_numbers(state)
        finally:
            self._muted = False

    def _show_choices(self, state: State) -> None:
        ui = self._ui
        settings = state.settings
        for name, selector in self._selectors.items():
            selector.setCurrentNode(getattr(state, name))
        for name, box in self._switches.items():
            box.checked = getattr(settings if hasattr(settings, name) else state, name)
        offered = CHOICES | {"method": _methods_for(settings.metal)}
        applied = with_fitting_method(state).to_apply(0)
        for name, combo in self._choices.items():
            chosen = getattr(applied if name in ("method", "recipe") else settings, name)
            offer(combo, {value: words.choice(name, value) for value in offered[name]}, chosen)
        if ui.modelPathEdit.currentPath.strip() != (settings.model or ""):
            ui.modelPathEdit.currentPath = settings.model or ""
        ui.sliceGroup.enabled = not state.current_slice_only
        ui.thresholdGroup.enabled = not state.use_segment
        ui.comparisonCheckBox.enabled = state.result is not None
        for box in (ui.differenceCheckBox, ui.threeDCheckBox):
            box.enabled = state.result is not None and state.show_comparison
        for control in (ui.fovEdit, ui.sizeEdit, ui.insideComboBox, ui.referenceSelector):
            control.enabled = settings.truncation
        ui.stepsEdit.enabled = settings.is_learned
        ui.modelPathEdit.enabled = settings.is_learned
        ui.recipeComboBox.enabled = settings.is_learned and not settings.truncation
        ui.startComboBox.enabled = settings.is_learned and applied.recipe != "paper"

    def _show_masks(self, state: State) -> None:
        """Slicer's own segment selector jumps to a neighbour when its segment is deleted, and cannot say so."""
        labels = {BY_THRESHOLD: words.choice("mask", BY_THRESHOLD), **segment_labels()}
        chosen = _key(state.segmentation, state.segment_id) if state.use_segment else BY_THRESHOLD
        if chosen not in labels:
            chosen = SEGMENT_MISSING
            labels[chosen] = words.choice("mask", chosen)
        offer(self._ui.maskComboBox, labels, chosen)

    def _show_found(self, state: State, scan: Scan, findings: Findings | None) -> None:
        ui = self._ui
        settings = state.settings
        self._last_slice = scan.stack.count - 1
        first, last = settings.slices or (0, self._last_slice)
        ui.sliceSlider.maximum = self._last_slice
        ui.sliceSlider.setValues(min(first, self._last_slice), min(last, self._last_slice))
        ui.firstSliceEdit.placeholderText = "0"
        ui.lastSliceEdit.placeholderText = str(self._last_slice)
        ui.sliceRangeLabel.text = words.positions(scan, first, last)
        if findings and (image := scan.node.GetImageData()):
            left, posterior = scan.stack.to_patient(findings.field.centre)
            self._found_centre = round(-left, 6), round(-posterior, 6)
            found = {"threshold_hu": findings.threshold_hu, "fom_radius_mm": findings.field.radius_mm}
            for name, value in (found | {"right": -left, "anterior": -posterior}).items():
                self._numbers[name].placeholderText = words.automatic(value)
            brightest_hu = scan.stack.scale.hu_of(np.array(image.GetScalarRange()))[1]
            ui.thresholdSlider.maximum = int(min(max(USUAL_CEILING_HU, brightest_hu), HIGHEST_CEILING_HU))
            for slider, value in zip((ui.thresholdSlider, ui.radiusSlider), found.values(), strict=True):
                if not slider.sliderDown:
                    slider.value = round(min(max(value, slider.minimum), slider.maximum))

    def _show_numbers(self, state: State) -> None:
        """Rewrite the fields only if they say something else, so as not to disturb a half-typed number."""
        settings = state.settings
        values = vars(settings) | {"bone_hu": state.bone_hu}
        if all(values[name] == value for name, value in self._read_numbers().items()):
            return
        values["first"], values["last"] = settings.slices or (None, None)
        values["right"], values["anterior"] = [0.0 - mm for mm in settings.fom_centre_mm or ()] or (None, None)
        for name, edit in self._numbers.items():
            edit.text = "" if values[name] is None else f"{values[name]:.12g}"

    def forget_typed(self) -> None:
        """Drop numbers that were refused, which were meant for another scan."""
        self.refusal = ""
        self._muted = True
        for edit in self._numbers.values():
            edit.text = ""
        self._muted = False

    def _read_numbers(self) -> dict[str, Any]:
        whole = ("size", "first", "last", "steps")
        typed = {name: parse_number(edit.text, name in whole) for name, edit in self._numbers.items()}
        centre = _pair(typed.pop("right"), typed.pop("anterior"), self._found_centre)
        slices = _pair(typed.pop("first"), typed.pop("last"), (0, self._last_slice))
        bone_hu = BONE_HU if typed["bone_hu"] is None else typed["bone_hu"]
        return typed | {"fom_centre_mm": centre and (-centre[0], -centre[1]), "slices": slices, "bone_hu": bone_hu}

    def _connect_all(self) -> None:
        ui = self._ui
        for name, selector in self._selectors.items():
            self._on(selector, NODE_CHANGED, lambda name=name, box=selector: self._change(**{name: box.currentNode()}))
        for name, switch in self._switches.items():
            self._on(switch, "toggled(bool)", lambda name=name, box=switch: self._change(**{name: box.checked}))
        for name, combo in self._choices.items():
            self._on(combo, INDEX_CHANGED, lambda name=name, box=combo: self._change(**{name: box.currentData}))
        for edit in self._numbers.values():
            self._on(edit, "textChanged(QString)", self._on_typed)
        for slider, edit in ((ui.thresholdSlider, ui.thresholdEdit), (ui.radiusSlider, ui.radiusEdit)):
            self._on(slider, "valueChanged(int)", lambda slider=slider, edit=edit: edit.setText(str(slider.value)))
        self._on(ui.sliceSlider, "valuesChanged(int,int)", self._on_slices_dragged)
        self._on(ui.maskComboBox, INDEX_CHANGED, self._on_mask_chosen)
        model = ui.modelPathEdit
        self._on(model, "currentPathChanged(QString)", lambda: self._change(model=model.currentPath.strip() or None))

    def _on(self, control: qt.QWidget, signal: str, react: Callable[..., None]) -> None:
        connect(control, signal, lambda: None if self._muted else react())

    def _on_typed(self) -> None:
        try:
            numbers = self._read_numbers()
            State().changed(**numbers)
        except LsrError as error:
            self.refusal = str(error)
            numbers = {}
        else:
            self.refusal = ""
        self._change(**numbers)

    def _on_slices_dragged(self) -> None:
        chosen = self._ui.sliceSlider.minimumValue, self._ui.sliceSlider.maximumValue
        self._change(slices=None if chosen == (0, self._last_slice) else chosen)

    def _on_mask_chosen(self) -> None:
        node_id, is_segment, segment_id = self._ui.maskComboBox.currentData.partition("/")
        if is_segment:
            self._change(use_segment=True, segmentation=slicer.mrmlScene.GetNodeByID(node_id), segment_id=segment_id)
        elif node_id == BY_THRESHOLD:
            self._change(use_segment=False)


def segment_labels() -> dict[str, str]:
    """The scene's segments that could be the metal."""
    return {
        _key(node, segment_id): f"{node.GetName()}: {segment.GetName()}"
        for node in nodes.listed(slicer.vtkMRMLSegmentationNode)
        for segment_id in segments.segment_ids(node)
        if segment_id not in (segments.GENERATED.name, segments.COPIED.name)
        and (segment := node.GetSegmentation().GetSegment(segment_id))
    }


def with_fitting_method(state: State) -> State:
    """Whoever chose a classical method wants nothing learned, and must not get the prior by ticking another task."""
    offered = _methods_for(state.settings.metal)
    return state if state.settings.method in offered else state.changed(method=offered[1])


def _methods_for(metal: bool) -> tuple[str, ...]:
    """For a finished volume the classical ways to extend the rays all do the same, and each goes with any for metal."""
    return METAL_METHODS if metal else TRUNCATION_METHODS[:2]


def _key(segmentation: slicer.vtkMRMLSegmentationNode | None, segment_id: str) -> str:
    return f"{segmentation and segmentation.GetID()}/{segment_id}"


def _pair(first: float | None, second: float | None, usual: tuple[float, float]) -> tuple[float, float] | None:
    if first is None and second is None:
        return None
    return usual[0] if first is None else first, usual[1] if second is None else second
