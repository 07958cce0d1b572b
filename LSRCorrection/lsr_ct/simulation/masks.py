"""Which rays a scan measures. A measure may be a number, or a tensor `[slice, 1, 1]` with one for each slice."""

import torch

from ..tomo.geometry import Rays

Measure = float | torch.Tensor


def within_field(rays: Rays, radius_mm: Measure, device: torch.device) -> torch.Tensor:
    """The bins whose rays pass through a centred field of measurement."""
    return torch.from_numpy(abs(rays.distances_mm)).float().to(device) <= radius_mm


def within_arc(rays: Rays, share: Measure, device: torch.device, start: Measure = 0.0) -> torch.Tensor:
    """A run of views. Its length and its start are shares of all views, and it wraps around."""
    views = len(rays.angles)
    return (torch.arange(views, device=device)[:, None] - start * views) % views < share * views


def every_nth_view(rays: Rays, step: Measure, device: torch.device) -> torch.Tensor:
    return torch.arange(len(rays.angles), device=device)[:, None] % step == 0
