"""What runs in the PythonSlicer child: one task, which ends when Slicer does. Free of Slicer and of Qt."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

import lsr_ct
import numpy as np
from lsr_ct.device import retrying, tune_process
from lsr_ct.errors import ChoiceError, DeviceError, LsrError, as_lsr_error
from lsr_ct.io.provenance import generated_statement, pack_map
from lsr_ct.record import Record, Result
from lsr_ct.settings import Settings
from lsr_ct.tomo.geometry import bounding_box
from lsr_ct.volume.volume import COPIED, MOSTLY_GENERATED, Volume, cropped

from . import packages
from .job import COPIED_SEGMENT, GENERATED_SEGMENT, IMPLANT_SEGMENT, Exchange, Message

DLL_ERRORS = (126, 127, 1114)  # Windows could not load a library
CLEARANCE_MM = 2.0  # between the implant and the outline around it
TRUE_VALUES_HU = (-1000, 3000)  # beyond them lies padding, which Slicer and LSR read differently


def main(folder: str) -> int:
    """Serve the request in a job's folder, and return the exit code."""
    faulthandler.enable()
    tune_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a Slicer started in the background ignores it
    exchange = Exchange(Path(folder))
    dismissed = threading.Event()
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
        return _run_command(request["arguments"])
    tasks = {"correct": _correct, "sample": _sample, "export": _export, "install": _install}
    try:
        tasks[request["task"]](exchange, request)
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


def _run_command(arguments: list[str]) -> int:
    try:
        from lsr_ct.cli.main import main as lsr

        return lsr(arguments)
    except ModuleNotFoundError as error:
        print(f"lsr: The package {error.name} is missing. Put {packages.INSTALL_FLAG} first.", file=sys.stderr)
        return 1


def _install(exchange: Exchange, request: Message) -> None:
    packages.install(request["requirements"], request["pins"], request["torch_extension"], exchange.folder)
    exchange.send("reply", {})


def _sample(exchange: Exchange, request: Message) -> None:
    from lsr_ct.simulation.sample import make_sample

    exchange.send("reply", {}, output=make_sample())


def _correct(exchange: Exchange, request: Message) -> None:
    from lsr_ct.pipelines.volume import correct

    settings = Settings.from_dict(request["settings"])
    scan = exchange.volume("input")
    reference = exchange.volume("reference") if exchange.has("reference.json") else None
    mask = exchange.optional_array("mask")
    result = retrying(correct, settings)(scan, settings, mask=mask, reference=reference, progress=exchange.report)
    segments = _segments(result)
    reply = {
        "record": result.record.to_json(),
        "statement": generated_statement(result, scan),
        "map": pack_map(result.volume).decode(),
        "segments": list(segments),
    }
    exchange.send("reply", reply, output=Volume(result.volume.voxels, result.volume.affine), **segments)


def _segments(result: Result) -> dict[str, Volume]:
    """The masks to show, by their segments' names. They are cropped here, where that keeps nobody waiting."""
    shares = result.generated.voxels
    affine = result.volume.affine
    masks = {COPIED_SEGMENT: shares == COPIED}
    masks[GENERATED_SEGMENT] = (shares >= MOSTLY_GENERATED) & ~masks[COPIED_SEGMENT]
    if result.metal is not None and result.metal.voxels.any():
        masks[IMPLANT_SEGMENT] = result.metal.voxels != 0
        _add_clearance(masks[GENERATED_SEGMENT], masks[IMPLANT_SEGMENT], result.generated)
    boxes = {name: cropped(mask, affine) for name, mask in masks.items() if mask.any()}
    return {name: Volume(masks[name][box], box_affine) for name, (box, box_affine) in boxes.items()}


def _add_clearance(region: np.ndarray, implant: np.ndarray, shares: Volume) -> None:
    """Let the generated region take in the implant in the corrected slices, so that its outline lies clear of it."""
    from scipy import ndimage

    steps_mm = shares.spacing[::-1]
    in_plane = np.arange(3) != abs(shares.affine[2, 2::-1] / steps_mm).argmax()
    reach = np.ceil(CLEARANCE_MM / steps_mm).astype(int) * in_plane
    box = bounding_box(implant, reach.max())
    corrected = shares.voxels[box].any(axis=tuple(np.flatnonzero(in_plane)), keepdims=True)
    region[box] |= ndimage.maximum_filter(implant[box], 2 * reach + 1) & corrected


def _export(exchange: Exchange, request: Message) -> None:
    """Write a result as `lsr` would have: on the series' own geometry, which Slicer straightens if it is tilted."""
    scan = lsr_ct.read(request["files"])
    loaded = exchange.array("input")
    corrected = exchange.volume("output")
    order = next((order for order in (1, -1) if _same_scan(scan.voxels, loaded[::order])), None)
    if order is None:
        raise LsrError(
            "The input was changed after it was loaded from DICOM, so the result does not fit its series. "
            "Use Export to DICOM in the Data module."
        )
    affine = scan.affine @ request["placement"]

    def placed(voxels: np.ndarray) -> Volume:
        return Volume(voxels[::order], affine, scan.slice_shifts, scan.fields)

    generated = np.zeros(corrected.voxels.shape, np.uint8) if corrected.generated is None else corrected.generated
    implant = exchange.optional_array("implant")
    narrowed = corrected.voxels.astype(scan.voxels.dtype)  # Slicer loads 16 bits as 32
    voxels = narrowed if np.array_equal(narrowed, corrected.voxels) else corrected.voxels
    result = Result(
        volume=replace(placed(voxels), generated=generated[::order]),
        generated=placed(generated),
        metal=None if implant is None else placed(implant.view(np.uint8)),
        record=Record.from_json(request["record"]),
    )
    lsr_ct.write(result, request["folder"], source=scan)
    exchange.send("reply", {})


def _same_scan(stored: np.ndarray, loaded: np.ndarray) -> bool:
    def same_slice(ours: np.ndarray, theirs: np.ndarray) -> bool:
        true = (ours > TRUE_VALUES_HU[0]) & (ours < TRUE_VALUES_HU[1])
        return np.allclose(ours[true], theirs[true], atol=1)

    return stored.shape == loaded.shape and all(map(same_slice, stored, loaded))
