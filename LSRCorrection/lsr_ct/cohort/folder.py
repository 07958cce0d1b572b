"""The folder of one scan's results. Users save their own work in it, so only what LSR wrote is ever removed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LsrError
from ..io.atomic import atomic_path, partial_folder

JOB_VERSION = 2
JOB_FILE = "job.json"
_VERSION_1_NAMES = re.compile(
    r"(corrected|generated)\.(nrrd|nii\.gz|mha)|sheet\.png|record\.json|dicom/(generated/)?lsr-\d{5}\.dcm"
)


@dataclass(frozen=True)
class ResultFolder:
    """A scan's results, and `job.json`, which tells what they came from and gives the SHA-256 of each."""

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
            ours = [
                n for n in names if _VERSION_1_NAMES.fullmatch(n) and (self.path / n).stat().st_mtime_ns <= finished
            ]
            return {name: [digest(self.path / name)] for name in ours}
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
