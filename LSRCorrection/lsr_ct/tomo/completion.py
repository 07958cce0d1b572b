"""The rays that a full scan would have had, around those that a scan really has."""

from __future__ import annotations

import dataclasses

import numpy as np
from torch import Tensor

from .fbp import TURN, Sweep, is_half_fan
from .geometry import Rays


class Completion:
    """Adds bins beside a detector that is too narrow, and views to a sweep that is too short or too sparse.

    The scan's own views come first.

    Args:
        reach_mm: How far from the isocentre the rays must reach.
        step: The widest angle between views that counts as dense.
    """

    def __init__(self, scanned: Rays, reach_mm: float, step: float) -> None:
        before, after = _missing_bins(scanned, reach_mm)
        self.added_bins = before, after
        self._window = slice(None), slice(len(scanned.angles)), slice(before, before + scanned.bins)
        self.rays = dataclasses.replace(
            scanned,
            angles=(*scanned.angles, *_missing_angles(scanned, step)),
            bins=before + scanned.bins + after,
            offset_mm=scanned.offset_mm + (after - before) / 2 * scanned.bin_mm,
        )

    def widen(self, sinograms: Tensor) -> Tensor:
        """The scan's sinograms among the full rays, with zero for the others."""
        wide = sinograms.new_zeros(len(sinograms), *self.rays.shape)
        wide[self._window] = sinograms
        return wide

    def scanned(self, sinograms: Tensor) -> Tensor:
        return sinograms[self._window]


def _missing_bins(rays: Rays, reach_mm: float) -> tuple[int, int]:
    place_mm = reach_mm
    if rays.is_fan:
        angle = np.arcsin(min(reach_mm / rays.source_to_centre_mm, 0.7))
        place_mm = rays.source_to_detector_mm * (np.tan(angle) if rays.beam == "fan-flat" else angle)
    before, after = (
        max(0, int(np.ceil((place_mm - end) / rays.bin_mm))) for end in rays.detector_mm[[0, -1]] * [-1, 1]
    )
    if is_half_fan(rays):  # the short side's lines are measured from the opposite view
        return (0, after) if rays.offset_mm > 0 else (before, 0)
    return before, after


def _missing_angles(rays: Rays, step: float) -> list[float]:
    period = TURN if rays.is_fan else np.pi
    sweep = Sweep.of(rays, period)
    ends = np.append(sweep.angles, sweep.angles[0] + period)
    is_short_scan = (
        rays.is_fan and not sweep.closed and sweep.arc >= np.pi + 2 * abs(rays.fan_angles).max() - sweep.step
    )
    gaps = list(zip(ends[:-1], np.diff(ends), strict=True))[: -1 if is_short_scan else None]
    spacing = min(step, sweep.step)
    return [
        start + gap * part / round(gap / spacing)
        for start, gap in gaps
        if gap > 1.9 * step
        for part in range(1, round(gap / spacing))
    ]
