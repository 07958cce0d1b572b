"""Add metal artifacts to a real slice: slice + FBP(reading with the implant - reading without it).

Only the change is reconstructed, so the slice keeps its own noise and kernel. The back projection interpolates
linearly and is sampled at the pixels' centres, as a scanner's is, so that fine streaks alias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.backends import make_projector
from ..tomo.fbp import ramp_filter
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.resampling import dilate
from .exposure import Exposure
from .hardware import Part
from .implants import metal_paths
from .scanner import tissue_paths, transmit

TISSUE_GRID = Grid.square(256, 2.0)
"""Tissue only sets how hard and how dim the beam is, so coarse pixels serve."""
TISSUE_RAYS = Rays.parallel(240, 364, TISSUE_GRID.pixel_mm[0])


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How a slice is scanned and reconstructed.

    Attributes:
        bin_mm: The pitch of the rays.
        sharpening: The kernel is Shepp and Logan's, with this share of the second difference taken off.
        filled: The share of the slice's thickness that the implant reaches into, where it ends inside the slice.
    """

    exposure: Exposure
    bin_mm: float = 0.7
    sharpening: float = 0.0
    filled: float = 1.0


class ArtifactScanner:
    """Finds what implants add to slices on a square grid, in a parallel scan of so many views over half a turn."""

    def __init__(self, grid: Grid, views: int) -> None:
        size, pixel_mm = grid.shape[0], grid.pixel_mm[0]
        self._grid = grid
        # Twice as fine, and with a pixel at each of the grid's centres.
        fine = Grid.square(2 * size - 1, pixel_mm / 2)
        step_mm = max(pixel_mm / 2, 0.25)
        self._fine = make_projector(fine, Rays.parallel(views, int(np.hypot(*grid.size_mm) / step_mm), step_mm))
        self._coarse = make_projector(TISSUE_GRID, TISSUE_RAYS)

    def artifacts(
        self, tissues: Tensor, parts: Sequence[Part], protocol: Protocol, random: np.random.Generator
    ) -> Tensor:
        """The implant and its artifacts `[slice, row, column]`, relative to water, all with the same photon noise.

        Args:
            tissues: The whole patient on `TISSUE_GRID`, which shares the grid's centre.
        """
        reach_mm = max(np.hypot(*self._grid.size_mm) / 2, *(abs(part.outline).max() for part in parts))
        detector_mm = centred(2 * int(reach_mm / protocol.bin_mm) + 16, protocol.bin_mm)
        change = self._change(self._tissue_paths(tissues, detector_mm), parts, protocol, random)
        filtered = ramp_filter(change, protocol.bin_mm, "shepp-logan")
        filtered[..., 1:-1] -= protocol.sharpening * filtered.diff(2)
        views = _interpolated(filtered, detector_mm, self._fine.rays.detector_mm)
        return self._fine.back_project(views)[:, ::2, ::2]

    def _tissue_paths(self, tissues: Tensor, detector_mm: np.ndarray) -> dict[str, Tensor]:
        paths = {}
        for name, coarse in tissue_paths(tissues.clamp(0, 3.5), self._coarse).items():
            closed = torch.cat([coarse, coarse[:, :1].flip(2)], 1).transpose(1, 2)
            views = functional.interpolate(closed, len(self._fine.rays.angles) + 1, mode="linear", align_corners=True)
            paths[name] = _interpolated(views[..., :-1].transpose(1, 2), self._coarse.rays.detector_mm, detector_mm)
        return paths

    def _change(
        self, tissue_mm: dict[str, Tensor], parts: Sequence[Part], protocol: Protocol, random: np.random.Generator
    ) -> Tensor:
        """What the implant adds to each reading, in mm of water."""
        exposure = protocol.exposure
        rays = Rays(angles=self._fine.rays.angles, bins=tissue_mm["water"].shape[-1], bin_mm=protocol.bin_mm)
        clean, with_metal, trace = transmit(exposure, tissue_mm, metal_paths(parts, rays))
        spoiled = torch.lerp(clean, with_metal, protocol.filled)
        # The slice has the noise of the rays without metal already.
        noise = torch.from_numpy(random.standard_normal(rays.shape, np.float32))
        noise = noise * (1 - spoiled / clean).clamp_(min=0).sqrt_() * dilate(trace)
        return exposure.detect(spoiled, noise) - exposure.detect(clean, torch.zeros(()))


def _interpolated(views: Tensor, from_mm: np.ndarray, to_mm: np.ndarray) -> Tensor:
    """Linear interpolation along the last axis."""
    places = torch.from_numpy(np.interp(to_mm, from_mm, np.arange(len(from_mm))))
    below = places.long().clamp(max=len(from_mm) - 2)
    return torch.lerp(views[..., below], views[..., below + 1], (places - below).float())
