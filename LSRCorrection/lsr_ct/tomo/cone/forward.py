"""Cone-beam projection of chosen detector columns, layer by layer as in `fdk`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..geometry import Grid, Rays, centred
from .geometry import between, layer_count, tilt_cosines

_SAMPLES_AT_ONCE = 1 << 18


class ForwardProjection:
    """Line integrals through the circle that fits in a square grid. The first and the last slice go on without end.

    Args:
        images: `[slice, row, column]` at `z_mm`.
        heights_mm: The rows to project onto.
    """

    def __init__(self, images: Tensor, grid: Grid, z_mm: np.ndarray, rays: Rays, heights_mm: np.ndarray) -> None:
        self._rays, self._size, self._pixel_mm = rays, grid.shape[0], grid.pixel_mm[0]
        self._table = functional.pad(images.permute(1, 2, 0), (0, 0, 1, 1, 1, 1)).flatten(0, 1).float().contiguous()
        radius_mm, source_mm = min(grid.size_mm[0] / 2, 0.99 * rays.source_to_centre_mm), rays.source_to_centre_mm
        detail_mm = max(np.diff(z_mm).max(initial=self._pixel_mm), np.diff(heights_mm).max(initial=0))
        layers = layer_count(heights_mm, detail_mm, radius_mm, rays)
        steps = layers * int(np.ceil(2 * radius_mm / self._pixel_mm / layers))
        depths_mm = source_mm + centred(steps, 2 * radius_mm / steps).reshape(layers, -1)
        to_rows = [between(heights_mm * depth / source_mm, z_mm).T for depth in depths_mm.mean(1)]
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
        source, middle, width = self._rays.source_to_centre_mm / self._pixel_mm, (self._size + 1) / 2, self._size + 2
        right = torch.addcmul(middle + source * sin, slope * cos - sin, self._depths).clamp_(0, width - 1.001)
        down = torch.addcmul(middle + source * cos, -slope * sin - cos, self._depths).clamp_(0, width - 1.001)
        corner = down.int().mul_(width).add_(right.int())
        right, down = right.frac_(), down.frac_()
        both = right * down
        index = torch.cat([corner, corner + 1, corner + width, corner + (width + 1)], 2).flatten(0, 1)
        weights = torch.cat([1 - right - down + both, right - both, down - both, both], 2).flatten(0, 1)
        by_layer = functional.embedding_bag(index, self._table, mode="sum", per_sample_weights=weights)
        return by_layer.view(len(angles), -1) @ self._to_rows
