"""One piece of work in a PythonSlicer child, and its private folder, which never outlives it. Free of Slicer."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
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
from typing import Any, Literal

import numpy as np
from lsr_ct import errors
from lsr_ct.errors import LsrError
from lsr_ct.io.provenance import StoredVolume
from lsr_ct.volume.volume import StatedFields, Volume

from .. import MODULE_FOLDER
from . import packages

Message = dict[str, Any]
Task = Literal["correct", "sample", "export", "install", "command"]

WORKER_SCRIPT = MODULE_FOLDER / "Resources" / "Scripts" / "LSRWorker.py"
EXTRA_PACKAGES_VARIABLE = "LSR_EXTRA_PACKAGES"
# The masks of a reply
GENERATED_SEGMENT = "Generated"
COPIED_SEGMENT = "Copied"
IMPLANT_SEGMENT = "Implant"

STREAMS = "stdout", "stderr"
POLL_SECONDS = 0.1
TIDYING_SECONDS = 10.0  # for a dismissed worker to remove its partial files
_FATAL = ("Fatal Python error", "Windows fatal exception")


class Exchange:
    """One job's files. A message is written after the arrays that it describes.

    Voxels travel as plain arrays, because Slicer's readers reorder the slices of a left-handed volume.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._progress = folder / "progress.txt"

    def send(self, name: str, message: Message, **contents: np.ndarray | Volume | None) -> None:
        for key, content in contents.items():
            if isinstance(content, Volume):
                fields = content.fields and dataclasses.asdict(content.fields)
                arrays = {key: content.voxels, f"{key}-generated": content.generated}
                extended = isinstance(content, StoredVolume) and content.extended
                self.send(key, {"affine": content.affine.tolist(), "fields": fields, "extended": extended}, **arrays)
            elif content is not None:
                np.save(self.folder / f"{key}.npy", content)
        (self.folder / f"{name}.json").write_text(json.dumps(message), encoding="utf-8")

    def has(self, filename: str) -> bool:
        return (self.folder / filename).exists()

    def message(self, name: str) -> Message:
        return json.loads((self.folder / f"{name}.json").read_text(encoding="utf-8"))

    def array(self, key: str) -> np.ndarray:
        """The array, mapped and not read. Windows cannot delete its file while it is in use."""
        return np.asarray(np.load(self.folder / f"{key}.npy", mmap_mode="c"))

    def optional_array(self, key: str) -> np.ndarray | None:
        return self.array(key) if self.has(f"{key}.npy") else None

    def volume(self, key: str) -> StoredVolume:
        header = self.message(key)
        stated = header["fields"] or {}
        fields: Message = {name: tuple(value) if isinstance(value, list) else value for name, value in stated.items()}
        return StoredVolume(
            self.array(key),
            np.array(header["affine"]),
            fields=StatedFields(**fields) if fields else None,
            generated=self.optional_array(f"{key}-generated"),
            extended=header["extended"],
        )

    def report(self, done: int, total: int) -> None:
        with self._progress.open("a") as lines:
            lines.write(f"{done / total if total else 0} {time.monotonic()}\n")

    def progress(self) -> tuple[float | None, float | None]:
        """The fraction done and the seconds left, each `None` until it is known."""
        whole_lines = self._progress.read_text().split("\n")[:-1] if self._progress.exists() else []
        if not whole_lines:
            return None, None
        first, began = map(float, whole_lines[0].split())  # The start-up before that says nothing about the pace.
        fraction, now = map(float, whole_lines[-1].split())
        return fraction, (now - began) * (1 - fraction) / (fraction - first) if fraction > first else None

    def delete(self) -> None:
        for _ in range(40):  # Windows lets go of a dead process's files a moment later
            shutil.rmtree(self.folder, ignore_errors=True)
            if not self.folder.exists():
                return
            time.sleep(0.05)
        logging.error("LSR could not delete %s, which holds a copy of the scan. Delete it.", self.folder)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A worker and its files. Poll `finished` or call `wait`, then read `reply`; always `close` it."""

    task: Task
    exchange: Exchange
    _process: subprocess.Popen[bytes]

    @classmethod
    def start(cls, task: Task, request: Message, **contents: np.ndarray | Volume | None) -> Job:
        exchange = Exchange(Path(tempfile.mkdtemp(prefix="lsr-")))
        try:
            exchange.send("request", {"task": task, **request}, **contents)
            job = cls(task, exchange, _start_worker(exchange.folder))
        except BaseException as error:
            exchange.delete()
            if isinstance(error, OSError):
                raise LsrError(
                    f"The correction could not be started: {error}. Check for free space in {tempfile.gettempdir()}."
                ) from error
            raise
        atexit.register(job.close)
        return job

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

    @property
    def log(self) -> str:
        return "".join(map(self.printed, STREAMS))

    def reply(self) -> Message:
        """What the finished worker answered. Its failure is raised in its own words, and with its own type."""
        if self._process.returncode == 0 and self.exchange.has("reply.json"):
            return self.exchange.message("reply")
        log = self.log.strip()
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
        if self.task in ("command", "export"):  # These write files of the user's.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(TIDYING_SECONDS)
        if not self.finished:
            _kill_with_children(self._process.pid)
        self._process.wait()
        self.exchange.delete()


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
