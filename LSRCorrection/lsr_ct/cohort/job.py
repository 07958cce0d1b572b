"""One scan of a cohort, and the folder that its results go into."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LsrError
from ..io.atomic import atomic_path
from ..io.failures import explain
from ..io.find import Source
from ..io.results import Outputs
from ..pipelines.files import Inputs, correct_file
from ..record import Record
from ..settings import Settings
from ..version import VERSION

JOB_VERSION = 1
JOB_FILE, RECORD_FILE = "job.json", "record.json"
FORMATS = {"dicom": "dicom", "nrrd": "corrected.nrrd", "nifti": "corrected.nii.gz", "mha": "corrected.mha"}


@dataclass(frozen=True)
class Outcome:
    """How a scan fared: `corrected`, `unchanged`, `skipped`, `failed` or `not run`."""

    status: str
    message: str = ""
    record: Record | None = None


@dataclass(frozen=True)
class Job:
    """All that a worker needs. Paths are absolute.

    Attributes:
        folder: Holds all of the scan's results. It gets its name only once they are complete.
        format: A key of `FORMATS`.
        force: Replace results that came from other settings or another input.
    """

    source: Source
    folder: Path
    settings: Settings
    format: str
    force: bool

    def settled(self) -> Outcome | None:
        """The outcome, if it is known without correcting anything."""
        if self.source.problem:
            return Outcome("failed", self.source.problem)
        if not os.path.lexists(self.folder):
            return None
        try:
            return self._earlier_result()
        except (LsrError, OSError) as error:
            return _failure(error)

    def run(self) -> Outcome:
        """Correct the scan. No failure of the scan escapes."""
        try:
            return self.settled() or self._correct()
        except Exception as error:
            return _failure(error)

    def _earlier_result(self) -> Outcome | None:
        try:
            stored = json.loads((self.folder / JOB_FILE).read_bytes())
            newer = stored["version"] > JOB_VERSION
        except (OSError, ValueError, LookupError, TypeError):
            raise LsrError(f"{self.folder} exists and is not a result of LSR. Move it away.") from None
        if newer:
            raise LsrError(f"{self.folder} was written by a newer release. Update LSR, or choose another folder.")
        if stored != self._identity():
            if self.force:
                return None
            raise LsrError("Its earlier result came from other settings or files. Pass --force to replace it.")
        if not all((self.folder / name).exists() for name in (FORMATS[self.format], RECORD_FILE)):
            return None
        return Outcome("skipped", "Finished earlier.", Record.from_json((self.folder / RECORD_FILE).read_text("utf-8")))

    def _identity(self) -> dict[str, Any]:
        """What decides the result. The input is known by its files' names, sizes and times, so a rerun reads none."""
        files = [*self.source.files, *map(Path, filter(None, [self.settings.model]))]
        stamps = [(path.name, (status := path.stat()).st_size, int(status.st_mtime)) for path in files]
        return {
            "version": JOB_VERSION,
            "engine_version": VERSION,
            "settings": json.loads(json.dumps(self.settings.to_dict() | {"device": None})),
            "format": self.format,
            "input": hashlib.sha256(json.dumps(stamps).encode()).hexdigest(),
        }

    def _correct(self) -> Outcome:
        identity = self._identity()
        with atomic_path(self.folder) as partial:
            partial.mkdir()
            ending = ".nii.gz" if self.format == "nifti" else ".nrrd"
            outputs = Outputs(
                volume=partial / FORMATS[self.format],
                generated=partial / f"generated{ending}",
                metal=partial / f"metal{ending}" if self.settings.metal else None,
                sheet=partial / "sheet.png",
                record=partial / RECORD_FILE,
            )
            result = correct_file(Inputs(self.source.path, self.source.series), outputs, self.settings)
            (partial / JOB_FILE).write_text(json.dumps(identity, indent=1) + "\n", encoding="utf-8")
        record = result.record
        return Outcome("corrected" if record.slices else "unchanged", " ".join(record.notes), record)


def _failure(error: Exception) -> Outcome:
    return Outcome(
        "failed", explain(error) or f"LSR failed with {type(error).__name__}. Run this scan alone to see why."
    )
