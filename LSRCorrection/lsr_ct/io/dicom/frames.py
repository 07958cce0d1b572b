"""One slice's header, whether it has a file of its own or is a frame of an enhanced file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, datadict, uid
from pydicom.multival import MultiValue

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

    def element(self, keyword: str | int) -> DataElement | None:
        """This slice's attribute, in the type that the standard gives it. Raises anything if it has no such value."""
        holder = next((part for part in (*self.items, *self.groups, self.header) if keyword in part), None)
        if holder is None:
            return None
        element = holder[keyword]
        standard = datadict.dictionary_VR(keyword)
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

    @property
    def normal(self) -> np.ndarray:
        return np.cross(*self.numbers("ImageOrientationPatient").reshape(2, 3))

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

    @property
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
        derived_perfusion = kinds[:1] == ["DERIVED"] and "PERFUSION" in kinds and not rescale_type.startswith("HU")
        if maps := MAP_TYPES.intersection(kinds):
            return f"ImageType {min(maps)}"
        if derived_perfusion:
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
