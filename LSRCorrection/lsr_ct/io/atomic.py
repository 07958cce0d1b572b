"""Write a file or a folder so that it is either complete or absent."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import LsrError

PARTIAL_PREFIX = ".lsr-partial-"


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a place to write a file or make a folder, which becomes `path` if the block ends without an exception.

    The place has the same name as `path`, in a hidden folder beside it. Missing parent folders are made. A new folder
    replaces an old one with all that it holds.
    """
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target.parent) as folder:
            partial = Path(folder, Path(path).name or target.name)
            yield partial
            if partial.is_dir() and target.is_dir():
                _swap_folders(partial, target)
            else:
                partial.replace(target)
    except OSError as error:
        raise LsrError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


def _swap_folders(new: Path, old: Path) -> None:
    """No system renames onto a full folder, so the old one steps aside, and returns if the new one does not arrive."""
    aside = new.with_name(new.name + ".old")
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if not old.exists():
            aside.rename(old)
