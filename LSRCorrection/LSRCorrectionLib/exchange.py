"""The folder through which Slicer and its worker talk. Free of Slicer and of torch.

Voxels travel as plain arrays, because Slicer's readers reorder the slices of a left-handed volume.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

EXTRA_PACKAGES_VARIABLE = "LSR_EXTRA_PACKAGES"


class Exchange:
    """One job's files. A message is written after the arrays that it describes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log.txt"
        self._progress = folder / "progress.txt"

    def send(self, name: str, message: dict[str, Any], **arrays: np.ndarray | None) -> None:
        for key, array in arrays.items():
            if array is not None:
                np.save(self.folder / f"{key}.npy", array)
        (self.folder / f"{name}.json").write_text(json.dumps(message), encoding="utf-8")

    def has(self, filename: str) -> bool:
        return (self.folder / filename).exists()

    def message(self, name: str) -> dict[str, Any]:
        return json.loads((self.folder / f"{name}.json").read_text(encoding="utf-8"))

    def array(self, key: str) -> np.ndarray:
        """The array, mapped and not read. Windows cannot delete its file while it is in use."""
        return np.asarray(np.load(self.folder / f"{key}.npy", mmap_mode="c"))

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
