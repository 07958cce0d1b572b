"""One piece of work in a PythonSlicer child, with a private folder that never outlives it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lsr_ct import errors
from lsr_ct.errors import LsrError
from lsr_ct.volume.volume import Volume

from .. import MODULE_FOLDER
from . import packages
from .tasks import Exchange, Message

WORKER_SCRIPT = MODULE_FOLDER / "Resources" / "Scripts" / "LSRWorker.py"
EXTRA_PACKAGES_VARIABLE = "LSR_EXTRA_PACKAGES"
STREAMS = "stdout", "stderr"
POLL_SECONDS = 0.1
TIDYING_SECONDS = 10.0  # for a dismissed worker to remove its partial files
_FATAL = ("Fatal Python error", "Windows fatal exception")


class Job:
    """Starts when it is made. Poll `finished` or call `wait`, then read `reply`; always `close` it."""

    def __init__(self, request: Message, **contents: np.ndarray | Volume | None) -> None:
        self._first_report: tuple[float, float] | None = None
        self._writes_files = request["task"] in ("command", "export")
        self.exchange = Exchange(Path(tempfile.mkdtemp(prefix="lsr-")))
        try:
            self.exchange.send("request", request, **contents)
            self._process = _start_worker(self.exchange.folder)
        except BaseException as error:
            self._delete_folder()
            if isinstance(error, OSError):
                raise LsrError(
                    f"The correction could not be started: {error}. Check for free space in {tempfile.gettempdir()}."
                ) from error
            raise
        atexit.register(self.close)

    @property
    def finished(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> None:
        self._process.wait()

    def relay(self, abandoned: Callable[[], bool] = lambda: False) -> int | None:
        """Pass on what the worker prints, each stream to its own, until it ends. Returns its code, unless abandoned."""
        passed = dict.fromkeys(STREAMS, 0)
        while not abandoned():
            code = self._process.poll()
            for stream in STREAMS:
                text = self.printed(stream)
                end = len(text) if code is not None else text.rfind("\n") + 1
                for line in text[passed[stream] : end].splitlines():
                    print(line, file=getattr(sys, stream))
                passed[stream] = end
            if code is not None:
                return code
            time.sleep(POLL_SECONDS)
        return None

    def printed(self, stream: str) -> str:
        return (self.exchange.folder / stream).read_text(encoding="utf-8", errors="replace")

    def progress(self) -> tuple[float | None, float | None]:
        """The fraction done and the seconds left, each `None` until it is known."""
        fraction, now = self.exchange.progress(), time.monotonic()
        if fraction is None:
            return None, None
        self._first_report = self._first_report or (fraction, now)
        since_fraction, since = self._first_report  # start-up says nothing about the pace
        if fraction <= since_fraction:
            return fraction, None
        return fraction, (now - since) * (1 - fraction) / (fraction - since_fraction)

    def reply(self) -> Message:
        """What the finished worker answered. Its failure is raised in its own words, and with its own type."""
        if self._process.returncode == 0 and self.exchange.has("reply.json"):
            return self.exchange.message("reply")
        log = "".join(map(self.printed, STREAMS)).strip()
        if log:
            logging.error("The LSR worker wrote:\n%s", log)
        with contextlib.suppress(FileNotFoundError, ValueError):  # it died before or while it said why
            failure = self.exchange.message("failure")
            raise getattr(errors, failure["type"])(failure["message"])
        lines = log.splitlines()
        last_words = next((line for line in lines if line.startswith(_FATAL)), lines[-1] if lines else "no message")
        raise LsrError(
            f"The correction stopped unexpectedly (exit code {self._process.returncode}: {last_words}). The usual "
            "cause is too little memory: close other programs or crop the volume, and try again."
        )

    def close(self) -> None:
        """End the worker if it still runs, and delete the copies of the scan."""
        atexit.unregister(self.close)
        assert self._process.stdin
        self._process.stdin.close()
        if self._writes_files:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(TIDYING_SECONDS)
        if not self.finished:
            _kill_with_children(self._process.pid)
        self._process.wait()
        self._delete_folder()

    def _delete_folder(self) -> None:
        for _ in range(40):  # Windows lets go of a dead process's files a moment later
            shutil.rmtree(self.exchange.folder, ignore_errors=True)
            if not self.exchange.folder.exists():
                return
            time.sleep(0.05)
        logging.error("LSR could not delete %s, which holds a copy of the scan. Delete it.", self.exchange.folder)


def _start_worker(folder: Path) -> subprocess.Popen[bytes]:
    """Run `worker.main` in a child, whose standard input stays open for as long as Slicer wants its work."""
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", "PYTHONUNBUFFERED": "1"}
    if packages.needs_own_numpy():
        environment[EXTRA_PACKAGES_VARIABLE] = str(packages.own_numpy_folder())
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            [shutil.which("PythonSlicer") or sys.executable, str(WORKER_SCRIPT), str(folder)],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env=environment,
            bufsize=0,
            start_new_session=True,
            **_no_console(),
        )
    assert process.stdin
    with contextlib.suppress(OSError):  # a child that is already gone is reported by whoever waits for it
        process.stdin.write(b"!")
    return process


def _kill_with_children(pid: int) -> None:
    """PythonSlicer is only a launcher, and the interpreter would outlive it."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(pid)], capture_output=True, **_no_console())
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it ended a moment ago
            os.killpg(pid, signal.SIGKILL)


def _no_console() -> dict[str, Any]:
    if sys.platform == "win32":
        return {"startupinfo": subprocess.STARTUPINFO(dwFlags=subprocess.STARTF_USESHOWWINDOW)}
    return {}
