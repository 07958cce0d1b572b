"""The panel's behaviour: keep the state, the controls and the preview in step with the user and the scene."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import qt
import slicer
import vtk
from lsr_ct.errors import LsrError, NotHounsfieldError
from slicer import vtkMRMLNode, vtkMRMLScalarVolumeNode, vtkMRMLScene, vtkMRMLScriptedModuleNode
from slicer.i18n import tr as _

from ..logic import handover, nodes, packages, segments
from ..logic.runs import Run, check_volumes, start_correction, start_sample
from ..logic.scan import Examination
from ..logic.state import ROLES, State, Watch
from . import views, words
from .controls import Controls, segment_labels, with_fitting_method
from .preview import Preview, put_away
from .results import Results
from .runner import Runner
from .widgets import Form, connect

TICK_MS = 100
BEFORE_THE_SELECTORS = 100.0  # an observer's priority
FAILURE_STYLE = "color: #e0452b;"


class Panel(slicer.util.VTKObservationMixin):
    def __init__(self, ui: Form, parameter_node: Callable[[], vtkMRMLScriptedModuleNode]) -> None:
        slicer.util.VTKObservationMixin.__init__(self)
        self._ui = ui
        self._parameter_node = parameter_node
        self._entered = False
        self._tasks_are_open = False  # They are still to be chosen by what is found in the scan.
        self._known_volumes: list[vtkMRMLScalarVolumeNode] | None = None
        self._preview_problem = ""
        self._watch = Watch()
        self._examination = Examination()
        self._preview = Preview()
        self._runner = Runner(ui)
        self._controls = Controls(ui, self._on_change)
        self._results = Results(ui, self._runner, self._on_surfaces)
        connect(ui.sampleButton, "clicked()", self.on_sample)
        connect(ui.editMaskButton, "clicked()", self._on_edit_mask)
        connect(ui.applyButton, "clicked()", self._on_apply)
        connect(ui.cancelButton, "clicked()", self._on_cancel)

        scene = slicer.mrmlScene
        self.addObserver(scene, scene.StartCloseEvent, self._on_scene_closing)
        self.addObserver(scene, scene.StartImportEvent, self._on_scene_importing)
        self.addObserver(scene, scene.NodeAboutToBeRemovedEvent, self._on_node_leaving, priority=BEFORE_THE_SELECTORS)
        self._timer = qt.QTimer()
        self._timer.interval = TICK_MS
        connect(self._timer, "timeout()", self._on_tick)
        self._refresh()

    def enter(self) -> None:
        self._entered = True
        slicer.util.showStatusMessage("")  # the panel has the news from here on
        self._ui.versionsLabel.text = packages.versions()
        self._timer.start()
        self._refresh()

    def exit(self) -> None:
        """Let go of the views and the voxels. A run goes on while the user works in another module."""
        self._entered = False
        self._let_go()

    def cleanup(self) -> None:
        self._timer.stop()
        self.removeObservers()
        self._controls.close()
        self._runner.stop("")
        self.exit()

    def _let_go(self) -> None:
        self._preview.clear()
        self._watch = Watch()
        self._examination = Examination()
        self._results.show(self._state, None)

    # The state, and what follows from it

    def _load(self) -> tuple[State, str]:
        """The stored state, or the defaults and the reason."""
        try:
            return State.load(self._parameter_node()), ""
        except LsrError as error:
            return State(), str(error)

    @property
    def _state(self) -> State:
        return self._load()[0]

    def _store(self, state: State) -> None:
        with_fitting_method(state).save(self._parameter_node())

    def _on_change(self, **changes: Any) -> None:
        if slicer.mrmlScene.IsBatchProcessing():  # the selectors are being refilled
            self._watch.forget("controls")
            return
        state = self._state
        if "source" not in changes:
            self._store(state.changed(**changes))
        elif changes["source"] is not state.source:
            self._select(state, changes["source"])
        self._refresh(examine="source" in changes)

    def _select(self, state: State, source: vtkMRMLScalarVolumeNode | None) -> None:
        """Turn to another scan, and leave nothing of the last one on the screen."""
        self._preview.clear()
        for volume in (state.source, state.result):
            if volume is not source:
                put_away(volume)
        self._controls.forget_typed()
        self._runner.say("")
        self._store(state.for_source(source))
        self._tasks_are_open = True
        if source and source.GetImageData():
            views.show_whole(source)

    def _follow_new_volume(self, state: State) -> None:
        """Take the scan that the user has just loaded. A result, or a volume that was there all along, is no such."""
        volumes = [node for node in nodes.listed(vtkMRMLScalarVolumeNode) if node.GetImageData()]
        known = self._known_volumes
        self._known_volumes = volumes
        if not self._runner.idle or (known is None and state.source):  # a scan is at work, or came with the scene
            return
        new = [
            node for node in volumes if node not in (known or ()) and not node.GetAttribute(handover.RECORD_ATTRIBUTE)
        ]
        shown = views.background()
        if shown in new and shown not in (state.source, state.reference):
            self._select(state, shown)
        elif new and state.source is None:
            self._select(state, new[-1])

    def _examine(self, hurry: bool) -> None:
        state, problem = self._load()
        if problem:
            return
        self._follow_new_volume(state)
        state = self._state
        self._examination.update(state, hurry)
        if self._tasks_are_open and (findings := self._examination.findings):
            # A scan with metal is often cut on purpose, so anatomy is generated for it only if the user asks.
            only_cut = bool(findings.cut) and not findings.metal
            self._store(state.changed(metal=not only_cut, truncation=only_cut))
            self._tasks_are_open = False
        error = self._examination.error
        if self._watch.update("error", error) and isinstance(error, NotHounsfieldError):
            self._ui.greySection.collapsed = False

    def _refresh(self, examine: bool = True, hurry: bool = False) -> tuple[State, str]:
        """Bring the controls up to date. Returns the state, and what keeps it from being applied."""
        if self._entered and examine:
            self._examine(hurry)
        state, problem = self._load()
        ui = self._ui
        runner = self._runner
        scan = self._examination.scan
        findings = self._examination.findings
        if self._watch.update("controls", state, scan, findings, segment_labels(), self._controls.refusal):
            self._controls.show(state, scan, findings)
            ui.findingLabel.text = words.finding(scan, findings) if scan and findings else ""
        self._results.show(state, scan)
        problem = problem or self._controls.refusal or self._problem_with(state)
        ui.hintLabel.text = problem or self._preview_problem
        ui.statusLabel.text = runner.message or (words.outcome(state.result) if state.result and runner.idle else "")
        if self._watch.update("failed", runner.failed):
            ui.statusLabel.styleSheet = FAILURE_STYLE if runner.failed else ""
        for label in (ui.findingLabel, ui.hintLabel, ui.statusLabel):
            label.visible = bool(label.text)
        ui.applyButton.enabled = runner.idle and findings is not None and not problem
        ui.cancelButton.enabled = runner.run is not None
        ui.progressGroup.visible = runner.run is not None
        ui.editMaskButton.enabled = self._examination.field is not None
        ui.taskGroup.enabled = scan is not None
        sections = ui.metalSection, ui.fieldSection, ui.outputSection, ui.greySection, ui.advancedSection
        for part in (ui.scanGroup, *sections):
            part.enabled = runner.idle
        return state, problem

    def _problem_with(self, state: State) -> str:
        if state.source is None:
            return _("Load a CT and select it as the scan, or press Sample.")
        if self._examination.error:
            return words.problem(self._examination.error)
        if not (state.settings.metal or state.settings.truncation):
            return _("There is nothing to correct. Tick Metal, Truncation or both.")
        try:
            check_volumes(state.source, state.target, state.reference if state.settings.truncation else None)
            if self._examination.scan:
                self._examination.scan.stack.chosen(state.to_apply(0).slices)
        except LsrError as error:
            return words.problem(error)
        return ""

    def _on_tick(self) -> None:
        if self._runner.asking or slicer.mrmlScene.IsBatchProcessing():
            return
        ended = self._runner.poll()
        if self._preview.views.abandoned:
            self._store(self._state.changed(show_comparison=False, show_sinogram=False))
        state = self._refresh(hurry=True)[0]
        if self._entered:
            self._update_preview(state)
            return
        if ended:
            news = self._ui.newsLabel.text or self._ui.statusLabel.text
            slicer.util.showStatusMessage(_("LSR Correction: {news}").format(news=news))
        if self._runner.run is None:
            self._timer.stop()

    def _update_preview(self, state: State) -> None:
        scan = self._examination.scan
        findings = self._examination.findings
        if self._watch.update("preview", state, scan, findings):
            self._preview_problem = ""
        if scan is None:
            self._preview.clear()
        elif not self._preview_problem:
            try:
                self._preview.update(scan, state, self._examination.field, findings)
            except Exception as error:  # said once, and not ten times a second
                self._preview_problem = _("There is no preview: {cause}").format(cause=error)
                if not isinstance(error, LsrError):
                    raise

    # Runs

    def on_sample(self) -> None:
        self._runner.start(start_sample, self._on_sample_made)
        self._timer.start()
        self._refresh()

    def _on_sample_made(self, sample: vtkMRMLScalarVolumeNode) -> None:
        self._select(self._state.changed(metal=True, truncation=True), sample)
        self._tasks_are_open = False
        self._runner.say(_("The sample is generated and shows no real person. Press Apply to correct it."))

    def _on_apply(self) -> None:
        state, problem = self._refresh()
        if (scan := self._examination.scan) is None or problem:
            return
        settings = state.to_apply(self._preview.views.current_index(scan))
        reference = state.reference if settings.truncation else None

        def begin() -> Run[vtkMRMLScalarVolumeNode]:
            return start_correction(scan.node, state.target, settings, scan.hand_mask(state), reference)

        self._runner.start(begin, lambda result: self._on_corrected(scan.node, result), settings.projector)
        self._refresh()

    def _on_corrected(self, source: vtkMRMLScalarVolumeNode, result: vtkMRMLScalarVolumeNode) -> None:
        if (state := self._state).source is source:
            self._store(state.changed(result=result, show_comparison=True, show_outlines=True, show_3d=False))

    def _on_cancel(self) -> None:
        self._runner.stop(_("Cancelled. Nothing was changed."))
        self._refresh()

    def _on_surfaces(self) -> None:
        self._store(self._state.changed(show_comparison=True, show_3d=True))

    # The scene, and Segment Editor

    def _on_scene_closing(self, scene: vtkMRMLScene, event: str) -> None:
        self._runner.say("")
        self._runner.stop(_("The scene was closed, so the work was stopped. Load the scan and press Apply again."))
        self._controls.forget_typed()
        self._on_scene_importing(scene, event)

    def _on_scene_importing(self, scene: vtkMRMLScene, event: str) -> None:
        self._known_volumes = None
        self._tasks_are_open = False
        self._let_go()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _on_node_leaving(self, scene: vtkMRMLScene, event: str, node: vtkMRMLNode) -> None:
        """A selector jumps to a neighbour when its node is deleted. That one would be corrected, or overwritten."""
        if scene.IsClosing() or not node.IsA("vtkMRMLDisplayableNode") or node.GetHideFromEditors():
            return
        state = self._state
        if state.result and node is state.result and state.source:  # or the user's views would turn black
            views.show_in_place_of(state.source, [state.result])
            put_away(state.result)
        if leaving := [name for name in ROLES if getattr(state, name) is node]:
            state = state.for_source(None) if "source" in leaving else state.changed(**dict.fromkeys(leaving))
            self._store(state)
            self._controls.show(state, None, None)
        if self._runner.idle and ("source" in leaving or "result" in leaving):
            self._runner.say("")
        if self._runner.run and node is self._runner.run.source:
            self._runner.stop(_("The scan was deleted, so the correction was stopped. Select a CT and press Apply."))

    def _on_edit_mask(self) -> None:
        state = self._refresh()[0]
        scan = self._examination.scan
        field = self._examination.field
        if scan is None or field is None:
            return
        if not (state.use_segment and state.segment_id in segments.segment_ids(state.segmentation)):
            with self._runner.failure_shown(), slicer.util.WaitCursor():
                segmentation = scan.editable_metal(state.settings.threshold_hu, field)
                state = state.changed(use_segment=True, segmentation=segmentation, segment_id=segments.HAND_MASK.name)
                self._store(state.changed(metal=True))
            self._refresh()
        if state.use_segment and slicer.util.mainWindow():
            slicer.util.selectModule("SegmentEditor")
            editor: slicer.qMRMLSegmentEditorWidget = slicer.util.getModuleWidget("SegmentEditor").editor
            editor.setSegmentationNode(state.segmentation)
            editor.setSourceVolumeNode(state.source)
            editor.setCurrentSegmentID(state.segment_id)
