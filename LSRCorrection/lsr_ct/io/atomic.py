"""Write a file or a folder so that it is either complete or absent."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import LsrError

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".lsr-partial-"


@contextmanager
def partial_folder(parent: Path) -> Iterator[Path]:
    """A new hidden folder in `parent`, which is removed with all that it then holds.

    It is not made by `tempfile`. On Windows, what is moved out of such a folder stays readable by its owner alone, and
    up to Python 3.12 making one where that is denied goes on for hours.
    """
    folder = parent / f"{PARTIAL_PREFIX}{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a place to write a file or make a folder, which becomes `path` if the block ends without an exception.

    The place has the same name as `path`, in a hidden folder beside it. Missing parent folders are made. A new folder
    replaces an old one with all that it holds.
    """
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial_folder(target.parent) as folder:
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
