"""Measured sinograms and cone-beam projections, checked and read a few slices or views at a time."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..errors import LsrError
from .fbp import is_half_fan
from .geometry import ConeGeometry, Rays, ScanGeometry
from .units import line_integrals, water_mm

_DARKEST_RAY = 30.0  # no detector sees a beam weakened by more than e^30
_LEAST_MEAN = -0.1  # noise and a drifting gain make air read a little below zero, and no more
_SOLID_MM = 4.0  # of water; air, noise and clothing read less
_CUT_VIEWS = 0.05  # the share of views that must end inside the patient; a cable or a couch's corner reaches fewer
_STEP_SHARE = 0.7  # the last ray through a round object reads at most half of what the third before it does
_SAMPLED_SLICES = 8
_RAYS_AT_ONCE, _MOST_VIEWS = 1 << 21, 12  # in a block of a panel's views, so that its temporaries stay small
_MOST_BYTES = 1 << 27  # of a working copy in memory


def check_rays(values: np.ndarray, measured: np.ndarray) -> None:
    """Refuse what cannot be line integrals."""
    values = values[measured]
    if not values.size:
        raise LsrError("A slice has no measured ray. The mask must be true for the rays to keep.")
    if not np.isfinite(values).all():
        raise LsrError("Measured rays are infinite or not a number. Mark them as unmeasured in the mask.")
    if np.percentile(values[:: max(1, values.size // 10000)], 75) > _DARKEST_RAY or values.mean() < _LEAST_MEAN:
        raise LsrError(
            f"Values from {values.min():.3g} to {values.max():.3g} are not line integrals. "
            "Give -log(I / I0), with no unit."
        )


def _without_padding(values: np.ndarray, geometry: ScanGeometry) -> np.ndarray:
    """Which bins were measured. Outer ones that read zero in every view are padding, if the patient ends in a step."""
    sample = np.asarray(values[:: max(1, len(values) // _SAMPLED_SLICES)])
    filled = np.flatnonzero((sample != 0).any((0, 1)))
    measured = np.ones(values.shape[2], bool)
    if len(filled) < 8:
        return measured
    for end, within, padding in ((0, 3, slice(filled[0])), (-1, -4, slice(filled[-1] + 1, None))):
        last = sample[..., filled[end]]
        steps = (last > _SOLID_MM * geometry.mu_water_per_mm) & (last > _STEP_SHARE * sample[..., filled[within]])
        if steps.mean(1).max() > _CUT_VIEWS and not any(one[:, padding].any() for one in values):
            measured[padding] = False
    return measured


class Measurement:
    """`[slice, view, bin]` of line integrals, which may be mapped from a file, and which of them to trust.

    Attributes:
        used: `[view, bin]`, true for the rays that any slice measured.
        truncated: Whether the patient reaches past the measured rays.
        radius_mm: How far from the isocentre the measured rays meet anything.
    """

    def __init__(self, sinogram: np.ndarray, measured: np.ndarray | None, geometry: ScanGeometry) -> None:
        self.values = sinogram[None] if sinogram.ndim == 2 else sinogram
        self.geometry = geometry
        shape = geometry.rays.shape
        if self.values.ndim != 3 or self.values.shape[1:] != shape or not len(self.values):
            raise LsrError(
                f"The sinogram has the shape {sinogram.shape}. The geometry needs (slices, {shape[0]}, {shape[1]})."
            )
        if measured is not None and measured.shape not in (self.values.shape, shape, (1, *shape)):
            raise LsrError(f"The mask has the shape {measured.shape}. Give it the sinogram's, {self.values.shape}.")
        self.measured = np.broadcast_to(
            _without_padding(self.values, geometry) if measured is None else measured, self.values.shape
        )
        self.used = np.zeros(shape, bool)
        solid = np.zeros(shape[1], bool)
        cut = 0.0
        for values, mask in zip(self.values, self.measured, strict=True):
            known = mask != 0
            check_rays(values, known)
            thick = known & (values > _SOLID_MM * geometry.mu_water_per_mm)
            self.used |= known
            solid |= thick.any(0)
            views = np.flatnonzero(known.any(1))
            ends = thick[views, known[views].argmax(1)], thick[views, -1 - known[views, ::-1].argmax(1)]
            cut = max(cut, *(end.mean() for end in self._outer(ends)))
        self.positions_mm = np.arange(len(self.values)) * geometry.slice_mm
        self.truncated = cut > _CUT_VIEWS
        self.radius_mm = float(abs(geometry.rays.distances_mm[solid]).max(initial=geometry.rays.centre_bin_mm * 8))

    def _outer(self, ends: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
        """The short side of an offset detector ends inside the patient by design."""
        rays = self.geometry.rays
        return (ends[rays.offset_mm > 0],) if is_half_fan(rays) else ends

    def __len__(self) -> int:
        return len(self.values)

    def read(self, indices: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """These slices in mm of water with zero for the unmeasured rays, and the measured ones."""
        return self._read(self.values[indices], self.measured[indices], device)

    def _read(self, values: np.ndarray, measured: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        known = torch.from_numpy(measured != 0).to(device)
        rays = torch.from_numpy(np.array(values, np.float32)).to(device)
        return water_mm(rays, self.geometry.mu_water_per_mm).masked_fill_(~known, 0), known

    def replace(self, into: np.ndarray, place: list[int] | tuple[slice, slice], rays: Tensor, where: Tensor) -> None:
        """Write some rays, in mm of water, into a copy of the values. `place` is slices, or (rows, views)."""
        values = line_integrals(rays, self.geometry.mu_water_per_mm).cpu().numpy()
        into[place] = np.where(where.cpu().numpy(), values, into[place])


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
        self.cone = cone
        self.heights_mm = cone.heights_mm(len(self))

    def blocks(self, rays: Rays) -> Iterator[slice]:
        """The views of `rays` in blocks that fit in memory. None holds both scanned and added views."""
        step = int(np.clip(_RAYS_AT_ONCE // (len(self) * rays.bins), 2, _MOST_VIEWS))
        scanned = self.values.shape[1]
        for first, end in ((0, scanned), (scanned, len(rays.angles))):
            yield from (slice(start, min(start + step, end)) for start in range(first, end, step))

    def views(self, views: slice, device: torch.device, values: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Every row of these views in mm of water, with zero for the unmeasured rays, and the measured ones.

        `values` is a changed copy to read from.
        """
        return self._read((self.values if values is None else values)[:, views], self.measured[:, views], device)

    def copy(self) -> np.ndarray:
        """The values, to be changed. Double precision is kept, so that no measured ray loses a bit."""
        copy = scratch(self.values.shape, np.float64 if self.values.dtype.itemsize > 4 else np.float32)
        copy[:] = self.values
        return copy
