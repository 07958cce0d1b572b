"""Simple ways to fill the unmeasured rays of each view from its measured ones."""

from functools import cached_property

import torch
from torch import Tensor

from .geometry import Rays


def nearest_measured(measured: Tensor) -> tuple[Tensor, Tensor]:
    """For each ray, the nearest measured bin at or below it (else -1) and at or above it (else the bin count)."""
    bins = measured.shape[-1]
    index = torch.arange(bins, device=measured.device)
    below = torch.where(measured, index, -1).cummax(-1).values
    above = torch.where(measured, index, bins).flip(-1).cummin(-1).values.flip(-1)
    return below, above


class Gaps:
    """The unmeasured rays of `[slice, view, bin]` and their measured neighbours, for bridging them many times."""

    def __init__(self, measured: Tensor) -> None:
        bins = measured.shape[-1]
        self.rays = (~measured).flatten().nonzero()[:, 0]
        opens = self.rays % bins == 0
        opens[:1] = True
        opens[1:] |= self.rays.diff() > 1
        gap = opens.cumsum(0) - 1
        first, last = self.rays[opens][gap], self.rays[opens.roll(-1)][gap]
        has_below, has_above = first % bins > 0, last % bins < bins - 1
        self._below = torch.where(has_below, first - 1, torch.where(has_above, last + 1, self.rays))
        self._above = torch.where(has_above, last + 1, self._below)
        self._fraction = (self.rays - first + 1) / (last - first + 2)
        self._reachable = has_below | has_above
        self._lengths, self._shape = last - first + 2, measured.shape

    @cached_property
    def widths(self) -> Tensor:
        """For each unmeasured ray, how many bins its measured neighbours lie apart. Zero for the others."""
        return (
            self._fraction.new_zeros(self._shape)
            .flatten()
            .index_put_((self.rays,), self._lengths.float())
            .view(self._shape)
        )

    def interpolate(self, sinograms: Tensor) -> Tensor:
        flat = sinograms.flatten()
        values = torch.lerp(flat[self._below], flat[self._above], self._fraction) * self._reachable
        return flat.index_put((self.rays,), values).view_as(sinograms)


def interpolate_gaps(sinograms: Tensor, measured: Tensor) -> Tensor:
    """Interpolate linearly along the bins. A view's ends repeat their neighbour, and a view with no ray is zero."""
    return Gaps(measured.expand_as(sinograms)).interpolate(sinograms)


def taper(
    sinograms: Tensor, measured: Tensor, rays: Rays, reach: float | Tensor = 0.5, power: float | Tensor = 1.0
) -> Tensor:
    """Bridge each view, and continue it past its last measured ray as `edge * (1 - (d / (reach * edge))^2)^power`."""
    bridged = interpolate_gaps(sinograms, measured)
    below, above = nearest_measured(measured)
    place = torch.tensor(rays.distances_mm, dtype=torch.float32, device=sinograms.device)
    edge = torch.where(below < 0, above, torch.where(above < rays.bins, -1, below))
    past_mm = torch.where((edge >= 0) & (edge < rays.bins), (place - place[edge.clamp(0, rays.bins - 1)]).abs(), 0)
    return bridged * (1 - (past_mm / (reach * bridged).clamp(min=1e-3)) ** 2).clamp(min=0) ** power


def _closeness(trusted: Tensor, pitch_mm: float) -> Tensor:
    """One over the product of the distances to the trusted rays on both sides, and zero if a side has none."""
    below, above = nearest_measured(trusted)
    places = torch.arange(trusted.shape[-1], device=trusted.device)
    product = ((places - below) * (above - places)).clamp_(min=1) * pitch_mm**2
    return ((below >= 0) & (above < len(places))) / product


def interpolate_shadow(values: Tensor, trusted: Tensor, pitch_mm: tuple[float, float]) -> Tensor:
    """Interpolate `[row, view, bin]` linearly along the rows and along the bins, and favour the shorter way.

    A screw that lies across the body is bridged from above and below, and a rod along the spine from its sides.
    `pitch_mm` is that of the rows and that of the bins.
    """
    upright = trusted.transpose(0, 2).contiguous()
    along_rows = interpolate_gaps(values.transpose(0, 2).contiguous(), upright).transpose(0, 2)
    of_rows, of_bins = _closeness(upright, pitch_mm[0]).transpose(0, 2), _closeness(trusted, pitch_mm[1])
    share = of_rows / (of_rows + of_bins).clamp(min=1e-9)
    return torch.lerp(interpolate_gaps(values, trusted), along_rows, share)
