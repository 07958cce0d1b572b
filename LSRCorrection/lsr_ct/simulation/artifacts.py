"""Add metal artifacts to a real slice: slice + FBP(reading with the implant - reading without it).

Only the change is reconstructed, so the slice keeps its own noise and kernel. The back projection interpolates
linearly and is sampled at the pixels' centres, as a scanner's is, so that fine streaks alias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from ..tomo.backends import make_projector
from ..tomo.fbp import ramp_filter
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.resampling import dilate
from .exposure import Exposure, split_tissue
from .hardware import Part

TISSUE_GRID = Grid.square(256, 2.0)
"""Tissue only sets how hard and how dim the beam is, so coarse pixels serve."""
RAYS_PER_BIN = 3
_TISSUE_VIEWS = 240
_SUBPIXELS = 4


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


def chords(parts: Sequence[Part], angles: Tensor, bins: int, bin_mm: float) -> Tensor:
    """`[view, bin]`: the exact length in mm of parallel rays inside polygons, weighted by their densities.

    Along the detector that length is piecewise linear, and bends where a ray meets a corner. So it is the double
    running sum of each edge's change of slope.
    """
    bends = torch.zeros(len(angles), bins + 2, dtype=torch.float64)
    for part in parts:
        corners = torch.from_numpy(part.outline.copy()) * torch.polar(torch.ones_like(angles), angles + 1e-4)[:, None]
        edges = corners.roll(-1, 1) - corners
        area = (corners.conj() * edges).imag[0].sum()
        slopes = edges.imag / edges.real
        change = (slopes.roll(1, 1) - slopes) * area.sign() * part.density * bin_mm
        place = corners.real / bin_mm + (bins - 1) / 2
        below = place.floor().clamp(0, bins)
        bends.scatter_add_(1, below.long() + 1, change * (place - below))
        bends.scatter_add_(1, below.long(), change * (1 - place + below))
    return bends.cumsum_(1).cumsum_(1).roll(1, 1)[:, :bins].float().clamp_(min=0)


def metal_share(parts: Sequence[Part], grid: Grid) -> Tensor:
    """`[row, column]`: the share of each pixel that the parts cover."""
    rows, columns = (_SUBPIXELS * count for count in grid.shape)
    picture = Image.new("L", (columns, rows))
    for part in parts:
        corners = part.outline * _SUBPIXELS / grid.pixel_mm[0] + complex(columns, rows) / 2
        ImageDraw.Draw(picture).polygon([(z.real, z.imag) for z in corners], 255 * (part.density > 0))
    return torch.tensor(np.asarray(picture.reduce(_SUBPIXELS))) / 255


class ArtifactScanner:
    """Finds what implants add to slices on a square grid, in a parallel scan of so many views over half a turn."""

    def __init__(self, grid: Grid, views: int) -> None:
        size, pixel_mm = grid.shape[0], grid.pixel_mm[0]
        self._grid = grid
        # Twice as fine, and with a pixel at each of the grid's centres.
        fine = Grid.square(2 * size - 1, pixel_mm / 2)
        step_mm = max(pixel_mm / 2, 0.25)
        self._fine = make_projector(fine, Rays.parallel(views, int(np.hypot(*grid.size_mm) / step_mm), step_mm))
        self._coarse = make_projector(TISSUE_GRID, Rays.parallel(_TISSUE_VIEWS, 364, TISSUE_GRID.pixel_mm[0]))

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
        for name, amounts in split_tissue(tissues.clamp(0, 3.5)).items():
            coarse = self._coarse.project(amounts).clamp_(min=0)
            closed = torch.cat([coarse, coarse[:, :1].flip(2)], 1).transpose(1, 2)
            views = functional.interpolate(closed, len(self._fine.rays.angles) + 1, mode="linear", align_corners=True)
            paths[name] = _interpolated(views[..., :-1].transpose(1, 2), self._coarse.rays.detector_mm, detector_mm)
        return paths

    def _change(
        self, tissue_mm: dict[str, Tensor], parts: Sequence[Part], protocol: Protocol, random: np.random.Generator
    ) -> Tensor:
        """What the implant adds to each reading, in mm of water."""
        exposure, (_, views, bins) = protocol.exposure, tissue_mm["water"].shape
        angles = torch.tensor(self._fine.rays.angles, dtype=torch.float64)
        metal_mm = {
            material: chords(
                [part for part in parts if part.material == material],
                angles,
                RAYS_PER_BIN * bins,
                protocol.bin_mm / RAYS_PER_BIN,
            ).view(views, bins, RAYS_PER_BIN)
            for material in sorted({part.material for part in parts})
        }
        displaced_mm = torch.stack(list(metal_mm.values())).sum(0)
        trace = displaced_mm.sum(2) > 1e-3
        paths_mm = {name: path[:, trace, None].expand(-1, -1, RAYS_PER_BIN) for name, path in tissue_mm.items()}
        paths_mm["water"] = (paths_mm["water"] - displaced_mm[trace]).clamp_(min=0)
        paths_mm |= {name: path[trace] for name, path in metal_mm.items()}

        clean = exposure.transmission(tissue_mm)
        spoiled = clean.clone()
        spoiled[:, trace] = torch.lerp(clean[:, trace], exposure.transmission(paths_mm).mean(2), protocol.filled)
        # The slice has the noise of the rays without metal already.
        noise = torch.from_numpy(random.standard_normal((views, bins), np.float32))
        noise = noise * (1 - spoiled / clean).clamp_(min=0).sqrt_() * dilate(trace)
        return exposure.detect(spoiled, noise) - exposure.detect(clean, torch.zeros(()))


def _interpolated(views: Tensor, from_mm: np.ndarray, to_mm: np.ndarray) -> Tensor:
    """Linear interpolation along the last axis."""
    places = torch.from_numpy(np.interp(to_mm, from_mm, np.arange(len(from_mm))))
    below = places.long().clamp(max=len(from_mm) - 2)
    return torch.lerp(views[..., below], views[..., below + 1], (places - below).float())
