"""The projector of a circular cone-beam scan, with the reconstruction of Feldkamp, Davis and Kress (JOSA A 1984).

A row's *height* is where its rays pass the axis of rotation, in mm from the source's plane. A point's *depth* is its
distance from the source along the central ray.

All voxels of one pixel meet the detector in the same bins, and all pixels at one depth in the same rows. So each view
is first resampled from rows to slices once for each thin layer of depth. Back projection then interpolates whole
columns of slices from that table, which `embedding_bag` does many times faster than a look-up for each voxel.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .fbp import TURN, ramp_filter, redundancy_weights, view_shares
from .geometry import Grid, Rays, centred, tilt_cosines, z_interpolation
from .projector import Projector

_SLAB = 32  # slices that share their layers
_PIXELS_AT_ONCE, _SAMPLES_AT_ONCE, _VIEWS_AT_ONCE = 1 << 14, 1 << 18, 12  # so that the temporaries stay in the cache
_ROWS_A_SLICE, _BINS_A_PIXEL = 1.25, 4 / 3  # finer rows and bins are merged: they would add noise and no detail


@dataclass(frozen=True, eq=False)
class ConeProjector(Projector):
    """A whole scan seldom fits in memory, so `projection` and `back_projection` take a few views at a time.

    Attributes:
        z_mm: The slices, which are `slice_mm` thick. The first and the last go on without end.
        heights_mm: The rows. Beyond the first and the last, those are repeated.
    """

    grid: Grid
    z_mm: np.ndarray
    slice_mm: float
    rays: Rays
    heights_mm: np.ndarray
    device: torch.device

    def projection(self, images: Tensor) -> Projection:
        return Projection(self, images)

    def back_projection(self, filter: str | None = None) -> BackProjection:
        return BackProjection(self, filter)

    def project(self, images: Tensor) -> Tensor:
        return self.projection(images)(slice(None), images.new_ones(self.rays.shape, dtype=torch.bool))

    def adjoint(self, sinograms: Tensor) -> Tensor:
        blank = sinograms.new_zeros(len(self.z_mm), *self.grid.shape)
        return torch.autograd.functional.vjp(self.project, blank, sinograms)[1]

    def back_project(self, sinograms: Tensor) -> Tensor:
        return self._summed(sinograms, None)

    def fbp(self, sinograms: Tensor, filter: str = "shepp-logan") -> Tensor:
        return self._summed(sinograms, filter)

    def _summed(self, sinograms: Tensor, filter: str | None) -> Tensor:
        sums = self.back_projection(filter)
        for first in range(0, len(self.rays.angles), _VIEWS_AT_ONCE):
            views = slice(first, first + _VIEWS_AT_ONCE)
            sums.add(sinograms[:, views].detach().float(), views)
        return sums.finish().to(self.device)


@dataclass(frozen=True)
class _Slab:
    """Neighbouring slices: for each layer its rows and their `[row, slice]` weights, and the sums `[pixel, slice]`."""

    layers: list[tuple[slice, Tensor]]
    sums: Tensor


class BackProjection:
    """Sums blocks of views into slices: `ConeProjector.fbp` with a filter, and `back_project` without.

    Attributes:
        seen: The pixels that some bin reaches. The others stay zero.
    """

    def __init__(self, projector: ConeProjector, filter: str | None) -> None:
        grid, rays = projector.grid, projector.rays
        self._projector = projector
        self._filter = filter
        distance_mm = grid.distance_mm()
        self.seen = distance_mm < abs(rays.distances_mm).max()
        self._radius_mm = float(distance_mm[self.seen].max(initial=rays.centre_bin_mm))
        down, right = np.meshgrid(*map(centred, grid.shape, grid.pixel_mm), indexing="ij")
        self._places = self._tensor(np.stack([right[self.seen], -down[self.seen]], 1))
        shares = redundancy_weights(rays) * view_shares(rays, TURN)[:, None]
        cosines = np.cos(rays.fan_angles)
        self._weights = self._tensor(shares * (cosines if filter else cosines**2))
        self._plan_bins()
        self._plan_rows()

    def _plan_bins(self) -> None:
        """Merge fine bins, and pad a short side, over which the filter spreads an offset detector's values."""
        rays = self._projector.rays
        source_mm = rays.source_to_centre_mm
        self._group = max(1, int(min(self._projector.grid.pixel_mm) / rays.centre_bin_mm / _BINS_A_PIXEL))
        self._pitch_mm = rays.centre_bin_mm * self._group
        reach_mm = source_mm * np.tan(np.arcsin(self._radius_mm / source_mm)) + 2 * self._pitch_mm
        first_mm, last_mm = rays.detector_mm[[0, -1]] * source_mm / rays.source_to_detector_mm
        before, after = (max(0, int((reach_mm - end) / rays.centre_bin_mm) + 1) for end in (-first_mm, last_mm))
        self._padding = before, after + self._group
        first_mm += ((self._group - 1) / 2 - before) * rays.centre_bin_mm
        skipped = max(0, int((-reach_mm - first_mm) / self._pitch_mm))
        self._first_mm = first_mm + skipped * self._pitch_mm
        self._bins = slice(skipped, skipped + int((reach_mm - self._first_mm) / self._pitch_mm) + 1)

    def _plan_rows(self) -> None:
        """Merge fine rows, and find each slab's weights from rows to slices at each depth."""
        cone = self._projector
        source_mm = cone.rays.source_to_centre_mm
        merged_mm, merge = _merged_rows(cone.heights_mm, cone.slice_mm)
        detail_mm = max(cone.slice_mm, np.diff(cone.heights_mm).max(initial=0))
        thickness_mm = cone.slice_mm if self._filter else 0
        layers = []
        for slab_mm in np.split(cone.z_mm, range(_SLAB, len(cone.z_mm), _SLAB)):
            count = layer_count(slab_mm, detail_mm, self._radius_mm, cone.rays)
            scales = source_mm / (source_mm + centred(count + 1, 2 * self._radius_mm / count))
            layers.append([_band(z_interpolation(slab_mm * by, merged_mm, thickness_mm * by)) for by in scales])
        first = min(rows.start for slab in layers for rows, _ in slab)
        used = slice(first, max(rows.stop for slab in layers for rows, _ in slab))
        self._rows, merge = _band(merge[used])
        self._merge = self._tensor(merge.T) if len(merged_mm) < len(cone.heights_mm) else None
        self._tilts = self._tensor(tilt_cosines(cone.rays, merged_mm[used]))
        self._slabs = [
            _Slab(
                [(slice(rows.start - first, rows.stop - first), self._tensor(weights)) for rows, weights in slab],
                self._places.new_zeros(len(self._places), slab[0][1].shape[1]),
            )
            for slab in layers
        ]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._projector.device)

    def add(self, projections: Tensor, views: slice) -> None:
        """Add every row of some views, in mm of water."""
        rows = projections[self._rows]
        rows = (rows if self._merge is None else torch.tensordot(self._merge, rows, 1)) * self._weights[views]
        rows = functional.pad(rows * self._tilts if self._filter else rows, self._padding)
        rows = functional.avg_pool1d(rows, self._group) if self._group > 1 else rows
        rows = (ramp_filter(rows, self._pitch_mm, self._filter) if self._filter else rows)[..., self._bins]
        bins, by_ray = rows.shape[2], rows.flatten(1).T
        columns, weights, depths = self._taps(views, bins)
        for slab in self._slabs:
            table = by_ray.new_empty(len(slab.layers), len(by_ray), slab.sums.shape[1])
            for layer, (band, matrix) in zip(table, slab.layers, strict=True):
                torch.mm(by_ray[:, band], matrix, out=layer)
            for sums, column, weight, depth in zip(
                slab.sums.split(_PIXELS_AT_ONCE), columns, weights, depths, strict=True
            ):
                # The nearest layer alone would draw rings.
                place = depth * (len(table) - 1)
                near = place.int().mul_(len(by_ray)).add_(column)
                of_far = weight * place.frac_().repeat(1, 2)
                index = torch.cat([near, near + 1, near + len(by_ray), near + (len(by_ray) + 1)], 1)
                shares = torch.cat([weight - of_far, of_far], 1)
                sums += functional.embedding_bag(index, table.flatten(0, 1), mode="sum", per_sample_weights=shares)

    def _taps(self, views: slice, bins: int) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """For groups of pixels, `[pixel, view]`: the ray below, its and the next one's weights, the depth in [0, 1)."""
        angles = np.array(self._projector.rays.angles[views])
        source_mm = self._projector.rays.source_to_centre_mm
        along = self._tensor(np.stack([np.cos(angles), np.sin(angles)]) / self._pitch_mm)
        away = self._tensor(np.stack([-np.sin(angles), np.cos(angles)]))
        starts = torch.arange(len(angles), dtype=torch.int32, device=self._projector.device) * bins
        columns, weights, depths = [], [], []
        for places in self._places.split(_PIXELS_AT_ONCE):
            depth = places @ away
            scale = source_mm / (depth + source_mm)
            place = (places @ along).mul_(scale).sub_(self._first_mm / self._pitch_mm).clamp_(0, bins - 1.001)
            weight = scale.square_() if self._filter else scale
            upper = place.frac().mul_(weight)
            columns.append(place.int().add_(starts))
            weights.append(torch.cat([weight - upper, upper], 1))
            depths.append(depth.div_(2 * self._radius_mm).add_(0.5).clamp_(0, 0.9999))
        return columns, weights, depths

    def finish(self) -> Tensor:
        """The slices `[slice, row, column]`, on the CPU. Each slab's sums are released on the way."""
        counts = [slab.sums.shape[1] for slab in self._slabs]
        images = torch.from_numpy(np.zeros((sum(counts), *self._projector.grid.shape), np.float32))
        for part in images.split(counts):
            part.numpy()[:, self.seen] = self._slabs.pop(0).sums.T.cpu().numpy()
        return images


