"""Interpolate across a shadow on the panel."""

import torch
from torch import Tensor

from ..inpainting import bridge, nearest_measured


def _closeness(trusted: Tensor, pitch_mm: float) -> Tensor:
    """One over the product of the distances to the trusted rays on both sides, and zero if a side has none."""
    below, above = nearest_measured(trusted)
    places = torch.arange(trusted.shape[-1], device=trusted.device)
    product = ((places - below) * (above - places)).clamp_(min=1) * pitch_mm**2
    return ((below >= 0) & (above < len(places))) / product


def bridge_shadow(values: Tensor, trusted: Tensor, pitch_mm: tuple[float, float]) -> Tensor:
    """Interpolate `[row, view, bin]` linearly along the rows and along the bins, and favour the shorter way.

    A screw that lies across the body is bridged from above and below, and a rod along the spine from its sides.
    `pitch_mm` is that of the rows and that of the bins.
    """
    upright = trusted.transpose(0, 2).contiguous()
    along_rows = bridge(values.transpose(0, 2).contiguous(), upright).transpose(0, 2)
    of_rows, of_bins = _closeness(upright, pitch_mm[0]).transpose(0, 2), _closeness(trusted, pitch_mm[1])
    share = of_rows / (of_rows + of_bins).clamp(min=1e-9)
    return torch.lerp(bridge(values, trusted), along_rows, share)
