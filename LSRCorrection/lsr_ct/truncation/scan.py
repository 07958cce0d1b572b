"""A finished scan together with its field: its slices, their edges, their neighbours, and spokes across them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..tomo.backends import Backend
from ..tomo.geometry import Grid, centred
from ..volume.stack import Stack
from .field import Field
from .rim import FieldEdge

POOLING_MM = 5.0  # the spread of the Gaussian with which estimates are averaged along the patient


class CutScan:
    """Places are complex, right + i down, in mm from the middle of the scan's slices.

    Attributes:
        centre: The field's.
        origin: Where spokes start: the middle of what the field shows.
        slice_mm: The typical distance between slices.
    """

    def __init__(self, stack: Stack, field: Field, backend: Backend) -> None:
        self.stack, self.field, self.backend = stack, field, backend
        self.slice_mm = float(np.median(abs(np.diff(stack.positions_mm)))) if stack.count > 1 else POOLING_MM
        self.centre = complex(*field.centre[::-1])
        shown = places(stack.grid)[field.inside(stack.grid)]
        self.origin = complex(shown.real.min() + shown.real.max(), shown.imag.min() + shown.imag.max()) / 2
        self._edge_of = lru_cache(maxsize=2)(self._make_edge)

    def read(self, index: int) -> Tensor:
        """`[1, row, column]` of attenuation relative to water."""
        return self.backend.images(self.stack.hu([index]))

    def edge(self, index: int) -> FieldEdge:
        return self._edge_of(self.field.at(index))

    def _make_edge(self, own: Field) -> FieldEdge:
        # Where a cone-beam volume narrows, its rays still end at the full radius.
        rays_end = dataclasses.replace(own, radius_mm=self.field.radius_mm)
        return FieldEdge(self.stack.grid, rays_end, self.backend.tensor(own.inside(self.stack.grid)))

    def neighbours(self, index: int, among: Collection[int]) -> dict[int, float]:
        """Gaussian weights, which add up to 1, for those of some slices that lie near this one."""
        others = np.fromiter(among, int)
        squares = ((self.stack.positions_mm[others] - self.stack.positions_mm[index]) / POOLING_MM) ** 2
        weights = np.exp((squares.min() - squares) / 2)
        near = weights > 0.04
        return dict(zip(others[near].tolist(), (weights[near] / weights[near].sum()).tolist(), strict=True))

    def pooled(self, index: int, values: dict[int, Tensor]) -> Tensor:
        """The mean of the values of a slice and its neighbours, so that a result does not flicker."""
        return torch.stack([share * values[other] for other, share in self.neighbours(index, values).items()]).sum(0)

    def directions(self, angles: Tensor) -> Tensor:
        """Unit steps along spokes, whose angles count clockwise from the patient's front."""
        return -1j * torch.exp(1j * (angles + self.stack.roll))

    def edge_mm(self, index: int, directions: Tensor) -> Tensor:
        """How far from the origin each spoke leaves a slice's field, or the image."""
        field = self.field.at(index)
        start = self.origin - complex(*field.centre[::-1])
        if field.sides_mm:
            upright = complex(np.exp(-1j * field.turn))
            in_field = _within_box(start * upright, directions * upright, field.sides_mm)
        else:
            along = (directions.conj() * start).real
            in_field = (along**2 + field.radius_mm**2 - abs(start) ** 2).clamp(min=0).sqrt() - along
        return in_field.minimum(_within_box(self.origin, directions, self.stack.grid.size_mm)).clamp(min=1)


def _within_box(start: complex, directions: Tensor, sides_mm: tuple[float, float]) -> Tensor:
    down, right = (
        (side / 2 - step.sign() * at) / step.abs().clamp(min=1e-6)
        for side, step, at in zip(sides_mm, (directions.imag, directions.real), (start.imag, start.real), strict=True)
    )
    return down.minimum(right)


def places(grid: Grid) -> np.ndarray:
    """Each pixel's place, from the grid's middle."""
    down, right = (centred(n, mm) for n, mm in zip(grid.shape, grid.pixel_mm, strict=True))
    return (right + 1j * down[:, None]).astype(np.complex64)


def sample(image: Tensor, grid: Grid, at: Tensor, beyond: str = "border") -> Tensor:
    """Interpolate `[1, row, column]` at places of any shape. `beyond` the grid lie `zeros`, or its `border` goes on."""
    shares = torch.stack([at.real / grid.size_mm[1], at.imag / grid.size_mm[0]], -1).view(1, 1, -1, 2)
    return functional.grid_sample(image[None], 2 * shares, padding_mode=beyond, align_corners=False).view(at.shape)
