"""Where the pixels and the rays lie, in millimetres and in ASTRA's 2D conventions. Free of torch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..errors import LsrError

BEAMS = ("parallel", "fan-flat", "fan-curved")


def centred(count: int, step: float = 1.0) -> np.ndarray:
    """Positions of `count` samples that lie `step` apart around zero."""
    return (np.arange(count) - (count - 1) / 2) * step


def even_angles(views: int, arc_deg: float) -> tuple[float, ...]:
    """Angles in radians, evenly spread from 0 over the arc, without its end."""
    return tuple(np.linspace(0, math.radians(arc_deg), views, endpoint=False).tolist())


@dataclass(frozen=True)
class Grid:
    """Pixels centred on the isocentre. Both pairs are (row, column); row 0 is the top, where ASTRA's y is largest."""

    shape: tuple[int, int]
    pixel_mm: tuple[float, float]

    @classmethod
    def square(cls, pixels: int, pixel_mm: float) -> Grid:
        return cls((pixels, pixels), (pixel_mm, pixel_mm))

    @property
    def size_mm(self) -> tuple[float, float]:
        return self.shape[0] * self.pixel_mm[0], self.shape[1] * self.pixel_mm[1]

    def distance_mm(self, centre: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        """Each pixel's distance from a point, which is given in mm (down, right) of the grid's middle."""
        down, right = (centred(n, mm) - at for n, mm, at in zip(self.shape, self.pixel_mm, centre, strict=True))
        return np.hypot(down[:, None], right).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Rays:
    """The rays of one slice.

    At angle a the detector runs along (cos a, sin a) and a fan's source lies at (sin a, -cos a) times its distance.

    Attributes:
        beam: One of `BEAMS`. A curved detector is an arc around the source.
        angles: Each view's angle in radians, in any order.
        bins: Detector elements in a view.
        bin_mm: Their pitch at the detector.
        offset_mm: How far the detector's middle lies from the central ray, toward higher bins.
    """

    beam: str = "parallel"
    angles: tuple[float, ...]
    bins: int
    bin_mm: float
    offset_mm: float = 0.0
    source_to_centre_mm: float = 0.0
    source_to_detector_mm: float = 0.0

    def __post_init__(self) -> None:
        if self.beam not in BEAMS:
            raise LsrError(f"There is no beam {self.beam!r}. Choose one of {', '.join(BEAMS)}.")
        if not self.angles or self.bins < 2 or not self.bin_mm > 0:
            raise LsrError("The geometry has no rays. Give at least one view, two bins and a bin size above zero.")
        if self.is_fan and not 0 < self.source_to_centre_mm <= self.source_to_detector_mm:
            raise LsrError("A fan needs 0 < source_to_centre_mm <= source_to_detector_mm. Correct the geometry.")

    @classmethod
    def parallel(cls, views: int, bins: int, bin_mm: float) -> Rays:
        """Parallel rays evenly spread over half a turn."""
        return cls(angles=even_angles(views, 180), bins=bins, bin_mm=bin_mm)

    @property
    def is_fan(self) -> bool:
        return self.beam != "parallel"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.angles), self.bins

    @property
    def centre_bin_mm(self) -> float:
        """The pitch of the rays at the isocentre."""
        return self.bin_mm * self.source_to_centre_mm / self.source_to_detector_mm if self.is_fan else self.bin_mm

    @property
    def detector_mm(self) -> np.ndarray:
        """Each bin's place on the detector, from the central ray."""
        return centred(self.bins, self.bin_mm) + self.offset_mm

    @property
    def fan_angles(self) -> np.ndarray:
        """Each bin's angle to the central ray. Its ray is the parallel ray at the view's angle minus this."""
        if not self.is_fan:
            return np.zeros(self.bins)
        ratio = self.detector_mm / self.source_to_detector_mm
        return np.arctan(ratio) if self.beam == "fan-flat" else ratio

    @property
    def distances_mm(self) -> np.ndarray:
        """Each bin's signed distance from the isocentre."""
        return self.source_to_centre_mm * np.sin(self.fan_angles) if self.is_fan else self.detector_mm
