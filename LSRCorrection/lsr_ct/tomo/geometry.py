"""Where the pixels and the rays lie, in millimetres and in ASTRA's 2D conventions. Free of torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ..errors import LsrError
from ..settings import SINOGRAM_FOV_MM, check_size

Beam = Literal["parallel", "fan-flat", "fan-curved"]
BEAMS: tuple[Beam, ...] = get_args(Beam)
CONE_BEAM = "cone-flat"


def centred(count: int, step: float = 1.0) -> np.ndarray:
    """Positions of `count` samples that lie `step` apart around zero.

    >>> centred(4, 2.0)
    array([-3., -1.,  1.,  3.])
    """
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


def output_grid(size: int, fov_mm: float | None) -> Grid:
    """The grid on which measured rays are reconstructed."""
    check_size(size)
    return Grid.square(size, (fov_mm or SINOGRAM_FOV_MM) / size)


def bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """The smallest box that holds a mask that is not empty, with a margin as far as the array has room for one.

    >>> bounding_box(np.arange(9) == 1, margin=2)
    (slice(0, 4, None),)
    """
    box = []
    for axis, count in enumerate(mask.shape):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        first, last = np.flatnonzero(mask.any(others))[[0, -1]].tolist()
        box.append(slice(max(first - margin, 0), min(last + 1 + margin, count)))
    return tuple(box)


@dataclass(frozen=True, kw_only=True)
class Rays:
    """The rays of one slice.

    At angle a the detector runs along (cos a, sin a) and a fan's source lies at (sin a, -cos a) times its distance.

    Attributes:
        beam: A curved detector is an arc around the source.
        angles: Each view's angle in radians, in any order.
        bins: Detector elements in a view.
        bin_mm: Their pitch at the detector.
        offset_mm: How far the detector's middle lies from the central ray, toward higher bins.
    """

    beam: Beam = "parallel"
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


@dataclass(frozen=True)
class ScanGeometry:
    """The rays of every slice, the distance between slices, and what turns line integrals into HU."""

    rays: Rays
    slice_mm: float
    mu_water_per_mm: float


@dataclass(frozen=True, kw_only=True)
class ConeGeometry:
    """A circular cone-beam scan.

    Attributes:
        rays: The flat fan in the source's plane.
        row_mm: The pitch of the rows at the detector. Rows ascend along z.
        row_offset_mm: How far the detector's middle lies from the source's plane, toward higher rows.
        slice_mm: The distance between the slices to reconstruct.
    """

    rays: Rays
    row_mm: float
    row_offset_mm: float = 0.0
    slice_mm: float
    mu_water_per_mm: float

    def __post_init__(self) -> None:
        if self.rays.beam != "fan-flat":
            raise LsrError(f"A cone's rows are flat fans, not {self.rays.beam!r}. Give rays of the beam 'fan-flat'.")
        if not (self.row_mm > 0 and self.slice_mm > 0):
            raise LsrError("The rows or the slices have no thickness. Give row_mm and slice_mm above zero.")

    @property
    def centre_row_mm(self) -> float:
        """The pitch of the rows at the axis."""
        return self.row_mm * self.rays.source_to_centre_mm / self.rays.source_to_detector_mm

    def heights_mm(self, rows: int) -> np.ndarray:
        """Where each row's rays pass the axis, from the source's plane."""
        return (centred(rows) + self.row_offset_mm / self.row_mm) * self.centre_row_mm

    def slice_count(self, rows: int, slice_mm: float) -> int:
        """How many slices the detector covers at the axis."""
        return max(1, round(rows * self.centre_row_mm / slice_mm))

    def slices_mm(self, rows: int, slice_mm: float) -> np.ndarray:
        """The z of those slices."""
        return centred(self.slice_count(rows, slice_mm), slice_mm) + self.heights_mm(rows).mean()

    def fans(self, group: int = 1) -> ScanGeometry:
        """Each group of rows as if it were a slice of a fan-beam scan."""
        return ScanGeometry(self.rays, group * self.centre_row_mm, self.mu_water_per_mm)


def tilt_cosines(rays: Rays, heights_mm: np.ndarray) -> np.ndarray:
    """`[row, 1, bin]`: the cosine of each ray's angle to the source's plane."""
    slopes = heights_mm[:, None, None] * np.cos(rays.fan_angles) / rays.source_to_centre_mm
    return ((1 + slopes**2) ** -0.5).astype(np.float32)


def z_interpolation(to_mm: np.ndarray, source_mm: np.ndarray, thickness_mm: float = 0.0) -> np.ndarray:
    """`[to, source]`: linear interpolation along z that repeats the ends, averaged over each target's thickness.

    >>> z_interpolation(np.array([0.5, 9.0]), np.array([0.0, 2.0])).tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """
    weights = np.zeros((len(to_mm), len(source_mm) + 1), np.float32)
    parts = max(1, round(thickness_mm / np.diff(source_mm).max(initial=1e-3))) if len(source_mm) > 1 else 1
    for shift_mm in centred(parts, thickness_mm / parts):
        below, beyond = np.divmod(np.interp(to_mm + shift_mm, source_mm, np.arange(len(source_mm))), 1)
        weights[np.arange(len(to_mm)), below.astype(int)] += (1 - beyond) / parts
        weights[np.arange(len(to_mm)), below.astype(int) + 1] += beyond / parts
    return weights[:, :-1]
