"""One slice's header, in a plain or an enhanced file, and what a message may show of it without naming the patient."""

from __future__ import annotations

import calendar
import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, datadict, uid
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from ...errors import LsrError
from ..folders import File

CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
NUMBER_TYPES = {"DS", "IS", "FD", "FL", "US", "SS", "UL", "SL", "US or SS"}
NOT_SLICES = {"LOCALIZER", "SCREEN SAVE", "DOSE_INFO"}
PLACEMENT = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}  # and their counts of numbers

# Rescale types of attenuation: HU, modified HU (as after removing iodine), and the unspecified values of cone beams.
HU_TYPES = re.compile(r"$|H\.?U\b|HU_MOD|.*HOUNSFIELD|CT ?(NUMBER|VALUE)", re.IGNORECASE)
UNSPECIFIED_TYPES = re.compile(r"US$|UNSPECIFIED|NONE$|NORMALI[SZ]ED", re.IGNORECASE)
ATTENUATION_UNITS = {"[hnsf'u]", "hu", "1", "129321"}  # the last is DCM's "modified Hounsfield unit"
MAP_TYPES = {
    *("MAT_SPECIFIC", "MAT_FRACTIONAL", "MAT_VALUE_BASED", "EFF_ATOMIC_NUM", "ELECTRON_DENSITY"),
    *("RCBF", "RCBV", "CBF", "CBV", "MTT", "TTP", "TMAX"),
}

IDENTIFIERS = """PatientName OtherPatientNames PatientBirthName PatientMotherBirthName PatientID OtherPatientIDs
    PatientBirthDate AccessionNumber ReferringPhysicianName PerformingPhysicianName OperatorsName""".split()  # noqa: SIM905
SHORTEST_INSIDE = 3  # A shorter part of a name is hidden only where it is a whole word.

_WORD = re.compile(r"[^\W\d_]+|\d+")
_DATE = re.compile(r"(?<![\d.])\d{1,4}([./-])\d{1,2}\1\d{1,4}")
_LONG_NUMBER = re.compile(r"\d{4,}")  # Doses, kernels and phases have fewer digits. Years and IDs do not.
_tag = cache(Tag)  # pydicom's own look-up of a keyword takes longer than reading the value.


@dataclass(frozen=True, eq=False)
class Frame:
    """A slice.

    Attributes:
        header: The file's header, without the pixels.
        index: The slice's place in the file, from 0.
        groups: The sets of functional groups that describe it in an enhanced file: its own, and the shared one.
        items: The first item of each of those groups, which is where their attributes stand.
    """

    file: File
    header: Dataset
    index: int = 0
    groups: tuple[Dataset, ...] = ()
    items: tuple[Dataset, ...] = ()

    @property
    def path(self) -> Path:
        return self.file.path

    def holder(self, tag: BaseTag) -> Dataset | None:
        """The part of the header that gives this slice's attribute."""
        return next((part for part in (*self.items, *self.groups, self.header) if tag in part), None)

    def element(self, keyword: str | int) -> DataElement | None:
        """This slice's attribute, in the type that the standard gives it. Raises anything if it has no such value."""
        tag = _tag(keyword)
        holder = self.holder(tag)
        if holder is None:
            return None
        element = holder[tag]
        standard = datadict.dictionary_VR(tag)
        if element.VR in standard:
            return element
        if "SQ" in (element.VR, standard):
            raise TypeError(keyword)
        return DataElement(element.tag, standard[:2], element.value if standard in NUMBER_TYPES else str(element.value))

    def get(self, keyword: str, default: Any = None) -> Any:
        """An attribute's value for this slice, or `default` if it is absent, empty or unreadable."""
        try:
            element = self.element(keyword)
        except Exception:  # pydicom has no one exception for a value that it cannot convert
            return default
        return default if element is None or element.is_empty else element.value

    def states(self, keyword: str) -> bool:
        """Whether the header gives this attribute a value, however malformed."""
        try:
            return (element := self.element(keyword)) is not None and not element.is_empty
        except Exception:
            return True

    def numbers(self, keyword: str) -> np.ndarray:
        """An attribute's numbers, or none if it is absent or malformed."""
        try:
            numbers = np.array(self.get(keyword, ()), float, ndmin=1)
        except (ValueError, TypeError):
            return np.empty(0)
        return numbers if np.isfinite(numbers).all() else np.empty(0)

    def number(self, keyword: str, default: float) -> float:
        numbers = self.numbers(keyword)
        return float(numbers[0]) if numbers.size else default

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.number("Rows", 0)), int(self.number("Columns", 0))

    @cached_property
    def position(self) -> np.ndarray:
        """The first pixel in LPS mm."""
        return self.numbers("ImagePositionPatient")

    @cached_property
    def directions(self) -> np.ndarray:
        """Rows: the unit steps in LPS from column to column, and from row to row."""
        return self.numbers("ImageOrientationPatient").reshape(2, 3)

    @cached_property
    def normal(self) -> np.ndarray:
        return np.cross(*self.directions)

    @property
    def rescale(self) -> tuple[float, float]:
        """Slope and intercept from stored values to grey values."""
        return self.number("RescaleSlope", 1) or 1.0, self.number("RescaleIntercept", 0)

    @property
    def image_type(self) -> list[str]:
        kinds = self.get("FrameType") or self.get("ImageType", [])
        return [str(kind).strip() for kind in (kinds if isinstance(kinds, MultiValue | list) else [kinds])]

    @property
    def is_picture(self) -> bool:
        """True for scouts, dose reports and other pictures that have no place in a volume."""
        if NOT_SLICES & set(self.image_type) or self.get("SamplesPerPixel", 1) != 1:
            return True
        return bool(self.lacks) and self.get("SOPClassUID") not in CT_CLASSES

    @cached_property
    def lacks(self) -> str | None:
        """The attribute that is missing or malformed, if the slice cannot be placed in the patient."""
        for keyword, count in PLACEMENT.items():
            if self.numbers(keyword).size != count:
                return keyword
        if self.numbers("PixelSpacing").min() <= 0:
            return "PixelSpacing"
        return "ImageOrientationPatient" if abs(np.linalg.norm(self.normal) - 1) > 0.01 else None

    @property
    def quantity(self) -> str | None:
        """What the header calls the values, if they are not attenuation."""
        rescale_type = str(self.get("RescaleType", "")).strip()
        if not (HU_TYPES.match(rescale_type) or UNSPECIFIED_TYPES.match(rescale_type)):
            return f"RescaleType {rescale_type!a}"
        kinds = [kind.upper() for kind in self.image_type]
        if maps := MAP_TYPES.intersection(kinds):
            return f"ImageType {min(maps)}"
        if kinds[:1] == ["DERIVED"] and "PERFUSION" in kinds and not rescale_type.startswith("HU"):
            return "ImageType PERFUSION"
        mappings = self.get("RealWorldValueMappingSequence", ())
        units = [
            str(code.get("CodeValue")) for item in mappings for code in item.get("MeasurementUnitsCodeSequence", ())
        ]
        if units and not ATTENUATION_UNITS.intersection(unit.lower() for unit in units):
            return f"the unit {units[0]!a}"
        return None


