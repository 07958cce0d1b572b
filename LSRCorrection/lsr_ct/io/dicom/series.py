"""Find the CT series among whatever a folder holds, and the phases in a series."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid

from ...errors import LsrError, PhaseChoiceError, SeriesChoiceError
from ..folders import File
from .frames import CT_CLASSES, Frame, frames_of, incomplete, masked, quietly

PREAMBLE_BYTES = 132
BARE_STARTS = (b"\x08\x00\x00\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00", b"\x02\x00\x00\x00")
SAME_PLACE_MM = 1e-3
MAP_SERIES_TYPE = "LSR_GENERATED"  # Release 0.1 stored the map of generated voxels as a series of this image type.

# What scanners tell phases apart by, the most telling first, with the words for a message.
PHASE_KEYWORDS = {
    "NominalPercentageOfRespiratoryPhase": "{}% of the breath",
    "NominalPercentageOfCardiacPhase": "{}% of the heartbeat",
    "MonoenergeticEnergyEquivalent": "{} keV",
    "TemporalPositionIndex": "time point {}",
    "TemporalPositionIdentifier": "time point {}",
    "TriggerTime": "{} ms after the trigger",
    "KVP": "{} kVp",
    "AcquisitionNumber": "acquisition {}",
    "FrameAcquisitionNumber": "acquisition {}",
    "StackID": "stack {}",
    "ConvolutionKernel": "kernel {}",
    "SliceThickness": "{} mm thick",
    "SeriesDescription": "{}",
    "ImageComments": "another comment",
}
CLOCKS = (("FrameAcquisitionDateTime",), ("AcquisitionDate", "AcquisitionTime"), ("InstanceNumber",))


@dataclass
class Series:
    """The slices that share a series UID.

    Attributes:
        key: What chooses it: the series' number, or its UID where numbers repeat.
        damaged: Unreadable files that may be its slices.
    """

    uid: str
    frames: list[Frame]
    key: str = ""
    damaged: list[Path] = field(default_factory=list)

    @property
    def number(self) -> str:
        numbers = self.frames[0].numbers("SeriesNumber")
        return str(int(numbers[0])) if numbers.size else ""

    def __str__(self) -> str:
        with quietly():
            return _listed(self.key, _shown(self.frames[0], "SeriesDescription"), self.frames)


@dataclass
class Survey:
    """What some files hold.

    Attributes:
        modalities: Those of images that are not CT.
        damaged: Unreadable files that fit no series.
        maps: The slices of maps that release 0.1 wrote beside an extended series.
    """

    series: list[Series] = field(default_factory=list)
    modalities: set[str] = field(default_factory=set)
    damaged: list[Path] = field(default_factory=list)
    maps: list[Frame] = field(default_factory=list)


@quietly()
def survey(files: Iterable[File]) -> Survey:
    """Sort files into series by their headers. A second copy of an image counts once."""
    found = Survey()
    by_uid: dict[str, Series] = {}
    seen = set()
    not_dicom = []
    for file in files:
        try:
            header = _read_header(file)
            frames = [] if header is None else [frame for frame in frames_of(file, header) if not frame.is_picture]
        except (LsrError, MemoryError):
            raise
        except Exception:  # pydicom has no one exception for a header that it cannot parse
            found.damaged.append(file.path)
            continue
        if header is None:
            not_dicom.append(file.path)
        if not frames:
            continue
        first = frames[0]
        series_uid = str(first.get("SeriesInstanceUID", file.path.parent))
        modality = first.get("Modality", "CT" if first.get("SOPClassUID") in CT_CLASSES else "unlabelled")
        identity = series_uid, str(first.get("SOPInstanceUID", file.path)), *first.position
        if modality != "CT":
            found.modalities.add(str(modality))
        elif MAP_SERIES_TYPE in first.image_type:
            found.maps += frames
        elif identity not in seen:
            seen.add(identity)
            by_uid.setdefault(series_uid, Series(series_uid, [])).frames += frames

    found.series = [series for series in by_uid.values() if not _is_page(series)] or list(by_uid.values())
    numbers = Counter(series.number for series in found.series)
    for series in found.series:
        series.key = series.number if series.number.isdigit() and numbers[series.number] == 1 else series.uid
        patterns = {_pattern(frame.path) for frame in series.frames}
        folders = {folder for folder, _ in patterns}
        series.damaged = [path for path in found.damaged if path.parent in folders]
        series.damaged += [path for path in not_dicom if _pattern(path) in patterns]
    found.series.sort(key=lambda series: (len(series.key), series.key))
    found.damaged = [path for path in found.damaged if not any(path in series.damaged for series in found.series)]
    return found


def choose_series(found: Survey, where: Path, wanted: str | None) -> Series:
    """The one series, or the one whose number or UID is `wanted`."""
    if not found.series:
        if found.damaged:
            raise incomplete(found.damaged[0])
        if found.modalities:
            raise LsrError(f"{where} holds {' and '.join(sorted(found.modalities))} images, not CT. Give a CT scan.")
        raise LsrError(
            f"{where} holds no CT slices. Give a folder or a zip archive of DICOM files, or a NRRD, NIfTI, MetaImage "
            "or TIFF file."
        )
    matches = [series for series in found.series if wanted in (None, series.key, series.uid)]
    if len(matches) != 1:
        cause = f"{len(matches)} CT series" if matches else f"no CT series {wanted!r}, only"
        raise SeriesChoiceError(f"{where} holds {cause}: {'; '.join(map(str, found.series))}.")
    if matches[0].damaged:
        raise incomplete(matches[0].damaged[0])
    return matches[0]


def choose_phase(frames: Sequence[Frame], wanted: int | None) -> list[Frame]:
    """The slices of the one phase, or of the phase `wanted`, counted from 1."""
    phases = split_phases(frames)
    if wanted is None and len(phases) == 1:
        return phases[0][1]
    if wanted is not None and 1 <= wanted <= len(phases):
        return phases[wanted - 1][1]
    listed = "; ".join(_listed(str(number), *phase) for number, phase in enumerate(phases, 1))
    cause = f"{len(phases)} phases" if wanted is None else f"no phase {wanted}, only"
    raise PhaseChoiceError(f"The series holds {cause}: {listed}.")


def split_phases(frames: Sequence[Frame]) -> list[tuple[str, list[Frame]]]:
    """Parallel slices in groups that visit no position twice, each with the words that tell it from the others."""
    heights = np.array([frame.position for frame in frames]) @ frames[0].normal
    levels = np.sort(heights)
    levels = levels[np.diff(levels, prepend=-np.inf) >= SAME_PLACE_MM]
    places = (np.searchsorted(levels, heights, "right") - 1).tolist()
    visits = Counter(places)
    count = max(visits.values())
    if count == 1:
        return [("", list(frames))]

    def split_by(labels: Sequence[Any]) -> dict[Any, list[Frame]]:
        """Empty unless the labels make as few groups as can be, and a phase is more than a few repeated slices."""
        groups: dict[Any, list[Frame]] = {}
        for label, frame in zip(labels, frames, strict=True):
            groups.setdefault(label, []).append(frame)
        apart = len(set(zip(labels, places, strict=True))) == len(frames)
        overlapping = 2 * sum(visit > 1 for visit in visits.values()) > min(map(len, groups.values()))
        return groups if apart and overlapping and len(groups) == count else {}

    for keyword, words in PHASE_KEYWORDS.items():
        if groups := split_by([_label(frame, keyword) for frame in frames]):
            return [(words.format(_shown(groups[label][0], keyword)), groups[label]) for label in sorted(groups)]
    for clock in CLOCKS:
        stamps = [(place, [_label(frame, key) for key in clock]) for place, frame in zip(places, frames, strict=True)]
        order = sorted(range(len(frames)), key=stamps.__getitem__)
        distinct = all(stamps[first] != stamps[second] for first, second in pairwise(order))
        turns = (np.argsort(order) % count).tolist()  # the first visit to each place, the second, and so on
        if distinct and set(visits.values()) == {count} and (groups := split_by(turns)):
            return [(f"pass {turn + 1}", groups[turn]) for turn in range(count)]
    raise LsrError(
        f"{len(frames) - len(visits)} of the {len(frames)} slices repeat another's position, and their headers do not "
        "sort them into phases. Put one stack of slices in a folder of its own."
    )


def _label(frame: Frame, keyword: str) -> tuple[float, str]:
    """An attribute's value in a form that sorts numbers by their size."""
    numbers = frame.numbers(keyword)
    return (float(numbers[0]), "") if numbers.size else (0.0, str(frame.get(keyword, "")))


