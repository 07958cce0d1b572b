"""One scan of a cohort: whether it needs work, and the work."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import LsrError, explain
from ..io.find import Source
from ..io.write import Outputs
from ..record import VERSION, Record
from ..settings import Settings
from ..volume.spacing import GapError
from .files import Inputs, correct_file
from .folder import ResultFolder, digest

RECORD_FILE = "record.json"
FORMATS = {"dicom": "dicom", "nrrd": "corrected.nrrd", "nifti": "corrected.nii.gz", "mha": "corrected.mha"}


@dataclass(frozen=True)
class Outcome:
    """How a scan fared.

    Attributes:
        status: `corrected`, `unchanged`, `failed` or `not run`.
        record: That of the result in the scan's folder.
        skipped: An earlier run made that result.
    """

    status: str
    message: str = ""
    record: Record | None = None
    skipped: bool = False

    @classmethod
    def of(cls, record: Record, skipped: bool = False) -> Outcome:
        return cls("corrected" if record.slices else "unchanged", " ".join(record.notes), record, skipped)


@dataclass(frozen=True)
class Job:
    """All that a worker needs. Paths are absolute.

    Attributes:
        folder: Holds all of the scan's results.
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
        account = ResultFolder(self.folder).account()
        if account is None or "settings" not in account:
            return None
        if difference := self._difference(account):
            if self.force:
                return None
            raise LsrError(f"Its earlier result came from {difference}, and is kept. Pass --force to replace it.")
        names = account.get("files") or (FORMATS[self.format], RECORD_FILE)
        if not all((self.folder / name).exists() for name in names):
            return None
        try:
            return Outcome.of(Record.from_json((self.folder / RECORD_FILE).read_text("utf-8")), skipped=True)
        except (ValueError, LookupError, TypeError):
            raise LsrError(f"{self.folder / RECORD_FILE} is no longer LSR's record. Move it away.") from None

    def _difference(self, account: dict[str, Any]) -> str | None:
        """What sets an earlier result apart from the one that this job would give.

        The input is read only if its files have been touched, so a plain rerun reads none. Version 1 knew its input by
        names, sizes and whole seconds alone.
        """
        if account["engine_version"] != VERSION:
            return "another release"
        if account["format"] != self.format:
            return "another format"
        if _deciding(Settings.from_dict(account["settings"] | {"device": "auto"})) != _deciding(self.settings):
            return "other settings"
        if account["version"] == 1:
            stamps = [(path.name, path.stat().st_size, int(path.stat().st_mtime)) for path in self._files]
            same = account["input"] == _hashed(stamps)
        else:
            same = account["stamps"] == self._stamps() or account["input"] == digest(*self._files)
        return None if same else "other files"

    @property
    def _files(self) -> list[Path]:
        return [*self.source.files, *map(Path, self.settings.weights_files)]

    def _stamps(self) -> str:
        """Changes whenever a file is written or replaced, even by a copy that keeps its size and its date."""
        statuses = [(path.name, path.stat()) for path in self._files]
        return _hashed([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in statuses])

    def _correct(self) -> Outcome:
        origin = {
            "engine_version": VERSION,
            "settings": self.settings.to_dict(),
            "format": self.format,
            "stamps": self._stamps(),
            "input": digest(*self._files),
        }
        ending = ".nii.gz" if self.format == "nifti" else ".nrrd"
        with ResultFolder(self.folder).filling(origin) as fresh:
            outputs = Outputs(
                volume=fresh / FORMATS[self.format],
                generated=fresh / f"generated{ending}",
                metal=fresh / f"metal{ending}" if self.settings.metal else None,
                sheet=fresh / "sheet.png",
                record=fresh / RECORD_FILE,
            )
            inputs = Inputs(self.source.path, self.source.series, self.source.phase)
            try:
                result = correct_file(inputs, outputs, self.settings)
            except GapError:  # It comes before the work. A DICOM result holds both maps itself.
                result = correct_file(inputs, replace(outputs, generated=None, metal=None), self.settings)
        return Outcome.of(result.record)


def _deciding(settings: Settings) -> Settings:
    """The settings without those that leave the result as it is."""
    fov_mm = settings.fov_mm if settings.truncation else None
    return replace(settings, device="auto", fov_mm=fov_mm)


def _hashed(stamps: list[Any]) -> str:
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()


def _failure(error: Exception) -> Outcome:
    return Outcome(
        "failed", explain(error) or f"LSR failed with {type(error).__name__}. Run this scan alone to see why."
    )
