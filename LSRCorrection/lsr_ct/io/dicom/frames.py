"""One slice's header, whether it has a file of its own or is a frame of an enhanced file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

NOT_SLICES = {"LOCALIZER", "SCREEN SAVE", "DOSE_INFO", "LSR_GENERATED"}


@dataclass(frozen=True, eq=False)
class Frame:
    """A slice.

    Attributes:
        header: The file's header, without the pixels.
        index: The slice's place in the file, from 0.
        groups: The functional groups that describe it in an enhanced file, its own before the shared ones.
    """

    path: Path
    header: Dataset
    index: int = 0
    groups: tuple[Dataset, ...] = ()

    def get(self, keyword: str, default: Any = None) -> Any:
        """An attribute's value for this slice, or `default` if it is absent or empty."""
        for holder in (*self.groups, self.header):
            if keyword in holder and not holder[keyword].is_empty:
                return holder[keyword].value
        return default

    def numbers(self, keyword: str) -> np.ndarray:
        """An attribute's numbers, or none if it is absent or malformed."""
        try:
            numbers = np.array(self.get(keyword, ()), float, ndmin=1)
        except (ValueError, TypeError):
            return np.empty(0)
        return numbers if np.isfinite(numbers).all() else np.empty(0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.header.Rows, self.header.Columns

    @property
    def rescale(self) -> tuple[float, float]:
        """Slope and intercept from stored values to grey values."""
        return float(self.get("RescaleSlope", 1)) or 1.0, float(self.get("RescaleIntercept", 0))

    @property
    def is_slice(self) -> bool:
        """False for scouts, dose reports and other pictures that have no place in a volume."""
        kinds = {*self.get("ImageType", ()), *self.get("FrameType", ())}
        counts = [self.numbers(key).size for key in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
        return not kinds & NOT_SLICES and counts == [3, 6, 2] and self.get("SamplesPerPixel", 1) == 1


def frames_of(path: Path, header: Dataset) -> list[Frame]:
    """The pictures in one file."""
    if "PerFrameFunctionalGroupsSequence" not in header:
        return [Frame(path, header)]
    shared = [item for groups in header.get("SharedFunctionalGroupsSequence", ()) for item in _items(groups)]
    own = header.PerFrameFunctionalGroupsSequence
    return [Frame(path, header, index, (*_items(groups), *shared)) for index, groups in enumerate(own)]


def _items(groups: Dataset) -> list[Dataset]:
    return [group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.tag.is_private]
