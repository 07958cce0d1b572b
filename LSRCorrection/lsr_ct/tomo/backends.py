"""Make projectors: our own in torch, or those of the ASTRA Toolbox.

ASTRA is an optional extra, because it is GPL and has no macOS wheel.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import LsrError
from ..settings import ProjectorName
from .cone import ConeProjector
from .fbp import is_half_fan
from .fourier import FourierProjector
from .geometry import ConeGeometry, Grid, Rays
from .projector import ParallelProjector, SliceProjector
from .rebinning import RebinningProjector
from .units import attenuation

_SQUARE = 1e-4  # Sides that differ by a smaller share are a header's rounding: a twentieth of a pixel across a slice.


@dataclass(frozen=True)
class Backend:
    """Where tensors live, and whose projectors work on them."""

    device: torch.device
    name: ProjectorName = "torch"

    def projector(self, grid: Grid, rays: Rays) -> SliceProjector:
        return make_projector(grid, rays, self.name, self.device)

    def tensor(self, array: np.ndarray) -> Tensor:
        """A copy on the device."""
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def images(self, hu: np.ndarray) -> Tensor:
        """Slices in HU as attenuation relative to water, on the device."""
        return attenuation(self.tensor(hu))


def make_projector(
    grid: Grid, rays: Rays, backend: ProjectorName = "torch", device: torch.device | str = "cpu"
) -> SliceProjector:
    """The projector of parallel rays or a fan. Through 100 mm of water, the central ray reads 100:

    >>> grid = Grid.square(64, 2.0)
    >>> projector = make_projector(grid, Rays.parallel(views=90, bins=91, bin_mm=2.0))
    >>> disc = torch.from_numpy(grid.distance_mm() < 50).float()
    >>> projector.project(disc[None])[0, :, 45].mean().round()
    tensor(100.)
    """
    device = torch.device(device)
    if backend == "astra" and rays.beam == "fan-flat":
        return _AstraFlatFan(grid, rays, device)
    parallel = _AstraParallel if backend == "astra" else FourierProjector
    if rays.is_fan or is_half_fan(rays):
        return RebinningProjector(grid, rays, device, parallel)
    return parallel(grid, rays, device)


def make_cone_projector(
    grid: Grid, geometry: ConeGeometry, rows: int, device: torch.device | str = "cpu"
) -> ConeProjector:
    """The projector between a panel of that many rows and the slices that it covers at the axis."""
    if grid != Grid.square(grid.shape[0], grid.pixel_mm[0]):
        raise LsrError("A cone's projector needs a square grid. Make it with Grid.square.")
    z_mm = geometry.slices_mm(rows, geometry.slice_mm)
    return ConeProjector(grid, z_mm, geometry.slice_mm, geometry.rays, geometry.heights_mm(rows), torch.device(device))


class _Astra(SliceProjector):
    """Projects by one of ASTRA's 2D projectors. Its CUDA back projection only approximates the adjoint."""

    def _connect(self) -> None:
        try:
            import astra
        except (ImportError, OSError) as error:
            advice = "Install astra-toolbox or use the torch projector."
            raise LsrError(f"ASTRA does not load: {error}. {advice}") from error
        grid, rays = self.grid, self.rays
        if not math.isclose(*grid.pixel_mm, rel_tol=_SQUARE):
            size = " x ".join(f"{mm:.6g}" for mm in grid.pixel_mm)
            raise LsrError(f"ASTRA needs square pixels, and these are {size} mm. Use the torch projector.")
        height, width = (count * grid.pixel_mm[0] for count in grid.shape)
        volume = astra.create_vol_geom(*grid.shape, -width / 2, width / 2, -height / 2, height / 2)
        detector = rays.bin_mm, rays.bins, np.array(rays.angles)
        if rays.is_fan:
            behind_mm = rays.source_to_detector_mm - rays.source_to_centre_mm
            geometry = astra.create_proj_geom("fanflat", *detector, rays.source_to_centre_mm, behind_mm)
        else:
            geometry = astra.create_proj_geom("parallel", *detector)
        if rays.offset_mm:
            geometry = astra.geom_postalignment(geometry, rays.offset_mm / rays.bin_mm)
        kind = "cuda" if self.device.type == "cuda" else "line_fanflat" if rays.is_fan else "strip"
        handle = astra.create_projector(kind, geometry, volume)
        weakref.finalize(self, astra.projector.delete, handle)
        self._operator = astra.OpTomo(handle)

    def _project(self, images: Tensor) -> Tensor:
        return images.new_tensor(np.stack([self._operator.FP(one) for one in _arrays(images)]))

    def _adjoint(self, sinograms: Tensor) -> Tensor:
        return sinograms.new_tensor(np.stack([self._operator.BP(one) for one in _arrays(sinograms)]))


class _AstraParallel(_Astra, ParallelProjector):
    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        super().__init__(grid, rays, device)
        self._connect()


class _AstraFlatFan(_Astra, RebinningProjector):
    """ASTRA's own fan. Only the FBP is rebinned, since ASTRA has none for fans on the CPU."""

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        super().__init__(grid, rays, device, _AstraParallel)
        self._connect()


def _arrays(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().numpy()
