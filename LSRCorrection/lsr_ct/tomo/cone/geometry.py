"""Where a flat panel's rows lie. Free of torch."""

from dataclasses import dataclass

import numpy as np

from ...errors import LsrError
from ..geometry import Rays, centred
from ..scan import ScanGeometry

CONE_BEAM = "cone-flat"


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
        return (centred(rows) + self.row_offset_mm / self.row_mm) * self.centre_row_mm

    def slices_mm(self, rows: int, slice_mm: float) -> np.ndarray:
        """The z of the slices that the detector covers at the axis."""
        return centred(max(1, round(rows * self.centre_row_mm / slice_mm)), slice_mm) + self.heights_mm(rows).mean()

    def fans(self, group: int = 1) -> ScanGeometry:
        """Each group of rows as if it were a slice of a fan-beam scan."""
        return ScanGeometry(self.rays, group * self.centre_row_mm, self.mu_water_per_mm)


def tilt_cosines(rays: Rays, heights_mm: np.ndarray) -> np.ndarray:
    """`[row, 1, bin]`: the cosine of each ray's angle to the source's plane."""
    slopes = heights_mm[:, None, None] * np.cos(rays.fan_angles) / rays.source_to_centre_mm
    return ((1 + slopes**2) ** -0.5).astype(np.float32)


def between(to_mm: np.ndarray, source_mm: np.ndarray, thickness_mm: float = 0.0) -> np.ndarray:
    """`[to, source]`: linear interpolation along z that repeats the ends, averaged over each target's thickness."""
    weights = np.zeros((len(to_mm), len(source_mm) + 1), np.float32)
    parts = max(1, round(thickness_mm / np.diff(source_mm).max(initial=1e-3))) if len(source_mm) > 1 else 1
    for shift_mm in centred(parts, thickness_mm / parts):
        below, beyond = np.divmod(np.interp(to_mm + shift_mm, source_mm, np.arange(len(source_mm))), 1)
        weights[np.arange(len(to_mm)), below.astype(int)] += (1 - beyond) / parts
        weights[np.arange(len(to_mm)), below.astype(int) + 1] += beyond / parts
    return weights[:, :-1]


def layer_count(z_mm: np.ndarray, detail_mm: float, radius_mm: float, rays: Rays) -> int:
    """Into how many layers of depth to cut a field, so that no ray near these slices climbs half a detail in one."""
    climb_mm = 2 * radius_mm * abs(z_mm).max() / rays.source_to_centre_mm
    return max(1, int(np.ceil(2 * climb_mm / detail_mm)))
