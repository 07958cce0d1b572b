"""Projection by the ASTRA Toolbox, which is an optional extra because it is GPL and has no macOS wheel."""

import math

import astra
import numpy as np
import torch
from torch import Tensor

from ..errors import LsrError
from .geometry import Grid, Rays
from .projector import ParallelProjector
from .rebinning import RebinningProjector

SQUARE = 1e-4  # Sides that differ by less are a header's rounding: a twentieth of a pixel across a slice.


class _Operator:
    """One of ASTRA's 2D projectors. Its CUDA back projection only approximates the adjoint."""

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        if not math.isclose(*grid.pixel_mm, rel_tol=SQUARE):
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
        kind = "cuda" if device.type == "cuda" else "line_fanflat" if rays.is_fan else "strip"
        self._projector = astra.create_projector(kind, geometry, volume)
        self._operator = astra.OpTomo(self._projector)

    def __del__(self) -> None:
        if hasattr(self, "_projector") and astra is not None:
            astra.projector.delete(self._projector)

    def apply(self, tensor: Tensor, *, transposed: bool = False) -> Tensor:
        operator = self._operator.BP if transposed else self._operator.FP
        slices = [operator(np.ascontiguousarray(one)) for one in tensor.detach().cpu().numpy()]
        return torch.from_numpy(np.stack(slices)).to(tensor.device)


class AstraParallel(ParallelProjector):
    """Parallel rays."""

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        super().__init__(grid, rays, device)
        self._operator = _Operator(grid, rays, device)

    def _project(self, images: Tensor) -> Tensor:
        return self._operator.apply(images)

    def _adjoint(self, sinograms: Tensor) -> Tensor:
        return self._operator.apply(sinograms, transposed=True)


class AstraFlatFan(RebinningProjector):
    """ASTRA's own fan. Only the FBP is rebinned, since ASTRA has none for fans on the CPU."""

    def __init__(self, grid: Grid, rays: Rays, device: torch.device) -> None:
        super().__init__(grid, rays, device, AstraParallel)
        self._operator = _Operator(grid, rays, device)

    def _project(self, images: Tensor) -> Tensor:
        return self._operator.apply(images)

    def _adjoint(self, sinograms: Tensor) -> Tensor:
        return self._operator.apply(sinograms, transposed=True)
