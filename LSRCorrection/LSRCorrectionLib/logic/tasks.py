"""What the worker can be asked to do, and the folder through which Slicer asks. Free of Slicer and of Qt."""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
from pathlib import Path
from typing import Any

import lsr_ct
import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.record import Record, Result
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import COPIED, StatedFields, Volume

from . import packages

Message = dict[str, Any]

MOSTLY_PERCENT = 50  # in a slice with metal, every voxel has a few generated rays
CLEARANCE_MM = 2.0  # between the implant and the outline around it
TRUE_VALUES_HU = (-1000, 3000)  # beyond them lies padding, which Slicer and LSR read differently


class Mark(enum.IntFlag):
    """What a voxel of a result is shown as."""

    GENERATED = 1
    COPIED = 2
    IMPLANT = 4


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
                self.send(key, {"affine": content.affine.tolist(), "fields": fields}, **arrays)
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

    def volume(self, key: str) -> Volume:
        header = self.message(key)
        stored = header["fields"] or {}
        stated: Message = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
        fields, generated = StatedFields(**stated) if stated else None, self.optional_array(f"{key}-generated")
        return Volume(self.array(key), np.array(header["affine"]), fields=fields, generated=generated)

    def report(self, done: int, total: int) -> None:
        with self._progress.open("a") as lines:
            lines.write(f"{done} {total}\n")

    def progress(self) -> float | None:
        """The fraction of the work that is done, or `None` before the first report."""
        whole_lines = self._progress.read_text().split("\n")[:-1] if self._progress.exists() else []
        if not whole_lines:
            return None
        done, total = map(int, whole_lines[-1].split())
        return done / total if total else 0.0


def run_command(arguments: list[str]) -> int:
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
    from lsr_ct.device import retrying
    from lsr_ct.io.provenance import WHOLLY_GENERATED, generated_statement, pack_map
    from lsr_ct.pipelines.volume import correct

    settings = Settings.from_dict(request["settings"])
    reference = exchange.volume("reference") if exchange.has("reference.json") else None
    mask = exchange.optional_array("mask")
    result = retrying(correct, settings)(
        exchange.volume("input"), settings, mask=mask, reference=reference, progress=exchange.report
    )
    reply = {
        "record": result.record.to_json(),
        "statement": generated_statement(result, None) if result.generated.voxels.max() >= WHOLLY_GENERATED else "",
        "map": pack_map(result.volume).decode(),
    }
    exchange.send("reply", reply, output=Volume(result.volume.voxels, result.volume.affine), marks=_marks(result))


def _marks(result: Result) -> np.ndarray:
    """The `Mark` bits of each voxel. The generated region takes in the implant, so that its outline lies clear."""
    from scipy import ndimage

    shares = result.generated.voxels
    marks = (shares >= MOSTLY_PERCENT).view(np.uint8) * np.uint8(Mark.GENERATED)
    marks[shares == COPIED] = Mark.COPIED
    if result.metal is not None and (boxes := ndimage.find_objects(result.metal.voxels)):
        steps_mm, axial = result.volume.spacing[::-1], result.volume.affine[2, 2::-1]
        in_plane = np.arange(3) != abs(axial / steps_mm).argmax()
        reach = np.ceil(CLEARANCE_MM / steps_mm).astype(int) * in_plane
        box = tuple(slice(max(part.start - far, 0), part.stop + far) for part, far in zip(boxes[0], reach, strict=True))
        implant = result.metal.voxels[box] != 0
        corrected = shares[box].any(axis=tuple(np.flatnonzero(in_plane)), keepdims=True)
        around = ndimage.maximum_filter(implant, 2 * reach + 1) & corrected
        marks[box] |= around * np.uint8(Mark.GENERATED) | implant * np.uint8(Mark.IMPLANT)
    return marks


def _export(exchange: Exchange, request: Message) -> None:
    """Write a result as `lsr` would have: on the series' own geometry, which Slicer straightens if it is tilted."""
    scan, loaded, corrected = lsr_ct.read(request["files"]), exchange.array("input"), exchange.volume("output")
    order = next((order for order in (1, -1) if _same_scan(scan.voxels, loaded[::order])), None)
    if order is None:
        raise LsrError(
            "The input was changed after it was loaded from DICOM, so the result does not fit its series. "
            "Use Export to DICOM in the Data module."
        )
    affine = scan.affine @ request["placement"]

    def placed(voxels: np.ndarray) -> Volume:
        return Volume(voxels[::order], affine, scan.slice_shifts, scan.fields)

    voxels, implant = corrected.voxels, exchange.optional_array("implant")
    if np.array_equal(narrowed := voxels.astype(scan.voxels.dtype), voxels):  # Slicer loads 16 bits as 32
        voxels = narrowed
    result = Result(
        volume=placed(voxels),
        generated=placed(np.zeros(voxels.shape, np.uint8) if corrected.generated is None else corrected.generated),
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


BY_NAME = {"correct": _correct, "sample": _sample, "export": _export, "install": _install}
