"""One scan of a cohort: whether it needs work, the work, and the folder of its results."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..device import retrying
from ..errors import LsrError, explain
from ..io.find import Source
from ..io.outputs import atomic_path, partial_folder
from ..io.write import Outputs
from ..record import VERSION, Record
from ..settings import Settings
from ..volume.volume import GapError, plan_even_slices
from . import FORMATS, Format

RECORD_FILE = "record.json"
JOB_VERSION = 2
JOB_FILE = "job.json"
_VERSION_1_NAMES = re.compile(
    r"(corrected|generated)\.(nrrd|nii\.gz|mha)|sheet\.png|record\.json|dicom/(generated/)?lsr-\d{5}\.dcm"
)


@dataclass(frozen=True)
class Outcome:
    """How a scan fared.

    Attributes:
        record: That of the result in the scan's folder.
        skipped: An earlier run made that result.
    """

    status: Literal["corrected", "unchanged", "failed", "not run"]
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
        force: Replace results that came from other settings or another input.
    """

    source: Source
    folder: Path
    settings: Settings
    format: Format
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
        from ..pipelines.volume import correct

        origin = {
            "engine_version": VERSION,
            "settings": self.settings.to_dict(),
            "format": self.format,
            "stamps": self._stamps(),
            "input": digest(*self._files),
        }
        scan = self.source.read()
        ending = ".nii.gz" if self.format == "nifti" else ".nrrd"
        with ResultFolder(self.folder).filling(origin) as fresh:
            outputs = Outputs(
                volume=fresh / FORMATS[self.format],
                generated=fresh / f"generated{ending}",
                metal=fresh / f"metal{ending}" if self.settings.metal else None,
                sheet=fresh / "sheet.png",
                record=fresh / RECORD_FILE,
            )
            try:
                plan_even_slices(scan)
            except GapError:  # No volume file can hold the maps. A DICOM result holds both itself.
                outputs = replace(outputs, generated=None, metal=None)
            outputs.check(self.settings.weights_files, scan)
            result = retrying(correct, self.settings)(scan, self.settings)
            outputs.write(result, scan)
        return Outcome.of(result.record)


def _deciding(settings: Settings) -> Settings:
    """The settings without those that leave the result as it is."""
    fov_mm = settings.fov_mm if settings.truncation else None
    return replace(settings, device="auto", fov_mm=fov_mm)


def _hashed(stamps: list[Any]) -> str:
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()


def _failure(error: Exception) -> Outcome:
    unexpected = f"LSR failed with {type(error).__name__}. Run this scan alone to see why."
    return Outcome("failed", explain(error) or unexpected)


@dataclass(frozen=True)
class ResultFolder:
    """A scan's results, and `job.json`, which tells what they came from and gives the SHA-256 of each.

    Users save their own work in the folder, so only what LSR wrote is ever removed.
    """

    path: Path

    def account(self) -> dict[str, Any] | None:
        """What `job.json` holds, or `None` if there is no such folder yet."""
        if not os.path.lexists(self.path):
            return None
        try:
            stored = json.loads((self.path / JOB_FILE).read_bytes())
            newer = stored["version"] > JOB_VERSION
        except (OSError, ValueError, LookupError, TypeError):
            raise LsrError(f"{self.path} exists and is not a result of LSR. Move it away.") from None
        if newer:
            raise LsrError(f"{self.path} was written by a newer release. Update LSR, or choose another folder.")
        return stored

    @contextmanager
    def filling(self, origin: Mapping[str, Any]) -> Iterator[Path]:
        """Yield an empty folder. What it holds at the end replaces the earlier results, with `origin` as their account.

        A first result appears whole or not at all. While a later one moves in, `job.json` lists the old files and the
        new, and gives no origin. So after a kill the next run knows what it may remove, and that it has to.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with partial_folder(self.path.parent) as hidden:
            fresh = hidden / self.path.name
            fresh.mkdir()
            yield fresh
            new = {name: [digest(fresh / name)] for name in _names_below(fresh)}
            if not os.path.lexists(self.path):
                _write_account(fresh, {**origin, "files": new})
                fresh.rename(self.path)
                return
            old = self._own_files()
            for name in new.keys() - old.keys():
                if os.path.lexists(self.path / name):
                    raise LsrError(
                        f"{self.path / name} is not the file that LSR wrote, and the new result needs its name. "
                        "Rename it or move it away."
                    )
            _write_account(self.path, {"files": {n: old.get(n, []) + new.get(n, []) for n in old | new}})
            for name in old.keys() - new.keys():
                (self.path / name).unlink()
                with suppress(OSError):
                    os.removedirs((self.path / name).parent)
            for name in new:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (fresh / name).replace(self.path / name)
            _write_account(self.path, {**origin, "files": new})

    def _own_files(self) -> dict[str, list[str]]:
        """The files that are still as LSR wrote them, with their hashes.

        Version 1 kept no hashes. It wrote `job.json` last, so its files are those of its names that are no younger.
        """
        account = self.account() or {}
        names = [name for name in _names_below(self.path) if not (self.path / name).is_symlink()]
        if account.get("version") == 1:
            finished = (self.path / JOB_FILE).stat().st_mtime_ns
            ours = {name: self.path / name for name in names if _VERSION_1_NAMES.fullmatch(name)}
            return {name: [digest(path)] for name, path in ours.items() if path.stat().st_mtime_ns <= finished}
        listed = account.get("files", {})
        hashes = {name: digest(self.path / name) for name in names if name in listed}
        return {name: [found] for name, found in hashes.items() if found in listed[name]}


def digest(*paths: Path) -> str:
    """The SHA-256 of the files' contents, one after another."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                total.update(block)
    return total.hexdigest()


def _names_below(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _write_account(folder: Path, account: Mapping[str, Any]) -> None:
    with atomic_path(folder / JOB_FILE) as partial:
        partial.write_text(json.dumps({"version": JOB_VERSION, **account}, indent=1) + "\n", encoding="utf-8")
