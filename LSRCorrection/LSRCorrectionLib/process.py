"""Start the worker under Slicer's Python, and end it for certain."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

from . import MODULE_FOLDER, packages
from .exchange import EXTRA_PACKAGES_VARIABLE

WORKER_SCRIPT = MODULE_FOLDER / "Resources" / "Scripts" / "LSRWorker.py"


def start_worker(arguments: Sequence[str], output: IO[bytes] | int) -> subprocess.Popen[bytes]:
    """Run `worker.main(arguments)` in a child, whose standard input stays open for as long as Slicer lives."""
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    if packages.needs_own_numpy():
        environment[EXTRA_PACKAGES_VARIABLE] = str(packages.own_numpy_folder())
    process = subprocess.Popen(
        [shutil.which("PythonSlicer") or sys.executable, str(WORKER_SCRIPT), *arguments],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=environment,
        bufsize=0,
        start_new_session=True,
        **_no_console(),
    )
    assert process.stdin
    with contextlib.suppress(OSError):  # a child that is already gone is reported by whoever waits for it
        process.stdin.write(b"!")
    return process


def stop_worker(process: subprocess.Popen[bytes]) -> None:
    """End the child and its children: PythonSlicer is only a launcher, and the interpreter would outlive it."""
    if process.poll() is None:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(process.pid)], capture_output=True, **_no_console())
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it ended a moment ago
                os.killpg(process.pid, signal.SIGKILL)
    assert process.stdin
    process.stdin.close()
    process.wait()


def _no_console() -> dict[str, Any]:
    if sys.platform == "win32":
        return {"startupinfo": subprocess.STARTUPINFO(dwFlags=subprocess.STARTF_USESHOWWINDOW)}
    return {}
