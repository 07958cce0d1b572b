"""The form's controls as a picture of the state: `Controls` shows a state, and reports each change by the user."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from lsr_ct.settings import CHOICES, METAL_METHODS, TRUNCATION_METHODS, Settings
from slicer.i18n import tr as _

from .scan import Scan
from .state import State

AUTOMATIC_STEPS = -1
USUAL_CEILING_HU = 3071


class Controls:
    """`change` is called with the values that the user set, under their names in `State` or `Settings`."""

    def __init__(self, ui: Any, change: Callable[..., None]) -> None:
        self._ui, self._report = ui, change
        self._showing = False
        self._switches = {
            "current_slice_only": ui.currentSliceCheckBox,
            "show_overlays": ui.overlaysCheckBox,
            "show_sinogram": ui.sinogramCheckBox,
            "show_comparison": ui.comparisonCheckBox,
            "show_difference": ui.differenceCheckBox,
        }
        self._choices = {
            "method": ui.methodComboBox,
            "recipe": ui.recipeComboBox,
            "start": ui.startComboBox,
            "device": ui.deviceComboBox,
            "projector": ui.projectorComboBox,
        }
        self._connect_all()

    def show(self, state: State, scan: Scan | None) -> None:
        """Show the state, and the scan's presets wherever it leaves the choice to the engine."""
        self._showing = True
        try:
            self._show_choices(state)
            if scan:
                self._show_presets(state.settings, scan)
        finally:
            self._showing = False

    def _show_choices(self, state: State) -> None:
        ui, settings = self._ui, state.settings
        ui.inputSelector.setCurrentNode(state.source)
        ui.outputSelector.setCurrentNode(state.target)
        ui.segmentSelector.setCurrentNode(state.segmentation)
        ui.segmentSelector.setCurrentSegmentID(state.segment_id)
        for name, box in self._switches.items():
            box.checked = getattr(state, name)
        ui.metalCheckBox.checked = ui.metalSection.visible = settings.metal
        ui.truncationCheckBox.checked = ui.truncationSection.visible = settings.truncation
        ui.sliceRange.enabled = not state.current_slice_only
        ui.maskSourceComboBox.currentIndex = int(state.use_segment)
        ui.segmentSelector.visible = state.use_segment
        ui.thresholdLabel.visible = ui.thresholdRow.visible = not state.use_segment
        ui.autoThresholdCheckBox.checked = settings.threshold_hu is None
        ui.autoFieldCheckBox.checked = settings.fom_radius_mm is None and settings.fom_centre_mm is None
        _set_value(ui.fovSlider, settings.fov_mm or 500)
        ui.calibrateCheckBox.checked = settings.air is not None
        ui.airSpinBox.enabled = ui.waterSpinBox.enabled = settings.air is not None
        _update(ui.airSpinBox, value=-1000.0 if settings.air is None else settings.air)
        _update(ui.waterSpinBox, value=settings.water or 0.0)
        ui.comparisonCheckBox.enabled = state.result is not None
        ui.differenceCheckBox.enabled = state.result is not None and state.show_comparison
        for name, box in self._choices.items():
            _offer(box, name, methods_for(settings) if name == "method" else CHOICES[name], getattr(settings, name))
        _update(ui.stepsSpinBox, value=AUTOMATIC_STEPS if settings.steps is None else settings.steps)
        if ui.modelPathEdit.currentPath.strip() != (settings.model or ""):
            ui.modelPathEdit.currentPath = settings.model or ""
        for control in (ui.recipeComboBox, ui.startComboBox, ui.stepsSpinBox, ui.modelPathEdit):
            control.enabled = settings.method == "lsr"

    def _show_presets(self, settings: Settings, scan: Scan) -> None:
        ui, last = self._ui, scan.stack.count - 1
        _update(ui.sliceRange, maximum=float(last))
        if (ui.sliceRange.minimumValue, ui.sliceRange.maximumValue) != (settings.slices or (0, last)):
            ui.sliceRange.setValues(*map(float, settings.slices or (0, last)))
        if settings.metal:
            brightest = scan.stack.scale.hu_of(np.array(scan.node.GetImageData().GetScalarRange()))[1]
            threshold = scan.finder(settings.threshold_hu).threshold_hu
            _update(ui.thresholdSlider, maximum=float(round(max(USUAL_CEILING_HU, brightest, threshold))))
            _set_value(ui.thresholdSlider, threshold)
        if settings.truncation:
            field = scan.field(settings.fom_radius_mm, settings.fom_centre_mm)
            left, posterior = scan.stack.to_patient(field.centre)
            _set_value(ui.radiusSlider, field.radius_mm)
            _update(ui.centreRightSpinBox, value=0.0 - left)
            _update(ui.centreAnteriorSpinBox, value=0.0 - posterior)

    def _connect_all(self) -> None:
        ui, node_changed = self._ui, "currentNodeChanged(vtkMRMLNode*)"
        self._on(ui.inputSelector, node_changed, lambda: {"source": ui.inputSelector.currentNode()})
        self._on(ui.outputSelector, node_changed, lambda: {"target": ui.outputSelector.currentNode()})
        for signal in (node_changed, "currentSegmentChanged(QString)"):
            self._on(ui.segmentSelector, signal, self._segment)
        for box in (ui.metalCheckBox, ui.truncationCheckBox):
            self._on(box, "toggled(bool)", self._tasks)
        for name, box in self._switches.items():
            self._on(box, "toggled(bool)", lambda name=name, box=box: {name: box.checked})
        for name, box in self._choices.items():
            self._on(box, "currentIndexChanged(int)", lambda name=name, box=box: {name: box.currentData})
        self._on(ui.sliceRange, "valuesChanged(double,double)", self._slices)
        source = ui.maskSourceComboBox
        self._on(source, "currentIndexChanged(int)", lambda: {"use_segment": source.currentIndex == 1})
        self._on(ui.thresholdSlider, "valueChanged(double)", lambda: self._threshold(False))
        self._on(ui.autoThresholdCheckBox, "toggled(bool)", lambda: self._threshold(ui.autoThresholdCheckBox.checked))
        for control in (ui.radiusSlider, ui.centreRightSpinBox, ui.centreAnteriorSpinBox):
            self._on(control, "valueChanged(double)", lambda: self._field(False))
        self._on(ui.autoFieldCheckBox, "toggled(bool)", lambda: self._field(ui.autoFieldCheckBox.checked))
        self._on(ui.fovSlider, "valueChanged(double)", lambda: {"fov_mm": ui.fovSlider.value})
        self._on(ui.calibrateCheckBox, "toggled(bool)", self._calibration)
        for box in (ui.airSpinBox, ui.waterSpinBox):
            self._on(box, "valueChanged(double)", self._calibration)
        steps, model = ui.stepsSpinBox, ui.modelPathEdit
        self._on(steps, "valueChanged(int)", lambda: {"steps": None if steps.value == AUTOMATIC_STEPS else steps.value})
        self._on(model, "currentPathChanged(QString)", lambda: {"model": model.currentPath.strip() or None})

    def _on(self, control: Any, signal: str, read: Callable[..., dict[str, Any]]) -> None:
        def report() -> None:
            if not self._showing:
                self._report(**read())

        connect(control, signal, report)

    def _segment(self) -> dict[str, Any]:
        selector = self._ui.segmentSelector
        return {"segmentation": selector.currentNode(), "segment_id": selector.currentSegmentID()}

    def _tasks(self) -> dict[str, Any]:
        tasks = {"metal": self._ui.metalCheckBox.checked, "truncation": self._ui.truncationCheckBox.checked}
        method = self._ui.methodComboBox.currentData
        offered = methods_for(Settings(**tasks))
        # Whoever chose a classical method wants nothing learned, and must not get the prior by ticking a box.
        return {**tasks, "method": method if method in offered else offered[1]}

    def _slices(self) -> dict[str, Any]:
        control = self._ui.sliceRange
        chosen = round(control.minimumValue), round(control.maximumValue)
        return {"slices": None if chosen == (0, control.maximum) else chosen}

    def _threshold(self, automatic: bool) -> dict[str, Any]:
        return {"threshold_hu": None if automatic else self._ui.thresholdSlider.value}

    def _field(self, automatic: bool) -> dict[str, Any]:
        ui = self._ui
        centre = -ui.centreRightSpinBox.value, -ui.centreAnteriorSpinBox.value
        field = {"fom_radius_mm": ui.radiusSlider.value, "fom_centre_mm": centre}
        return dict.fromkeys(field) if automatic else field

    def _calibration(self) -> dict[str, Any]:
        values = {"air": self._ui.airSpinBox.value, "water": self._ui.waterSpinBox.value}
        return values if self._ui.calibrateCheckBox.checked else dict.fromkeys(values)


