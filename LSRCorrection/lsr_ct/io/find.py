"""Find every scan below a folder."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from .dicom.series import incomplete, survey
from .folders import files_under
from .formats import volume_ending


@dataclass(frozen=True)
class Source:
    """A scan on disk. `read_volume(source.path, source.series)` reads it.

    Attributes:
        name: Its path below the folder that was searched, with the series where that is needed to tell it apart.
        series: The UID of a DICOM series.
        files: The files that were seen to belong to it.
        problem: Why it cannot be read, if that is known already.
    """

    name: str
    path: Path
    series: str | None
    files: tuple[Path, ...]
    problem: str | None = None


def find_scans(folder: Path) -> list[Source]:
    """Volume files and CT series, by name. Slicer's segmentations (`.seg.nrrd`) are not scans."""
    sources, others = [], []
    for path in files_under(folder):
        if not volume_ending(path):
            others.append(path)
        elif not path.name.lower().endswith(".seg.nrrd"):
            sources.append(Source(path.relative_to(folder).as_posix(), path, None, (path,)))
    found = survey(others)
    places = [Path(os.path.commonpath([frame.path.parent for frame in series.frames])) for series in found.series]
    for series, place in zip(found.series, places, strict=True):
        name = place.relative_to(folder).as_posix()
        if place == folder or places.count(place) > 1:
            name = Path(name, f"series-{series.number if series.number.isdigit() else 0}").as_posix()
        files = tuple(sorted({frame.path for frame in series.frames}))
        sources.append(Source(name, place, series.uid, files))
    for path in {path.parent: path for path in found.damaged}.values():
        sources.append(Source(path.relative_to(folder).as_posix(), path, None, (path,), str(incomplete(path))))
    return _told_apart(sorted(sources, key=lambda source: (source.name, source.series or "")))


def _told_apart(sources: list[Source]) -> list[Source]:
    """Series numbers may repeat, and a file system may not tell upper from lower case."""
    names = [source.name.casefold() for source in sources]
    repeats = Counter(names)
    return [
        replace(source, name=f"{source.name}-{zlib.crc32(os.fsencode(source.series or source.name)):08x}")
        if repeats[name] > 1
        else source
        for source, name in zip(sources, names, strict=True)
    ]
