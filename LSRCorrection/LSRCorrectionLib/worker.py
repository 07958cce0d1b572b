"""What runs in the PythonSlicer child: the engine, and nothing of Slicer or Qt."""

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
from collections.abc import Sequence
from pathlib import Path

from lsr_ct.errors import LsrError
from lsr_ct.io.failures import OUT_OF_MEMORY
from lsr_ct.settings import Settings
from lsr_ct.threads import wait_briefly

from .exchange import Exchange


def main(arguments: Sequence[str]) -> int:
    """`job FOLDER` serves one request; `command ...` is the `lsr` command."""
    faulthandler.enable()
    wait_briefly()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a Slicer started in the background ignores it
    watcher = threading.Thread(target=_stop_with_slicer, daemon=True)
    if arguments[0] == "command":
        from lsr_ct.cli.main import main as lsr

        watcher.start()
        return lsr(arguments[1:])
    exchange = Exchange(Path(arguments[1]))
    with contextlib.suppress(KeyboardInterrupt):
        watcher.start()
        return _serve(exchange)
    shutil.rmtree(exchange.folder, ignore_errors=True)  # out here, no frame holds a mapped array any more
    return 1


def _serve(exchange: Exchange) -> int:
    try:
        {"correct": _correct, "sample": _sample}[exchange.message("request")["task"]](exchange)
    except Exception as error:
        if not isinstance(error, LsrError):
            traceback.print_exc()
        exchange.send("failure", {"message": explain(error)})
        return 1
    return 0


def explain(error: Exception) -> str:
    """The cause, and a next step that can be taken in Slicer."""
    if isinstance(error, LsrError):
        return str(error)
    words = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if "CUDA" in words:
        return f"The graphics card failed ({words}). Set Device to CPU under Advanced and try again."
    if isinstance(error, MemoryError) or any(sign in words.lower() for sign in OUT_OF_MEMORY):
        return f"The computer ran out of memory ({words}). Close other programs or crop the volume, and try again."
    if isinstance(error, ImportError) or getattr(error, "winerror", None) in (126, 127, 1114):  # a DLL did not load
        return (
            f"A Python package is missing or broken ({words}). Press Apply in the panel, or call installPackages() on "
            "the logic, to install what is missing; reinstall a broken PyTorch in the PyTorch Utils module."
        )
    if isinstance(error, OSError):
        return f"A file could not be read or written ({words}). Check for free space in the temporary folder."
    return f"The correction failed ({words}). Please report it, with the log from Help > Report a Bug."


def _correct(exchange: Exchange) -> None:
    import numpy as np
    from lsr_ct.correction import correct
    from lsr_ct.volume.volume import Volume

    from .region import generated_region

    request = exchange.message("request")
    volume = Volume(exchange.array("input"), np.array(request["affine"]))
    mask = exchange.array("mask") if exchange.has("mask.npy") else None
    result = correct(volume, Settings.from_dict(request["settings"]), mask=mask, progress=exchange.report)
    region, corner = generated_region(result)
    reply = {"affine": result.volume.affine.tolist(), "record": result.record.to_json(), "region_corner": corner}
    exchange.send("reply", reply, output=result.volume.voxels, region=region)


def _sample(exchange: Exchange) -> None:
    from lsr_ct.simulation.sample import make_sample

    volume = make_sample()
    exchange.send("reply", {"affine": volume.affine.tolist()}, output=volume.voxels)


def _stop_with_slicer() -> None:
    """Interrupt the work if Slicer dies, which closes our standard input.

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
        _thread.interrupt_main()