def _merged_rows(heights_mm: np.ndarray, slice_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Fewer rows, if they are far finer than the slices: their heights and `[merged, row]` weights. The ends stay."""
    count = int(np.ptp(heights_mm) / slice_mm * _ROWS_A_SLICE) + 2
    if 1.5 * count > len(heights_mm):
        return heights_mm, np.eye(len(heights_mm), dtype=np.float32)
    merged_mm = np.linspace(heights_mm[0], heights_mm[-1], count)
    weights = z_interpolation(merged_mm, heights_mm, merged_mm[1] - merged_mm[0])
    weights[[0, -1]] = z_interpolation(merged_mm[[0, -1]], heights_mm)
    return merged_mm, weights


def _band(weights: np.ndarray) -> tuple[slice, np.ndarray]:
    """The rows that `[slice, row]` weights use, and their weights `[row, slice]`."""
    used = np.flatnonzero(weights.any(0))
    rows = slice(int(used[0]), int(used[-1]) + 1)
    return rows, np.ascontiguousarray(weights[:, rows].T)


class Projection:
    """Line integrals of some images, through the circle that fits in their square grid."""

    def __init__(self, projector: ConeProjector, images: Tensor) -> None:
        grid, z_mm, rays, heights_mm = projector.grid, projector.z_mm, projector.rays, projector.heights_mm
        images = images.to(projector.device)
        self._rays = rays
        self._size = grid.shape[0]
        self._pixel_mm = grid.pixel_mm[0]
        self._table = functional.pad(images.permute(1, 2, 0), (0, 0, 1, 1, 1, 1)).flatten(0, 1).float().contiguous()
        source_mm = rays.source_to_centre_mm
        radius_mm = min(grid.size_mm[0] / 2, 0.99 * source_mm)
        detail_mm = max(np.diff(z_mm).max(initial=self._pixel_mm), np.diff(heights_mm).max(initial=0))
        layers = layer_count(heights_mm, detail_mm, radius_mm, rays)
        steps = layers * int(np.ceil(2 * radius_mm / self._pixel_mm / layers))
        depths_mm = source_mm + centred(steps, 2 * radius_mm / steps).reshape(layers, -1)
        to_rows = [z_interpolation(heights_mm * depth / source_mm, z_mm).T for depth in depths_mm.mean(1)]
        lengths_mm = 2 * radius_mm / steps / np.cos(rays.fan_angles) / tilt_cosines(rays, heights_mm)
        self._depths, self._to_rows, self._lengths, self._slopes = (
            torch.tensor(array, dtype=torch.float32, device=images.device)
            for array in (depths_mm / self._pixel_mm, np.concatenate(to_rows), lengths_mm, np.tan(rays.fan_angles))
        )

    def __call__(self, views: slice, columns: Tensor) -> Tensor:
        """`[row, view, bin]` in mm for these views, and zero where `columns`, `[view, bin]`, is false."""
        angles = self._slopes.new_tensor(self._rays.angles[views])
        sums = angles.new_zeros(*columns.shape, self._to_rows.shape[1])
        for part in columns.nonzero().split(max(1, _SAMPLES_AT_ONCE // self._depths.numel())):
            if len(part):
                sums[part[:, 0], part[:, 1]] = self._sums(angles[part[:, 0]], self._slopes[part[:, 1]])
        return sums.permute(2, 0, 1) * self._lengths

    def _sums(self, angles: Tensor, slopes: Tensor) -> Tensor:
        sin, cos, slope = (values[:, None, None] for values in (angles.sin(), angles.cos(), slopes))
        source = self._rays.source_to_centre_mm / self._pixel_mm
        width = self._size + 2
        middle = (width - 1) / 2
        right = torch.addcmul(middle + source * sin, slope * cos - sin, self._depths).clamp_(0, width - 1.001)
        down = torch.addcmul(middle + source * cos, -slope * sin - cos, self._depths).clamp_(0, width - 1.001)
        corner = down.int().mul_(width).add_(right.int())
        right, down = right.frac_(), down.frac_()
        both = right * down
        index = torch.cat([corner, corner + 1, corner + width, corner + (width + 1)], 2).flatten(0, 1)
        weights = torch.cat([1 - right - down + both, right - both, down - both, both], 2).flatten(0, 1)
        by_layer = functional.embedding_bag(index, self._table, mode="sum", per_sample_weights=weights)
        return by_layer.view(len(angles), -1) @ self._to_rows


def layer_count(z_mm: np.ndarray, detail_mm: float, radius_mm: float, rays: Rays) -> int:
    """Into how many layers of depth to cut a field, so that no ray near these slices climbs half a detail in one."""
    climb_mm = 2 * radius_mm * abs(z_mm).max() / rays.source_to_centre_mm
    return max(1, int(np.ceil(2 * climb_mm / detail_mm)))