def frames_of(file: File, header: Dataset) -> list[Frame]:
    """The pictures in one file."""
    if "PerFrameFunctionalGroupsSequence" not in header:
        return [Frame(file, header)]
    shared = tuple(header.get("SharedFunctionalGroupsSequence") or ())
    shared_items = [item for groups in shared for item in _first_items(groups)]
    return [
        Frame(file, header, index, (own, *shared), (*_first_items(own), *shared_items))
        for index, own in enumerate(header.PerFrameFunctionalGroupsSequence)
    ]


def _first_items(groups: Dataset) -> list[Dataset]:
    return [group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.tag.is_private]


def incomplete(path: Path) -> LsrError:
    return LsrError(f"The DICOM file {path} is incomplete or damaged. Copy it again.")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame a failure on the file. pydicom has no one exception for what it cannot read."""
    try:
        yield
    except (LsrError, MemoryError):
        raise
    except Exception as error:
        raise incomplete(path) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Silence pydicom, whose complaints about a header quote the values in it."""
    logger = logging.getLogger("pydicom")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled


def masked(text: str, header: Frame | Dataset, long_numbers: bool = True) -> str:
    """Free text from a header, fit for a message: on one line, with a star for each word that may identify someone.

    Hidden are the parts of the names and IDs in the header, however they are spelled or joined, every date and, with
    `long_numbers`, every number of four digits or more.
    """
    text = unicodedata.normalize("NFKC", text)
    text = _DATE.sub("*", "".join(letter if letter.isprintable() else " " for letter in text))
    values = [header.get(keyword, "") for keyword in IDENTIFIERS]
    values += [item.get("PatientID", "") for item in header.get("OtherPatientIDsSequence", ())]
    secrets = {_plain(word) for value in values for word in _WORD.findall(unicodedata.normalize("NFKC", str(value)))}
    secrets |= _birthday(header, {_plain(word) for word in _WORD.findall(text)})

    def mask(word: re.Match[str]) -> str:
        plain = _plain(word[0])
        hidden = (long_numbers and _LONG_NUMBER.match(word[0])) or any(_reveals(plain, secret) for secret in secrets)
        return "*" if hidden else word[0]

    return _WORD.sub(mask, text).strip()


def _reveals(word: str, secret: str) -> bool:
    """Whether a word is the secret, holds it, or is its beginning, as a field that ran out of room leaves it."""
    unspaced_script = unicodedata.east_asian_width(secret[0]) == "W"
    if unspaced_script or len(secret) >= SHORTEST_INSIDE:
        return secret in word or (len(word) >= SHORTEST_INSIDE and secret.startswith(word))
    return word == secret


def _birthday(header: Frame | Dataset, words: set[str]) -> set[str]:
    """The parts of the birth date, if the words hold its day and its year, as in `12 Mar 57`."""
    born = re.fullmatch(r"(\d{4})\D?(0[1-9]|1[0-2])\D?(\d\d)", str(header.get("PatientBirthDate", "")).strip())
    if not born:
        return set()
    year, month, day = born.groups()
    if _plain(day) not in words or not {_plain(year), _plain(year[2:])} & words:
        return set()
    return {_plain(part) for part in (year[2:], month, day, calendar.month_abbr[int(month)])}


def _plain(word: str) -> str:
    """One spelling for `Müller`, `MULLER` and `Mueller`, and for `0042` and `42`."""
    letters = "".join(c for c in unicodedata.normalize("NFD", word.casefold()) if not unicodedata.combining(c))
    letters = unicodedata.normalize("NFC", letters).translate(str.maketrans({"ø": "o", "æ": "a", "ł": "l", "đ": "d"}))
    return re.sub(r"(?<=[aou])e|^0+(?=\d)", "", letters) or word