def _shown(frame: Frame, keyword: str) -> str:
    """An attribute's value, fit for a message."""
    if keyword == "SeriesDescription":
        return masked(str(frame.get(keyword, "")), frame)
    number, text = _label(frame, keyword)
    return re.sub(r"[^\w ]", "", text) or f"{number:g}"


def _listed(key: str, words: str, frames: Sequence[Frame]) -> str:
    """Such as `2 (Thorax, 140 slices)`."""
    facts = [words, f"{len(frames)} slice{'s' * (len(frames) != 1)}"]
    return f"{key} ({', '.join(filter(None, facts))})"


def _is_page(series: Series) -> bool:
    """Some scanners store a protocol page as a CT image, in a series of its own."""
    return len(series.frames) <= 2 and all(frame.lacks for frame in series.frames)


def _read_header(file: File) -> Dataset | None:
    """`None` for a file that is not DICOM. A CT image that ends before its pixels is an error."""
    with file.open() as content:
        start = content.read(PREAMBLE_BYTES)
        if start[128:] != b"DICM" and (len(start) < PREAMBLE_BYTES or not start.startswith(BARE_STARTS)):
            return None
        content.seek(0)
        header = pydicom.dcmread(content, stop_before_pixels=True, force=True)  # type: ignore[arg-type]
        deflated = header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
        pixels_follow = bool(content.read(1)) or deflated
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    if (kind in CT_CLASSES and not pixels_follow) or (kind is None and start[128:] == b"DICM" and not len(header)):
        raise EOFError
    return header


def _pattern(path: Path) -> tuple[Path, str]:
    """What the names of one series' files have in common."""
    return path.parent, re.sub(r"\d+", "0", path.name)
