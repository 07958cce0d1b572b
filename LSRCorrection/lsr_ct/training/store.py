"""The clean slices of all patients, resampled to the canvas, in one file that is read as it is needed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from ..io.find import Source
from ..io.outputs import atomic_path
from ..prior.network import Architecture
from ..record import Progress
from ..simulation.pose import Pose, place
from ..tomo.geometry import Grid
from .scans import Screening
from .team import Team

STORE_VERSION = 1
SMALL_CM2 = 300.0


class SliceStore:
    """Slices on disk.

    Attributes:
        hu: `[slice, row, column]`, int16, mapped and not loaded.
        patients: The names of the patients who have slices here.
        patient_of: Each slice's index into them.
        small: For each slice, whether it shows a head, a neck or limbs.
        odds: How often to draw each, so that long scans and torsos do not crowd the rest out.
        notes: Sentences on what was left out.
    """

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.patients: list[str] = list(index["counts"])
        self.patient_of = np.repeat(np.arange(len(self.patients)), list(index["counts"].values()))
        self.small = np.array(index["small"], bool)
        self.odds = (1 + self.small) / np.sqrt(np.bincount(self.patient_of)[self.patient_of])
        self.notes: list[str] = index["notes"]
        self.hu = np.memmap(folder / "slices.raw", np.int16, "r", shape=(len(self.small), index["size"], index["size"]))


def open_store(
    folder: Path,
    patients: Mapping[str, Sequence[Source]],
    fingerprint: str,
    architecture: Architecture,
    team: Team,
    progress: Progress,
) -> SliceStore:
    """The store in a folder, built first unless an interrupted run left the same one there."""
    key = f"{STORE_VERSION} {fingerprint} {architecture.size} {architecture.pixel_mm}"
    stamp = folder / "key.txt"
    for builds in (team.leads, team.local_rank == 0):  # the other machines may or may not share the leader's disk
        if builds and not (stamp.exists() and stamp.read_text() == key):
            with atomic_path(folder) as partial:
                partial.mkdir()
                build_store(partial, patients, Grid.square(architecture.size, architecture.pixel_mm), progress)
                (partial / stamp.name).write_text(key)
        team.wait()
    return SliceStore(folder)


def is_small(hu: np.ndarray, pixel_mm: float) -> bool:
    """Whether no connected part of the body is as large as a torso."""
    labels, _ = ndimage.label(ndimage.binary_fill_holes(hu > -300))
    return bool(np.bincount(labels.ravel())[1:].max(initial=0) * pixel_mm**2 < 100 * SMALL_CM2)


def build_store(folder: Path, patients: Mapping[str, Sequence[Source]], canvas: Grid, progress: Progress) -> None:
    """Write the patients' clean slices into a folder, for `SliceStore` to open."""
    scans = [(name, scan) for name, own in patients.items() for scan in own]
    screening, small = Screening(), []
    counts: dict[str, int] = {}
    with (folder / "slices.raw").open("wb") as file:
        for done, (name, scan) in enumerate(scans, 1):
            if found := screening.read(scan):
                stack, clean = found
                counts[name] = counts.get(name, 0) + len(clean)
                for start in range(0, len(clean), 16):
                    images = place(stack.hu(clean[start : start + 16]), stack.grid, canvas, Pose(), stack.roll).numpy()
                    hu = np.rint(1000 * (images.clip(0, 30) - 1)).astype(np.int16)
                    file.write(hu.tobytes())
                    small += [is_small(one, canvas.pixel_mm[0]) for one in hu]
            progress(done, len(scans))
    screening.require_some()
    index = {"size": canvas.shape[0], "counts": counts, "small": small, "notes": screening.notes()}
    (folder / "index.json").write_text(json.dumps(index))
