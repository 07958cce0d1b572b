"""The rays that cross metal."""

import torch
from torch import Tensor

from .projector import Projector


def metal_trace(mask: Tensor, projector: Projector) -> Tensor:
    """True for each ray that passes through `mask`, `[slice, row, column]`, or within about a pixel of it."""
    soft = mask.float()
    for axis in (1, 2):  # a binomial blur keeps a band-limited projector from ringing
        padded = torch.nn.functional.pad(soft, (0, 0, 1, 1) if axis == 1 else (1, 1))
        count = soft.shape[axis]
        soft = soft / 2 + (padded.narrow(axis, 0, count) + padded.narrow(axis, 2, count)) / 4
    return projector.project(soft) > 0.25 * max(projector.grid.pixel_mm)
