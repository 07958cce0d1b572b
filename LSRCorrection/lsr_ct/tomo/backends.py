"""Make the projector for a grid, a set of rays and a back end."""

import torch

from ..errors import LsrError
from .fbp import is_half_fan
from .fourier import FourierProjector
from .geometry import Grid, Rays
from .projector import ParallelProjector, Projector
from .rebinning import RebinningProjector


def make_projector(grid: Grid, rays: Rays, backend: str = "torch", device: torch.device | str = "cpu") -> Projector:
    """`backend` is `torch` or `astra`."""
    device = torch.device(device)
    parallel: type[ParallelProjector] = FourierProjector
    if backend == "astra":
        try:
            from .astra_backend import AstraFlatFan, AstraParallel
        except (ImportError, OSError) as error:
            raise LsrError(
                f"ASTRA does not load: {error}. Install astra-toolbox or use the torch projector."
            ) from error
        if rays.beam == "fan-flat":
            return AstraFlatFan(grid, rays, device)
        parallel = AstraParallel
    if rays.is_fan or is_half_fan(rays):
        return RebinningProjector(grid, rays, device, parallel)
    return parallel(grid, rays, device)
