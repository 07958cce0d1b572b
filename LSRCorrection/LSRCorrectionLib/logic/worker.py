"""What runs in the PythonSlicer child: one task, which ends when Slicer does. Free of Slicer and of Qt."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import shutil
import signal
import threading
import time
import traceback
from pathlib import Path

from lsr_ct.device import wait_briefly
from lsr_ct.errors import ChoiceError, DeviceError, LsrError, as_lsr_error

from . import tasks
from .tasks import Exchange

DLL_ERRORS = (126, 127, 1114)  # Windows could not load a library


def main(folder: str) -> int:
    """Serve the request in a job's folder, and return the exit code."""
    faulthandler.enable()
    wait_briefly()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a Slicer started in the background ignores it
    exchange, dismissed = Exchange(Path(folder)), threading.Event()
    code = 1
    with contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=_stop_with_slicer, args=[dismissed], daemon=True).start()
        code = _serve(exchange)
    if dismissed.is_set():
        shutil.rmtree(exchange.folder, ignore_errors=True)  # out here, no frame holds a mapped array any more
    return code


def _serve(exchange: Exchange) -> int:
    request = exchange.message("request")
    if request["task"] == "command":
        return tasks.run_command(request["arguments"])
    try:
        tasks.BY_NAME[request["task"]](exchange, request)
    except Exception as error:
        if not isinstance(error, LsrError):
            traceback.print_exc()
        failure = diagnose(error)
        kind = type(failure).__name__ if isinstance(failure, ChoiceError) else LsrError.__name__
        exchange.send("failure", {"type": kind, "message": failure.args[0]})
        return 1
    return 0


def diagnose(error: Exception) -> LsrError:
    """The cause of any failure, with a next step that can be taken in Slicer."""
    words = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if isinstance(error, ImportError) or getattr(error, "winerror", None) in DLL_ERRORS:
        return LsrError(
            f"A Python package is missing or broken ({words}). Press Apply in the panel, or call installPackages() on "
            "the logic, to install what is missing; reinstall a broken PyTorch in the PyTorch Utils module."
        )
    if known := as_lsr_error(error):
        return known
    if "CUDA" in words:
        return DeviceError(f"The graphics card failed ({words}).")
    return LsrError(f"LSR failed ({words}). Please report it, with the log from Help > Report a Bug.")


def _stop_with_slicer(dismissed: threading.Event) -> None:
    """Interrupt the work when Slicer dies or dismisses us, either of which closes our standard input.

    Slicer first sends one byte, so a launcher that does not pass the pipe on is never taken for that. The read must
    not block: on Windows a pending read of standard input can hang the loading of a DLL.
    """
    os.set_blocking(0, False)
    connected = False
    while True:
        try:
            if not os.read(0, 1):
                break
            connected = True
        except BlockingIOError:
            time.sleep(0.1)
    if connected:
        dismissed.set()
        _thread.interrupt_main()
