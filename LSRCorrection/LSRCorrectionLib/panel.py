"""The panel's behaviour: keep the state, the controls and the preview in step with the user and the scene."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ctk
import qt
import slicer
import vtk
from lsr_ct.errors import LsrError
from slicer.i18n import tr as _

from . import nodes, output, overlays, packages, segments, views
from .controls import Controls, connect
from .nodes import Node
from .preview import Preview
from .runner import Runner
from .runs import Correction, Run, Sample, check_output
from .scan import Scan
from .state import ROLES, State
from .watch import Watch

TICK_MS = 100
BEFORE_THE_SELECTORS = 100.0  # an observer's priority


class Panel(slicer.util.VTKObservationMixin):
    def __init__(self, ui: Any, logic: Any) -> None:
        slicer.util.VTKObservationMixin.__init__(self)
        self._ui, self._logic = ui, logic
        self._entered = False
        self._runner = Runner(ui, self._refresh, self._on_finished)
        self._scan: Scan | None = None
        self._scan_problem = self._setting_problem = self._preview_problem = ""
        self._watch, self._preview = Watch(), Preview()

        scene = slicer.mrmlScene
        for selector in (ui.inputSelector, ui.outputSelector, ui.segmentSelector):
            selector.setMRMLScene(scene)
        ui.modelPathEdit.filters = ctk.ctkPathLineEdit.Files | ctk.ctkPathLineEdit.Readable
        self._controls = Controls(ui, self._on_change)
        connect(ui.sampleButton, "clicked()", self.on_sample)
        connect(ui.editMaskButton, "clicked()", self._on_edit_mask)
        connect(ui.applyButton, "clicked()", self._on_apply)
        connect(ui.cancelButton, "clicked()", self._on_cancel)
        self.addObserver(scene, scene.StartCloseEvent, self._on_scene_closing)
        self.addObserver(scene, scene.NodeAboutToBeRemovedEvent, self._on_node_leaving, priority=BEFORE_THE_SELECTORS)
        self._timer = qt.QTimer()
        self._timer.interval = TICK_MS
        connect(self._timer, "timeout()", self._on_tick)
        self._refresh()

    def enter(self) -> None:
        self._entered = True
        self._ui.versionsLabel.text = packages.versions()
        self._timer.start()
        self._refresh()

    def exit(self) -> None:
        """A run goes on while the user works in another module."""
        self._entered = False
        self._preview.clear()
        self._forget_scan()

    def cleanup(self) -> None:
        self._timer.stop()
        self.removeObservers()
        self._runner.stop("")
        self.exit()

    # The state, and what follows from it

    def _state(self) -> State:
        return State.load(self._logic.getParameterNode())

    def _state_or_defaults(self) -> tuple[State, str]:
        try:
            return self._state(), ""
        except LsrError as error:
            return State(), str(error)

    def _store(self, state: State) -> None:
        state.save(self._logic.getParameterNode())

    def _on_change(self, **changes: Any) -> None:
        if slicer.mrmlScene.IsBatchProcessing():  # the selectors are being refilled
            return
        state = self._state_or_defaults()[0]
        try:
            if "source" not in changes:
                self._store(state.changed(**changes))
            elif changes["source"] is not state.source:
                self._select(state, changes["source"])
            self._watch.changed("controls")  # show the state again even if it is the same, to clear a refused value
        except LsrError as error:
            self._setting_problem = str(error)
        self._refresh()

    def _select(self, state: State, source: Node) -> None:
        self._store(state.for_source(source))
        if source:
            views.show_in_standard_views(source)

    def _refresh(self) -> tuple[State, str]:
        """Bring the controls up to date. Returns the state, and what keeps it from being applied."""
        state, problem = self._state_or_defaults()
        if self._entered and not problem:
            state = self._select_new_volume(state)
            self._examine(state)
        ui = self._ui
        try:
            if self._watch.changed("controls", state, self._scan):
                self._setting_problem = ""
                self._controls.show(state, self._scan)
        except LsrError as error:
            self._setting_problem = str(error)
        try:
            check_output(state.source, state.target)
            if state.settings.metal and state.use_segment:
                segments.find_segment(state.segmentation, state.segment_id)
        except LsrError as error:
            problem = str(error)
        if not (state.settings.metal or state.settings.truncation):
            problem = _("There is nothing to correct. Tick Metal, Truncation or both.")
        problem = self._setting_problem or problem or self._scan_problem
        idle = self._runner.idle
        ui.hintLabel.text = problem or self._preview_problem
        ui.hintLabel.visible = idle and bool(problem or self._preview_problem)
        ui.applyButton.enabled = idle and self._scan is not None and not problem
        ui.cancelButton.enabled = ui.progressBar.visible = ui.progressLabel.visible = self._runner.run is not None
        ui.editMaskButton.enabled = self._scan is not None
        for section in (ui.scanSection, ui.metalSection, ui.truncationSection, ui.greySection, ui.advancedSection):
            section.enabled = idle
        return state, problem

    def _select_new_volume(self, state: State) -> State:
        """With no input, take the volume that the user looks at or has just loaded."""
        volumes = [
            node
            for node in slicer.util.getNodesByClass(nodes.SCALAR_VOLUME)
            if nodes.is_scalar_volume(node) and node.GetImageData() and not node.GetHideFromEditors()
        ]
        if self._watch.changed("volumes", *volumes) and volumes and state.source is None:
            self._select(state, views.background() if views.background() in volumes else volumes[-1])
            return self._state()
        return state

    def _examine(self, state: State) -> None:
        if self._watch.changed("scan", Scan.fingerprint(state.source, state.settings)):
            self._scan, self._scan_problem = None, ""
            try:
                self._scan = Scan(state.source, state.settings)
            except LsrError as error:
                self._scan_problem = str(error)
                if "Hounsfield" in self._scan_problem:
                    self._ui.greySection.collapsed = False

    def _forget_scan(self) -> None:
        """Let go of the input's voxels."""
        self._scan = None
        self._watch = Watch()

    def _on_tick(self) -> None:
        if self._runner.preparing or slicer.mrmlScene.IsBatchProcessing():
            return
        self._runner.poll()
        state, _problem = self._refresh()
        if not self._entered:
            if self._runner.run is None:
                self._timer.stop()
            return
        if self._watch.changed("preview", state, self._scan):
            self._preview_problem = ""
        if self._scan is None:
            self._preview.clear()
        elif not self._preview_problem:
            try:
                self._preview.update(self._scan, state)
            except Exception as error:  # said once, and not ten times a second
                self._preview_problem = _("There is no preview: {cause}").format(cause=error)
                if not isinstance(error, LsrError):
                    raise

    # Runs

    def on_sample(self) -> None:
        self._start(Sample, "torch")

    def _on_apply(self) -> None:
        state, problem = self._refresh()
        if self._scan is None or problem:
            return
        index = views.current_index(self._scan)
        settings = state.changed(slices=(index, index)).settings if state.current_slice_only else state.settings

        def begin() -> Run:
            by_segment = settings.metal and state.use_segment
            mask = segments.read_segment(state.segmentation, state.segment_id, state.source) if by_segment else None
            return Correction(state.source, state.target, settings, mask)

        self._start(begin, settings.projector)

    def _start(self, begin: Callable[[], Run], projector: str) -> None:
        self._runner.start(begin, projector)
        self._timer.start()

    def _on_finished(self, run: Run, volume: Node) -> None:
        state, record = self._state_or_defaults()[0], output.record_of(volume)
        if record is None:
            self._select(state.changed(metal=True, truncation=True), volume)
            self._runner.say(_("The sample is generated and shows no real person. Press Apply to correct it."))
            return
        self._runner.say(record.summary())
        if state.source is run.source:
            if state.result not in (None, volume) and (old := state.result.GetNodeReference(output.REGION_ROLE)):
                old.SetDisplayVisibility(False)  # it would pass for the new result's
            self._store(state.changed(result=volume, show_comparison=True))

    def _on_cancel(self) -> None:
        self._runner.stop(_("Cancelled. Nothing was changed."))
        self._refresh()

    # The scene, and Segment Editor

    def _on_scene_closing(self, scene: Any, event: str) -> None:
        self._runner.say("")
        self._runner.stop(
            _("The scene was closed, so the correction was stopped. Load the scan and press Apply again.")
        )
        self._preview.clear()
        self._forget_scan()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _on_node_leaving(self, scene: Any, event: str, node: Node) -> None:
        """A selector jumps to a neighbour when its node is deleted. As the output, that one would be overwritten."""
        if self._runner.run and node is self._runner.run.source:
            self._runner.stop(_("The input was deleted, so the correction was stopped. Select a CT and press Apply."))
        if scene.IsClosing() or not node.IsA("vtkMRMLDisplayableNode") or node.GetHideFromEditors():
            return
        state = self._state_or_defaults()[0]
        if leaving := [name for name in ROLES if getattr(state, name) is node]:
            state = state.for_source(None) if "source" in leaving else state.changed(**dict.fromkeys(leaving))
            self._store(state)
            self._controls.show(state, None)

    def _on_edit_mask(self) -> None:
        state, scan = self._refresh()[0], self._scan
        if scan is None:
            return
        if not (state.use_segment and state.segmentation):
            with slicer.util.WaitCursor():
                segmentation = overlays.editable_metal(scan, state.settings.threshold_hu)
            state = state.changed(use_segment=True, segmentation=segmentation, segment_id=overlays.METAL)
            self._store(state)
            self._refresh()
        if slicer.util.mainWindow():
            slicer.util.selectModule("SegmentEditor")
            editor = slicer.util.getModuleWidget("SegmentEditor").editor
            editor.setSegmentationNode(state.segmentation)
            editor.setSourceVolumeNode(state.source)
            editor.setCurrentSegmentID(state.segment_id)
