"""Fan beams, as parallel rays in another order.

The fan's ray at view angle b and fan angle g is the parallel ray at angle b - g and distance D sin g. Both directions
interpolate twice: along the detector with a windowed sinc, and between views with a cubic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import i0
from torch import Tensor

from .fbp import TURN, Sweep, redundancy_weights
from .geometry import Grid, Rays
from .projector import ParallelProjector, SliceProjector
from .sparse import SparseMatrix

_SINC_REACH, _KAISER_BETA = 8, 7  # bins to either side, and the shape of the window; its side lobes are under 0.1%
_VIEW_SHARE = 0.9  # of the views that would sample the field's very edge in full; few patients reach it
_FEWEST_VIEWS = 16


def _sinc_matrix(places: np.ndarray, count: int, device: torch.device) -> Tensor:
    """`[count, len(places)]`: reads a signal of `count` samples at fractional indices, as zero beyond its ends."""
    index = np.floor(places).astype(int)[:, None] + np.arange(1 - _SINC_REACH, 1 + _SINC_REACH)
    distance = index - places[:, None]
    weights = np.sinc(distance) * i0(_KAISER_BETA * np.sqrt((1 - (distance / _SINC_REACH) ** 2).clip(0)))
    matrix = np.zeros((count + 2, len(places)), np.float32)
    matrix[(index + 1).clip(0, count + 1), np.arange(len(places))[:, None]] = weights / weights.sum(1, keepdims=True)
    return torch.from_numpy(matrix[1:-1]).to(device)


def _cubic_matrix(places: np.ndarray, order: np.ndarray, closed: bool, device: torch.device) -> SparseMatrix:
    """Reads each bin of a flattened sinogram at the fractional views `places[view, bin]`, counted along `order`."""
    views, bins = len(order), places.shape[1]
    below = np.floor(places)
    t = (places - below).astype(np.float32)
    u = 1 - t
    weights = np.stack([-t * u * u / 2, 1 + t * t * (1.5 * t - 2.5), 1 + u * u * (1.5 * u - 2.5), -u * t * t / 2], -1)
    index = below.astype(np.int32)[..., None] + np.arange(-1, 3, dtype=np.int32)
    if not closed:
        weights *= (index >= 0) & (index < views)
    columns = (order * bins).astype(np.int32).take(index, mode="wrap") + np.arange(bins, dtype=np.int32)[:, None]
    return SparseMatrix.of_taps(columns.reshape(-1, 4), weights.reshape(-1, 4), views * bins, device)


def _between_views(matrix: SparseMatrix, sinograms: Tensor, *, transposed: bool = False) -> Tensor:
    table = matrix.apply(sinograms.flatten(1).T, transposed=transposed)
    return table.T.reshape(len(sinograms), -1, sinograms.shape[2])


def parallel_equivalent(rays: Rays, grid: Grid) -> Rays:
    """Parallel rays over half a turn that sample the grid as finely as the given rays do."""
    reach_mm = float(abs(rays.distances_mm).max())
    detail_mm = max(rays.centre_bin_mm, min(grid.pixel_mm))
    views = max(np.pi * min(reach_mm, max(grid.size_mm) / 2) / detail_mm * _VIEW_SHARE, _FEWEST_VIEWS)
    return Rays.parallel(int(views), 2 * int(reach_mm / rays.centre_bin_mm) + 2 * _SINC_REACH, rays.centre_bin_mm)


@dataclass(frozen=True)
class _Tables:
    """The interpolations between some rays and parallel ones. Each is large, and many projectors use only one."""

    rays: Rays
    parallel: Rays
    device: torch.device

    @cached_property
    def to_fan(self) -> tuple[Tensor, SparseMatrix]:
        """The matrices along the bins and between the views."""
        flat = self.parallel
        places = (self.rays.distances_mm - flat.detector_mm[0]) / flat.bin_mm
        views = 2 * len(flat.angles)
        angles = np.array(self.rays.angles)[:, None] - self.rays.fan_angles
        cubic = _cubic_matrix(angles / TURN * views % views, np.arange(views), True, self.device)
        return _sinc_matrix(places, flat.bins, self.device), cubic

    @cached_property
    def from_fan(self) -> tuple[Tensor, SparseMatrix, Tensor]:
        """The redundancy weights, and the matrices between the views and along the bins."""
        rays, flat = self.rays, self.parallel
        sweep = Sweep.of(rays)
        before = sweep.angles[-1] - TURN if sweep.closed else sweep.angles[0] - sweep.step
        after = sweep.angles[0] + TURN if sweep.closed else sweep.angles[-1] + sweep.step
        wanted = np.concatenate([flat.angles, np.add(flat.angles, np.pi)])[:, None] + rays.fan_angles
        knots = np.concatenate([[before], sweep.angles, [after]])
        places = np.interp(before + (wanted - before) % TURN, knots, np.arange(-1, len(knots) - 1))
        distances = rays.distances_mm
        ends = distances[[0, -1]] + np.array([-1, 1]) * np.diff(distances)[[0, -1]] * 2 * _SINC_REACH
        indices = [-2 * _SINC_REACH, *range(rays.bins), rays.bins - 1 + 2 * _SINC_REACH]
        bins = np.interp(flat.detector_mm, [ends[0], *distances, ends[1]], indices)
        weights = torch.tensor(redundancy_weights(rays), dtype=torch.float32, device=self.device)
        cubic = _cubic_matrix(places, sweep.order, sweep.closed, self.device)
        return weights, cubic, _sinc_matrix(bins, rays.bins, self.device)


class RebinningProjector(SliceProjector):
    """Any rays, by way of a parallel projector."""

    def __init__(
        self, grid: Grid, rays: Rays, device: torch.device, parallel: Callable[..., ParallelProjector]
    ) -> None:
        super().__init__(grid, rays, device)
        self._parallel = parallel(grid, parallel_equivalent(rays, grid), device)
        self._tables = _Tables(rays, self.parallel.rays, device)

    @property
    def parallel(self) -> ParallelProjector:
        return self._parallel

    def _project(self, images: Tensor) -> Tensor:
        return self.from_parallel(self.parallel.project(images))

    def _adjoint(self, sinograms: Tensor) -> Tensor:
        sinc, cubic = self._tables.to_fan
        return self.parallel.adjoint(_fold(_between_views(cubic, sinograms, transposed=True) @ sinc.T))

    def to_parallel(self, sinograms: Tensor) -> Tensor:
        weights, cubic, sinc = self._tables.from_fan
        return _fold(_between_views(cubic, sinograms * weights) @ sinc)

    def from_parallel(self, sinograms: Tensor) -> Tensor:
        sinc, cubic = self._tables.to_fan
        return _between_views(cubic, torch.cat([sinograms, sinograms.flip(2)], 1) @ sinc)

    def back_project(self, sinograms: Tensor) -> Tensor:
        return self.parallel.back_project(self.to_parallel(sinograms))

    def fbp(self, sinograms: Tensor, filter: str = "shepp-logan") -> Tensor:
        return torch.cat([self.parallel.fbp(self.to_parallel(part), filter) for part in sinograms.split(self._block)])


def _fold(full_turn: Tensor) -> Tensor:
    first, second = full_turn.chunk(2, 1)
    return first + second.flip(2)
