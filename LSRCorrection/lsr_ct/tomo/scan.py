"""What must be known of a scanner to read its sinograms."""

from dataclasses import dataclass

from .geometry import Rays


@dataclass(frozen=True)
class ScanGeometry:
    """The rays of every slice, the distance between slices, and what turns line integrals into HU."""

    rays: Rays
    slice_mm: float
    mu_water_per_mm: float
