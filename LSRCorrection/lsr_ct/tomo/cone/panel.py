"""Measured projections, checked and read a few views at a time."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...errors import LsrError
from ..geometry import Rays
from ..measurement import Measurement
from .geometry import ConeGeometry

_RAYS_AT_ONCE = 1 << 21
_MOST_VIEWS = 12
_MOST_BYTES = 1 << 27


def scratch(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros. Large ones lie in a temporary file that has no name and goes with the array."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MOST_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        # Written out, since a full disk would otherwise end the process when a page is first used.
        for _ in range(shape[0]):
            file.write(np.zeros(shape[1:], dtype).data)
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


class Panel(Measurement):
    """Projections `[row, view, bin]`, which may be mapped from a file. Rays are read from `values` and `measured`."""

    def __init__(self, projections: np.ndarray, measured: np.ndarray | None, cone: ConeGeometry) -> None:
        if projections.ndim != 3 or projections.shape[1:] != cone.rays.shape:
            views, bins = cone.rays.shape
            raise LsrError(
                f"The projections have the shape {projections.shape}. The geometry needs (rows, {views}, {bins})."
            )
        super().__init__(projections, measured, cone.fans())
        self.cone, self.heights_mm = cone, cone.heights_mm(len(self))

    def blocks(self, rays: Rays) -> Iterator[slice]:
        """The views of `rays` in blocks that fit in memory. None holds both scanned and added views."""
        step, scanned = int(np.clip(_RAYS_AT_ONCE // (len(self) * rays.bins), 2, _MOST_VIEWS)), self.values.shape[1]
        for first, end in ((0, scanned), (scanned, len(rays.angles))):
            yield from (slice(start, min(start + step, end)) for start in range(first, end, step))

    def views(self, views: slice, device: torch.device, values: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Every row of these views in mm of water, with zero for the unmeasured rays, and the measured ones.

        `values` is a changed copy to read from.
        """
        known = torch.from_numpy(self.measured[:, views] != 0).to(device)
        block = torch.from_numpy(np.array((self.values if values is None else values)[:, views], np.float32))
        return block.to(device).div_(self.cone.mu_water_per_mm).masked_fill_(~known, 0), known

    def copy(self) -> np.ndarray:
        """The values, to be changed. Double precision is kept, so that no measured ray loses a bit."""
        copy = scratch(self.values.shape, np.float64 if self.values.dtype.itemsize > 4 else np.float32)
        copy[:] = self.values
        return copy

    def write(self, into: np.ndarray, place: tuple[slice, slice], rays: Tensor, where: Tensor) -> None:
        """Write some rays of the rows and views `place`, in mm of water, into a copy of the values."""
        np.copyto(into[place], (rays * self.cone.mu_water_per_mm).cpu().numpy(), where=where.cpu().numpy())
