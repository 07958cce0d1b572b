"""One piece of work in a child process, with a private folder that never outlives it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from lsr_ct.errors import LsrError

from .exchange import Exchange
from .process import start_worker, stop_worker


class Job:
    """Starts when it is made. Poll `finished` or call `wait`, then read `reply`; always `close` it."""

    def __init__(self, request: dict[str, Any], **arrays: np.ndarray | None) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._first_report: tuple[float, float] | None = None
        self.exchange = Exchange(Path(tempfile.mkdtemp(prefix="lsr-")))
        atexit.register(self.close)
        try:
            self.exchange.send("request", request, **arrays)
            with self.exchange.log.open("wb") as log:
                self._process = start_worker(["job", str(self.exchange.folder)], log)
        except OSError as error:
            self.close()
            raise LsrError(
                f"The correction could not be started: {error}. Check for free space in {tempfile.gettempdir()}."
            ) from error
        except BaseException:
            self.close()
            raise

    @property
    def finished(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def wait(self) -> None:
        assert self._process
        self._process.wait()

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

    def reply(self) -> dict[str, Any]:
        """What the finished worker answered. Its failure is raised in its own words."""
        assert self._process
        if self._process.returncode == 0 and self.exchange.has("reply.json"):
            return self.exchange.message("reply")
        log = self.exchange.log.read_text(encoding="utf-8", errors="replace").strip()
        if log:
            logging.error("The LSR worker wrote:\n%s", log)
        with contextlib.suppress(FileNotFoundError, ValueError):  # it died before or while it said why
            raise LsrError(self.exchange.message("failure")["message"])
        lines = log.splitlines()
        last_words = next((line for line in lines if line.startswith(_FATAL)), lines[-1] if lines else "no message")
        raise LsrError(
            f"The correction stopped unexpectedly (exit code {self._process.returncode}: {last_words}). The usual "
            "cause is too little memory: close other programs or crop the volume, and try again."
        )

    def close(self) -> None:
        """End the worker if it still runs, and delete the copies of the scan."""
        atexit.unregister(self.close)
        if self._process:
            stop_worker(self._process)
        for _ in range(40):  # Windows lets go of a dead process's files a moment later
            shutil.rmtree(self.exchange.folder, ignore_errors=True)
            if not self.exchange.folder.exists():
                return
            time.sleep(0.05)
        logging.error("LSR could not delete %s, which holds a copy of the scan. Delete it.", self.exchange.folder)


_FATAL = ("Fatal Python error", "Windows fatal exception")
