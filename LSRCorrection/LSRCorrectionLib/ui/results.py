"""The panel's buttons that look at a scan and its result, or make something of the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path

import qt
import slicer
from slicer.i18n import tr as _

from ..logic import handover, nodes, segments, surfaces
from ..logic.runs import start_export
from ..logic.scan import Scan
from ..logic.state import State, Watch
from . import views, words
from .runner import Runner
from .widgets import Form, connect

SOFT_TISSUE_WINDOW_HU = 400, 40  # width and level
BONE_WINDOW_HU = 1800, 400
EXPORT_FOLDER = "LSR DICOM"
OWN_WINDOW_ATTRIBUTE = "LSR.WindowAsLoaded"


class Results:
    """Calls `on_surfaces` when there are new surfaces to show."""

    def __init__(self, ui: Form, runner: Runner, on_surfaces: Callable[[], None]) -> None:
        self._ui = ui
        self._runner = runner
        self._on_surfaces = on_surfaces
        self._state = State()
        self._scan: Scan | None = None
        self._watch = Watch()
        connect(ui.softTissueButton, "clicked()", lambda: self._set_window(*SOFT_TISSUE_WINDOW_HU))
        connect(ui.boneButton, "clicked()", lambda: self._set_window(*BONE_WINDOW_HU))
        connect(ui.ownWindowButton, "clicked()", self._restore_window)
        connect(ui.surfacesButton, "clicked()", self._make_surfaces)
        connect(ui.dicomButton, "clicked()", self._save_dicom)

    def show(self, state: State, scan: Scan | None) -> None:
        self._state = state
        self._scan = scan
        ui = self._ui
        result = state.result
        ui.windowGroup.enabled = scan is not None
        ui.ownWindowButton.enabled = bool(scan and scan.node.GetAttribute(OWN_WINDOW_ATTRIBUTE))
        ui.resultGroup.visible = result is not None and self._runner.idle
        ui.legendLabel.text = words.legend(segments.segment_ids(handover.region_of(result)))
        ui.outlineGroup.visible = bool(ui.legendLabel.text)
        if self._watch.update("news", result) or not self._runner.idle:
            ui.newsLabel.text = ""
        ui.newsLabel.visible = bool(ui.newsLabel.text)
        if self._watch.update("result", result, scan):
            ui.dicomButton.enabled = bool(result and handover.dicom_files(handover.original_of(result)))

    def _set_window(self, width_hu: float, level_hu: float) -> None:
        if self._scan is None:
            return
        node = self._scan.node
        if not node.GetAttribute(OWN_WINDOW_ATTRIBUTE) and (window := nodes.window_of(node)):
            node.SetAttribute(OWN_WINDOW_ATTRIBUTE, " ".join(map(str, window)))
        scale = self._scan.stack.scale
        self._apply_window(width_hu * scale.grey_per_hu, scale.grey_of(level_hu))

    def _restore_window(self) -> None:
        if self._scan and (own := self._scan.node.GetAttribute(OWN_WINDOW_ATTRIBUTE)):
            self._apply_window(*map(float, own.split()))

    def _apply_window(self, width: float, level: float) -> None:
        for volume in filter(None, (self._state.source, self._state.result)):
            nodes.set_window(volume, width, level)

    def _make_surfaces(self) -> None:
        if self._state.result is None:
            return
        self._runner.say("")
        with self._runner.failure_shown(), slicer.util.WaitCursor():
            models = surfaces.make_surfaces(self._state.result, self._state.bone_hu)
            views.look_at(models[0])
            self._ui.newsLabel.text = _("To export a surface, right-click it in the Data module: Export to file.")
            self._on_surfaces()

    def _save_dicom(self) -> None:
        result = self._state.result
        title = _("Choose where to make the folder of the new series")
        place = qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title)
        if result is None or not place:
            return
        names = (f"{EXPORT_FOLDER} {number}" if number > 1 else EXPORT_FOLDER for number in itertools.count(1))
        folder = next(Path(place, name) for name in names if not Path(place, name).exists())
        saved = _("Saved as DICOM in {folder}. It names the patient, as the scan does.").format(folder=folder)
        self._runner.start(lambda: start_export(result, folder), lambda reply: self._ui.newsLabel.setText(saved))
