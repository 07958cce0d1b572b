"""The panel's one run at a time: its packages, its progress, and the words on how it ended."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import slicer
from lsr_ct.errors import LsrError
from slicer.i18n import tr as _

from . import packages
from .nodes import Node
from .runs import Run
from .worker import explain

FAILURE_STYLE = "color: #e0452b;"


class Runner:
    def __init__(
        self, ui: Any, on_busy_changed: Callable[[], object], on_finished: Callable[[Run, Node], None]
    ) -> None:
        self._ui, self._on_busy_changed, self._on_finished = ui, on_busy_changed, on_finished
        self.run: Run | None = None
        self.preparing = False

    @property
    def idle(self) -> bool:
        return self.run is None and not self.preparing

    def start(self, begin: Callable[[], Run], projector: str) -> None:
        if not self.idle:
            return
        self.say("")
        self.preparing = True  # a dialog and pip both keep the event loop turning
        try:
            self._on_busy_changed()
            with self._failure_shown():
                if self._has_packages(projector):
                    self.run = begin()
                    self._show_progress(None, None)
        finally:
            self.preparing = False
            self._on_busy_changed()

    def poll(self) -> None:
        if (run := self.run) is None:
            return
        if not run.job.finished:
            self._show_progress(*run.job.progress())
            return
        self.run = None
        with self._failure_shown():
            self._on_finished(run, run.finish())

    def stop(self, reason: str) -> None:
        if self.run:
            run, self.run = self.run, None
            run.job.close()
            self.say(reason)

    @contextlib.contextmanager
    def _failure_shown(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.say(explain(error), failed=True)
            if not isinstance(error, LsrError | MemoryError):
                raise

    def say(self, text: str, *, failed: bool = False) -> None:
        self._ui.statusLabel.text = text
        self._ui.statusLabel.styleSheet = FAILURE_STYLE if failed else ""
        if text:
            logging.log(logging.ERROR if failed else logging.INFO, "LSR: %s", text)

    def _has_packages(self, projector: str) -> bool:
        absent = packages.missing(projector)
        if not absent:
            return True
        question = _(
            "LSR needs these Python packages: {names}.\n\nDownload and install them into Slicer now? This happens "
            "once. PyTorch takes several minutes and up to a few gigabytes."
        ).format(names=", ".join(absent))
        if packages.ASTRA in absent:
            question += "\n\n" + _("ASTRA is optional, and is licensed under the GPL, version 3.")
        if not slicer.util.confirmOkCancelDisplay(question):
            self.say(_("Nothing was installed. LSR will ask again the next time."))
            return False
        self.say(_("Installing. The Python console shows how far it is."))
        with slicer.util.WaitCursor():
            packages.install(absent)
        self.say("")
        self._ui.versionsLabel.text = packages.versions()
        return True

    def _show_progress(self, fraction: float | None, seconds_left: float | None) -> None:
        bar, label = self._ui.progressBar, self._ui.progressLabel
        bar.maximum = 0 if fraction is None else 100  # with no range, Qt shows that something is happening
        bar.value = int(100 * (fraction or 0))
        if seconds_left is None:
            label.text = _("Starting") if fraction is None else _("Working")
        elif seconds_left < 90:
            label.text = _("About {seconds} s left").format(seconds=max(1, round(seconds_left)))
        else:
            label.text = _("About {minutes} min left").format(minutes=round(seconds_left / 60))
