"""Check, before any work is done, that every output can be written and that writing it loses nothing."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

from ..errors import LsrError
from .atomic import PARTIAL_PREFIX

PathLike = str | os.PathLike[str]
SLICE_NAME = "lsr-{:05d}.dcm"
MAP_FOLDER = "generated"
_REPLACEABLE = re.compile(r"lsr-\d{5}\.dcm|\.DS_Store|Thumbs\.db")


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
        if target.is_dir():
            _check_folder(target, force)
        elif target.exists() and not target.is_file():
            raise LsrError(f"{target} is not an ordinary file. Choose another output.")
        elif target.exists() and not force:
            raise LsrError(f"{target} exists. Choose another name, or pass --force to replace it.")


def check_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, holds one or lies in one, under whatever name."""
    for source in inputs:
        if _overlap(output, source):
            raise LsrError(
                f"The output {output} overlaps the input {source}, which is never changed. Put it elsewhere."
            )


def check_writable(folder: Path, output: Path) -> None:
    """Refuse `output` unless something can be made in `folder`, or in the nearest folder above it that exists."""
    try:
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=nearest) as trial:
            Path(trial, output.name).touch()
    except OSError as error:
        raise LsrError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error


def _check_folder(folder: Path, force: bool) -> None:
    if folder.suffix in (".nrrd", ".nii", ".gz", ".mha", ".json", ".npy", ".png"):
        raise LsrError(f"{folder} is a folder. Choose another name for the file.")
    if os.path.ismount(folder.resolve()) or folder.samefile(Path.cwd()):
        raise LsrError(f"{folder} is in use as a drive or as the current folder. Name a new folder inside it.")
    held = [entry for entry in folder.iterdir() if not (entry.name == MAP_FOLDER and entry.is_dir())]
    held += folder.glob(f"{MAP_FOLDER}/*")
    if not all(_REPLACEABLE.fullmatch(entry.name) and entry.is_file() for entry in held):
        raise LsrError(f"{folder} holds files that LSR did not write. Name a new or an empty folder.")
    if not force and any(entry.suffix == ".dcm" for entry in held):
        raise LsrError(f"{folder} holds an earlier result. Choose another name, or pass --force to replace it.")


def _overlap(first: Path, second: Path) -> bool:
    return _within(first, second) or _within(second, first)


def _within(inner: Path, outer: Path) -> bool:
    """Names settle it for what does not exist yet; identity also catches hard links and case-blind file systems."""
    inner, outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    places = (inner, *inner.parents)
    return outer in places or (os.path.exists(outer) and any(os.path.exists(p) and p.samefile(outer) for p in places))
