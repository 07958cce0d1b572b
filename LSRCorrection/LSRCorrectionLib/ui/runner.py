"""The panel's one run at a time: its packages, its progress, and the words on how it ended."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

import slicer
from lsr_ct.errors import LsrError
from slicer.i18n import tr as _

from ..logic import packages
from ..logic.runs import Product, Run, start_installation
from ..logic.worker import diagnose
from . import words
from .widgets import Form


class Runner:
    """Starts runs, and follows them when it is polled.

    Attributes:
        message: The latest news, which stands in place of the result's outcome.
        failed: That news is a failure.
        asking: A dialog is open. It keeps the event loop turning, and with it the panel's timer.
    """

    def __init__(self, ui: Form) -> None:
        self._ui = ui
        self._finish: Callable[[], None] = lambda: None
        self.run: Run[object] | None = None
        self.message = ""
        self.failed = False
        self.asking = False

    @property
    def idle(self) -> bool:
        return self.run is None and not self.asking

    def start(
        self, begin: Callable[[], Run[Product]], on_finished: Callable[[Product], None], projector: str = "torch"
    ) -> None:
        """Begin a run, after installing what it needs if the user agrees."""
        if not self.idle:
            return
        self.say("")
        with self.failure_shown():
            absent = packages.missing(projector)
            if not absent:
                self._launch(begin, on_finished)
            elif self._agrees(words.install_question(absent)):
                self._launch(lambda: start_installation(absent), lambda nothing: self._launch(begin, on_finished))
                self.say(_("Installing. You can go on working in Slicer meanwhile."))
            else:
                self.say(_("Nothing was installed. LSR will ask again the next time."))

    def poll(self) -> bool:
        """Whether the work has just ended, well or badly."""
        if (run := self.run) is None:
            return False
        if not run.job.finished:
            self._show_progress(run)
            return False
        self.run = None
        self.say("")
        with self.failure_shown():
            self._finish()
        self._ui.versionsLabel.text = packages.versions()
        return self.run is None

    def stop(self, reason: str) -> None:
        if self.run:
            run = self.run
            self.run = None
            run.job.close()
            stopped = _("The installation was stopped. LSR will ask again for what is still missing.")
            self.say(stopped if run.job.task == "install" else reason)

    def say(self, text: str, *, failed: bool = False) -> None:
        self.message = text
        self.failed = failed
        if text:
            logging.log(logging.ERROR if failed else logging.INFO, "LSR: %s", text)

    @contextlib.contextmanager
    def failure_shown(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.say(words.problem(diagnose(error)), failed=True)
            if not isinstance(error, LsrError):
                logging.exception("LSR failed")

    def _agrees(self, question: str) -> bool:
        self.asking = True
        try:
            return slicer.util.confirmOkCancelDisplay(question)
        finally:
            self.asking = False

    def _launch(self, begin: Callable[[], Run[Product]], on_finished: Callable[[Product], None]) -> None:
        run = begin()
        self.run = run
        self._finish = lambda: on_finished(run.finish())
        self._show_progress(run)

    def _show_progress(self, run: Run[object]) -> None:
        fraction, seconds_left = run.job.exchange.progress()
        self._ui.progressBar.maximum = 0 if fraction is None else 100  # with no range, Qt shows that work goes on
        self._ui.progressBar.value = int(100 * (fraction or 0))
        pips_line = run.job.printed("stdout").strip().rpartition("\n")[2] if run.job.task == "install" else ""
        self._ui.progressLabel.text = pips_line.strip() or words.time_left(fraction, seconds_left)
