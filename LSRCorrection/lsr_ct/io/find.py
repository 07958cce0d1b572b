"""Find every scan below a folder."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import LsrError
from .dicom.frames import incomplete, quietly
from .dicom.read import parallel_slices
from .dicom.series import Series, split_phases, survey
from .folders import File, files_under, is_archive, opened
from .itk_files import files_of
from .provenance import StoredVolume
from .read import NIFTI_ENDINGS, read_volume, volume_ending


@dataclass(frozen=True)
class Source:
    """A scan on disk.

    Attributes:
        name: Its path below the folder that was searched, with the series and phase where those tell it apart.
        series: The UID of a DICOM series.
        files: The files that were seen to belong to it.
        problem: Why it cannot be read, if that is known already.
        phase: Its number, in a series of several phases.
    """

    name: str
    path: Path
    series: str | None
    files: tuple[Path, ...]
    problem: str | None = None
    phase: int | None = None

    def read(self) -> StoredVolume:
        return read_volume(self.path, self.series, self.phase)


def find_scans(folder: Path) -> list[Source]:
    """Volume files, and each phase of the CT series in files and zip archives, by name.

    Slicer's segmentations (`.seg.nrrd`) are not scans.
    """
    sources: list[Source] = []
    others = []
    for path in files_under(folder):
        name = path.relative_to(folder).as_posix()
        ending = volume_ending(path)
        try:
            if is_archive(path):
                with opened([path]) as members:
                    sources += _dicom_sources(members, folder, path)
            elif not ending:
                with File(path).open():  # so that a file that cannot be read costs no other scan
                    others.append(File(path))
            elif not name.lower().endswith(".seg.nrrd"):
                sources.append(Source(name, path, None, (path,) if ending in NIFTI_ENDINGS else files_of(path)))
        except LsrError as error:
            sources.append(Source(name, path, None, (path,), str(error)))
        except OSError as error:
            sources.append(Source(name, path, None, (path,), f"Cannot read it: {error.strerror}. Allow that."))
    sources += _dicom_sources(others, folder, None)
    return _told_apart(sorted(sources, key=lambda source: (source.name, source.series or "")))


def _dicom_sources(files: list[File], folder: Path, archive: Path | None) -> Iterator[Source]:
    found = survey(files)
    places = [
        archive or Path(os.path.commonpath([frame.path.parent for frame in series.frames])) for series in found.series
    ]
    for series, place in zip(found.series, places, strict=True):
        name = place.relative_to(folder).as_posix()
        if place == folder or places.count(place) > 1:
            name = Path(name, f"series-{series.number if series.number.isdigit() else 0}").as_posix()
        source = Source(name, place, series.uid, tuple(sorted({frame.file.on_disk for frame in series.frames})))
        phases = _count_phases(series)
        if phases == 1:
            yield source
        else:
            yield from (replace(source, name=f"{name}/phase-{n}", phase=n) for n in range(1, phases + 1))
    for path in {path.parent: path for path in found.damaged}.values():
        on_disk = archive or path
        yield Source(path.relative_to(folder).as_posix(), on_disk, None, (on_disk,), str(incomplete(path)))


def _count_phases(series: Series) -> int:
    try:
        with quietly():
            return len(split_phases(parallel_slices(series.frames)))
    except LsrError:  # Reading the series will give the cause.
        return 1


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
