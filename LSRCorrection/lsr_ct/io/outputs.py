"""Outputs that lose nothing: each is checked before the work, and appears either complete or not at all."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from ..errors import LsrError, OutputExistsError

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".lsr-partial-"
SLICE_NAME = "lsr-{:05d}.dcm"
STRUCTURES_NAME = "structures/lsr-structures.dcm"
SOFTWARE_NAME = "lsr-ct"
_OUR_NAMES = re.compile(rf"(generated/)?lsr-\d{{5}}\.dcm|{STRUCTURES_NAME}")  # Release 0.1 wrote `generated`.
_THUMBNAIL_CACHES = (".DS_Store", "Thumbs.db")
_HEADER_BYTES = 2**16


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


def check_outputs(
    outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None] = (), force: bool = False
) -> None:
    """Refuse outputs that overlap an input or each other, cannot be written, or exist without `force`.

    `None` stands for a file that was not asked for. Even `force` replaces a folder only if it holds nothing but a
    series that LSR wrote.
    """
    targets = [Path(output) for output in outputs if output is not None]
    sources = [Path(source) for source in inputs if source is not None]
    for first, second in combinations(targets, 2):
        if _overlap(first, second):
            raise LsrError(f"The outputs {first} and {second} overlap. Give each a place of its own.")
    for target in targets:
        check_apart(target, sources)
        check_writable(Path(os.path.realpath(target)).parent, target)
        check_replaceable(target, force)


def check_replaceable(target: Path, force: bool) -> None:
    """Refuse an output that exists, unless it is an empty folder, or `force` is given and may replace it."""
    if target.is_dir():
        _check_folder(target, force)
    elif target.exists() and not target.is_file():
        raise LsrError(f"{target} is not an ordinary file. Choose another output.")
    elif target.exists() and not force:
        raise OutputExistsError(f"{target} exists.")


def check_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, holds one or lies in one, under whatever name."""
    exists = os.path.exists(output)
    for source in inputs:
        if (exists or source.is_dir()) and _overlap(output, source):
            raise LsrError(
                f"The output {output} overlaps the input {source}, which is never changed. Put it elsewhere."
            )


def check_writable(folder: Path, output: Path) -> None:
    """Refuse `output` unless something can be made in `folder`, or in the nearest folder above it that exists."""
    try:
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        with partial_folder(nearest) as trial:
            Path(trial, output.name).touch()
    except OSError as error:
        raise LsrError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error


def _check_folder(folder: Path, force: bool) -> None:
    if folder.suffix in (".nrrd", ".nii", ".gz", ".mha", ".json", ".npy", ".png"):
        raise LsrError(f"{folder} is a folder. Choose another name for the file.")
    if os.path.ismount(folder.resolve()) or folder.samefile(Path.cwd()):
        raise LsrError(f"{folder} is in use as a drive or as the current folder. Name a new folder inside it.")
    subfolders = [entry for entry in (folder / "generated", folder / "structures") if entry.is_dir()]
    held = [entry for place in (folder, *subfolders) for entry in place.iterdir() if entry not in subfolders]
    held = [entry for entry in held if entry.name not in _THUMBNAIL_CACHES]
    if not all(_OUR_NAMES.fullmatch(entry.relative_to(folder).as_posix()) and _is_ours(entry) for entry in held):
        raise LsrError(f"{folder} holds files that LSR did not write. Name a new or an empty folder.")
    if not force and held:
        raise OutputExistsError(f"{folder} holds an earlier result.")


def _is_ours(path: Path) -> bool:
    """Whether a file's header names LSR. One that another program has saved under our name does not."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SOFTWARE_NAME.encode() in file.read(_HEADER_BYTES)


def _overlap(first: Path, second: Path) -> bool:
    return _within(first, second) or _within(second, first)


def _within(inner: Path, outer: Path) -> bool:
    """Names settle it for what does not exist yet; identity also catches hard links and case-blind file systems."""
    inner, outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    places = (inner, *inner.parents)
    return outer in places or (os.path.exists(outer) and any(os.path.exists(p) and p.samefile(outer) for p in places))