def connect(sender: Any, signal: str, slot: Callable[[], None]) -> None:
    """PythonQt answers a wrong signal with `False`, and the control would then be dead without a word."""
    if not sender.connect(signal, slot):
        raise RuntimeError(f"{sender.name} has no signal {signal}")


def methods_for(settings: Settings) -> tuple[str, ...]:
    if settings.metal == settings.truncation:
        return CHOICES["method"]
    return METAL_METHODS if settings.metal else TRUNCATION_METHODS


def _set_value(slider: Any, value: float) -> None:
    """Widen the slider if need be: it would clamp the value in silence."""
    value = float(value)
    _update(slider, minimum=min(slider.minimum, value), maximum=max(slider.maximum, value), value=value)


def _update(control: Any, **properties: float) -> None:
    """Write only what differs, so as not to disturb a drag or a half-typed number."""
    for name, value in properties.items():
        if getattr(control, name) != value:
            setattr(control, name, value)


def _offer(box: Any, name: str, values: tuple[str, ...], chosen: str) -> None:
    if tuple(box.itemData(index) for index in range(box.count)) != values:
        labels = _labels()[name]
        box.clear()
        for value in values:
            box.addItem(labels.get(value, value), value)
    box.currentIndex = box.findData(chosen)


def _labels() -> dict[str, dict[str, str]]:
    return {
        "method": {
            "lsr": _("LSR (learned prior)"),
            "nmar": _("NMAR (nothing learned)"),
            "linear": _("Linear interpolation (nothing learned)"),
            "water-cylinder": _("Water cylinder (nothing learned)"),
            "adt": _("Adaptive detruncation (nothing learned)"),
        },
        "recipe": {"default": _("Default"), "paper": _("As published")},
        "start": {"previous": _("Previous slice"), "encoder": _("Encoder"), "random": _("Random")},
        "device": {"auto": _("Automatic"), "cpu": _("CPU"), "cuda": _("CUDA (NVIDIA graphics card)")},
        "projector": {"torch": _("Built-in"), "astra": _("ASTRA")},
    }
