"""Classical ways to fill the unmeasured rays of a view from its measured ones.

Sinograms are `[slice, view, bin]` in mm of water, and `measured` is true for the rays to keep.
"""

import torch
from torch import Tensor

from .geometry import Rays


class Gaps:
    """The unmeasured rays and their measured neighbours, for interpolating many sinograms across the same gaps."""

    def __init__(self, measured: Tensor) -> None:
        bins = measured.shape[-1]
        self._shape = measured.shape
        self.rays = (~measured).flatten().nonzero()[:, 0]
        opens = self.rays % bins == 0
        opens[:1] = True
        opens[1:] |= self.rays.diff() > 1
        gap = opens.cumsum(0) - 1
        first = self.rays[opens][gap]
        last = self.rays[opens.roll(-1)][gap]
        has_below = first % bins > 0
        has_above = last % bins < bins - 1
        self._below = torch.where(has_below, first - 1, torch.where(has_above, last + 1, self.rays))
        self._above = torch.where(has_above, last + 1, self._below)
        self._lengths = last - first + 2
        self._fraction = (self.rays - first + 1) / self._lengths
        self._reachable = has_below | has_above

    @property
    def widths(self) -> Tensor:
        """For each unmeasured ray, how many bins its measured neighbours lie apart. Zero for the others."""
        widths = self._fraction.new_zeros(self._shape.numel())
        return widths.index_put_((self.rays,), self._lengths.float()).view(self._shape)

    def interpolate(self, sinograms: Tensor) -> Tensor:
        """See `interpolate_gaps`."""
        flat = sinograms.flatten()
        values = torch.lerp(flat[self._below], flat[self._above], self._fraction) * self._reachable
        return flat.index_put((self.rays,), values).view_as(sinograms)


def interpolate_gaps(sinograms: Tensor, measured: Tensor) -> Tensor:
    """LI(p): linear interpolation along the bins. A view's ends repeat their neighbour, and an empty view is zero.

    >>> interpolate_gaps(torch.tensor([[[1.0, 9.0, 3.0, 9.0]]]), torch.tensor([True, False, True, False]))
    tensor([[[1., 2., 3., 3.]]])
    """
    return Gaps(measured.expand_as(sinograms)).interpolate(sinograms)


def nearest_measured(measured: Tensor) -> tuple[Tensor, Tensor]:
    """For each ray, the nearest measured bin at or below it (else -1) and at or above it (else the bin count).

    >>> nearest_measured(torch.tensor([False, True, False]))
    (tensor([-1,  1,  1]), tensor([1, 1, 3]))
    """
    bins = measured.shape[-1]
    index = torch.arange(bins, device=measured.device)
    below = torch.where(measured, index, -1).cummax(-1).values
    above = torch.where(measured, index, bins).flip(-1).cummin(-1).values.flip(-1)
    return below, above


def taper(
    sinograms: Tensor, measured: Tensor, rays: Rays, reach: float | Tensor = 0.5, power: float | Tensor = 1.0
) -> Tensor:
    """Interpolate each view's gaps, and let it fall to zero past its ends as e (1 - (d / (reach e))^2)^power.

    Here e is the last measured ray's reading and d the distance from that ray, both in mm.

    >>> taper(torch.tensor([[[8.0, 0.0, 0.0]]]), torch.tensor([True, False, False]), Rays.parallel(1, 3, 2.0))
    tensor([[[8., 6., 0.]]])
    """
    filled = interpolate_gaps(sinograms, measured)
    below, above = nearest_measured(measured)
    place = torch.tensor(rays.distances_mm, dtype=torch.float32, device=sinograms.device)
    edge = torch.where(below < 0, above, torch.where(above < rays.bins, -1, below))
    past_mm = torch.where((edge >= 0) & (edge < rays.bins), (place - place[edge.clamp(0, rays.bins - 1)]).abs(), 0)
    return filled * (1 - (past_mm / (reach * filled).clamp(min=1e-3)) ** 2).clamp(min=0) ** power


def interpolate_shadow(values: Tensor, trusted: Tensor, pitch_mm: tuple[float, float]) -> Tensor:
    """Interpolate a panel's `[row, view, bin]` linearly along the rows and along the bins, and favour the shorter way.

    A screw that lies across the body is filled from above and below, and a rod along the spine from its sides.
    `pitch_mm` is that of the rows and that of the bins.
    """
    upright = trusted.transpose(0, 2).contiguous()
    along_rows = interpolate_gaps(values.transpose(0, 2).contiguous(), upright).transpose(0, 2)
    of_rows = _closeness(upright, pitch_mm[0]).transpose(0, 2)
    of_bins = _closeness(trusted, pitch_mm[1])
    share = of_rows / (of_rows + of_bins).clamp(min=1e-9)
    return torch.lerp(interpolate_gaps(values, trusted), along_rows, share)


def _closeness(trusted: Tensor, pitch_mm: float) -> Tensor:
    """One over the product of the distances to the trusted rays on both sides, and zero if a side has none."""
    below, above = nearest_measured(trusted)
    places = torch.arange(trusted.shape[-1], device=trusted.device)
    product = ((places - below) * (above - places)).clamp_(min=1) * pitch_mm**2
    return ((below >= 0) & (above < len(places))) / product
