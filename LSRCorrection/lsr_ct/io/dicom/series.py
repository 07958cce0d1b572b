"""Find the CT series among whatever a folder holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from pydicom import Dataset, uid

from ...errors import LsrError
from .frames import Frame, frames_of
from .privacy import description, quietly

CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
PREAMBLE_BYTES = 132
BARE_STARTS = (b"\x08\x00\x00\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00", b"\x02\x00\x00\x00")


@dataclass
class Series:
    """The slices that share a series UID.

    Attributes:
        key: What `--series` takes: the series' number, or its UID where numbers repeat.
        damaged: Unreadable files that may be its slices.
    """

    uid: str
    frames: list[Frame]
    key: str = ""
    damaged: list[Path] = field(default_factory=list)

    @property
    def number(self) -> str:
        return str(self.frames[0].get("SeriesNumber", ""))

    def __str__(self) -> str:
        with quietly():
            facts = [description(self.frames[0].header), f"{len(self.frames)} slice{'s' * (len(self.frames) != 1)}"]
        return f"{self.key} ({', '.join(filter(None, facts))})"


@dataclass
class Survey:
    """What some files hold: CT series, the modalities of other images, and damaged files that fit no series."""

    series: list[Series]
    modalities: set[str]
    damaged: list[Path]


def survey(paths: Iterable[Path]) -> Survey:
    """Sort files into series by their headers. A second copy of an image counts once."""
    found: dict[str, Series] = {}
    seen, modalities, damaged, empty = set(), set(), [], []
    with quietly():
        for path in paths:
            try:
                if (header := _read_header(path)) is None:
                    empty += [path] * (path.stat().st_size < PREAMBLE_BYTES)
                    continue
                frames = [frame for frame in frames_of(path, header) if frame.is_slice]
            except Exception:  # pydicom has no one exception for a header that it cannot parse
                damaged.append(path)
                continue
            if frames and header.get("Modality") != "CT":
                modalities.add(str(header.get("Modality") or "unlabelled"))
            elif (
                frames
                and (identity := (header.get("SOPInstanceUID", path), *frames[0].get("ImagePositionPatient")))
                not in seen
            ):
                seen.add(identity)
                series_uid = str(header.get("SeriesInstanceUID") or path.parent)
                found.setdefault(series_uid, Series(series_uid, [])).frames += frames
        numbers = Counter(series.number for series in found.values())
        for series in found.values():
            series.key = series.number if series.number.isdigit() and numbers[series.number] == 1 else series.uid
            patterns = {_pattern(frame.path) for frame in series.frames}
            folders = {folder for folder, _ in patterns}
            series.damaged = [p for p in damaged if p.parent in folders] + [p for p in empty if _pattern(p) in patterns]
    placed = {path for series in found.values() for path in series.damaged}
    ordered = sorted(found.values(), key=lambda series: (len(series.key), series.key))
    return Survey(ordered, modalities, [path for path in damaged if path not in placed])


def choose_series(found: Survey, where: Path, wanted: str | None) -> Series:
    """The one series, or the one whose number or UID is `wanted`."""
    if not found.series:
        if found.damaged:
            raise incomplete(found.damaged[0])
        if found.modalities:
            raise LsrError(f"{where} holds {' and '.join(sorted(found.modalities))} images, not CT. Give a CT scan.")
        raise LsrError(f"{where} holds no CT slices. Give a DICOM folder, or a NRRD, NIfTI or MetaImage file.")
    matches = [series for series in found.series if wanted in (None, series.key, series.uid)]
    if len(matches) != 1:
        cause = f"{len(matches)} CT series" if matches else f"no CT series {wanted!r}"
        raise LsrError(f"{where} holds {cause}. Choose with --series: {'; '.join(map(str, found.series))}.")
    if matches[0].damaged:
        raise incomplete(matches[0].damaged[0])
    return matches[0]


def incomplete(path: Path) -> LsrError:
    return LsrError(f"The DICOM file {path} is incomplete or damaged. Copy it again, or remove it.")


def _read_header(path: Path) -> Dataset | None:
    """`None` for a file that is not DICOM. A CT image that ends before its pixels is an error."""
    with path.open("rb") as file:
        start = file.read(PREAMBLE_BYTES)
        if start[128:] != b"DICM" and (len(start) < PREAMBLE_BYTES or not start.startswith(BARE_STARTS)):
            return None
        file.seek(0)
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        pixels_follow = (
            bool(file.read(1)) or header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
        )
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if (kind in CT_CLASSES and not pixels_follow) or (kind is None and start[128:] == b"DICM" and not len(header)):
        raise EOFError
    return header


def _pattern(path: Path) -> tuple[Path, str]:
    """What the names of one series' files have in common."""
    return path.parent, re.sub(r"\d+", "0", path.name)
