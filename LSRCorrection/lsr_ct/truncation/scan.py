"""A finished scan together with its field: its slices, the edge of each, and spokes that cross that edge.

Images are `[slice, row, column]` of attenuation relative to water. Places are complex, right + i down, in mm from the
middle of the scan's slices.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..prior.prior import TRAINED_RANGE
from ..prior.skin import spoke_angles
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, centred
from ..tomo.interior import InteriorBiases
from ..tomo.resampling import dilate, masked_blur
from ..volume.stack import Stack
from .field import Field

SOLID = 0.5  # halfway from air to water
FAINTEST_RIM = 0.2  # scans without one gave up to 0.13
SATURATED = TRAINED_RANGE[1] - 0.1
RIM_PIXELS = 5  # over which a rim is too steep for the scan's kernel, so that no smooth bias matches it
STEEP_BIAS = 0.6  # from this size on, those pixels are replaced whole
CENTRE_STEP_MM = 0.25  # slices whose centres differ by less share one family of biases
POOLING_MM = 5.0  # the spread of the Gaussian with which estimates are averaged along the patient
LEAST_POOLED = 0.04  # of the nearest slice's weight

_interior_biases = lru_cache(maxsize=2)(InteriorBiases)


@dataclass(frozen=True, eq=False)
class FieldEdge:
    """Fits and removes biases inside a field.

    Attributes:
        field: The circle at which the rays end.
        known: `[row, column]`, true for the pixels that were reconstructed.
    """

    grid: Grid
    field: Field
    known: Tensor

    @cached_property
    def biases(self) -> InteriorBiases:
        down, right = (round(at / CENTRE_STEP_MM) * CENTRE_STEP_MM for at in self.field.centre)
        return _interior_biases(self.grid, (down, right), self.field.radius_mm, self.known.device)

    @cached_property
    def _depth_pixels(self) -> Tensor:
        depth_mm = self.field.radius_mm - self.grid.distance_mm(self.field.centre)
        return torch.tensor(depth_mm / max(self.grid.pixel_mm), dtype=torch.float32, device=self.known.device)

    def valid(self, images: Tensor) -> Tensor:
        """The pixels that neither end of the grey scale has cut off."""
        return self.known & (images > _floor(images)) & (images < SATURATED)

    def unbiased(self, images: Tensor, fit: Tensor, stand_in: Tensor) -> Tensor:
        """The images less a fitted bias. `stand_in` replaces the last pixels of a steep or clipped rim."""
        bias = self.biases.draw(fit)
        saturated = images > SATURATED
        is_metal = saturated & (images == images.amax((1, 2), keepdim=True))
        unbiased = images - bias * ~is_metal
        # Air that the grey scale cut off lay lower than it reads, so taking a dark bias off must not lift it.
        unbiased = torch.where(images > _floor(images), unbiased, unbiased.minimum(stand_in.maximum(images)))
        steep = ((RIM_PIXELS - self._depth_pixels) / 2).clamp(0, 1) * (bias.abs() / STEEP_BIAS).clamp(max=1)
        clipped = dilate(saturated) & (self._depth_pixels < RIM_PIXELS * (1 + (bias > 1)))
        return torch.lerp(unbiased, stand_in, steep.maximum(clipped)).clamp(min=TRAINED_RANGE[0])

    def has_rim(self, images: Tensor) -> bool:
        """Whether some stretch of the edge is as bright as rays that were not extrapolated leave it. Bone can be."""
        if not self.field.circular or self.biases.rise_at_rim(images).max() < FAINTEST_RIM:
            return False
        fit = self.biases.fit_flat(images, self.valid(images))
        return bool(self.biases.at_rim(fit, images > SOLID).max() > FAINTEST_RIM)

    def flattened(self, images: Tensor) -> Tensor:
        """The images without their rim, by nothing learned. The tissue just within stands in for its last pixels."""
        valid = self.valid(images)
        fit = self.biases.fit_flat(images, valid)
        within = valid & (self._depth_pixels > RIM_PIXELS)
        return self.unbiased(images, fit, masked_blur(images - self.biases.draw(fit), within, 4.0, least=0.02))

    def smoothed(self, images: Tensor, sigma_mm: float) -> Tensor:
        """A Gaussian blur that takes nothing from beyond the edge."""
        return masked_blur(images, self.known, (sigma_mm / self.grid.pixel_mm[0], sigma_mm / self.grid.pixel_mm[1]))


def _floor(images: Tensor) -> Tensor:
    return images.amin((1, 2), keepdim=True).clamp(max=0)


@lru_cache(maxsize=2)
def _edge(grid: Grid, shown: Field, full_radius_mm: float, backend: Backend) -> FieldEdge:
    """Where a cone-beam volume narrows, its rays still end at the full radius."""
    return FieldEdge(grid, dataclasses.replace(shown, radius_mm=full_radius_mm), backend.tensor(shown.inside(grid)))


class CutScan:
    """A scan whose field cuts the patient.

    Attributes:
        centre: The field's.
        origin: Where spokes start: the middle of what the field shows.
        turn: Multiplies a step in the upright patient into one in the slice.
        slice_mm: The typical distance between slices.
    """

    def __init__(self, stack: Stack, field: Field, backend: Backend) -> None:
        self.stack = stack
        self.field = field
        self.backend = backend
        self.centre = complex(*field.centre[::-1])
        shown = places(stack.grid)[field.inside(stack.grid)]
        self.origin = complex(shown.real.min() + shown.real.max(), shown.imag.min() + shown.imag.max()) / 2
        self.turn = complex(np.exp(1j * stack.roll))
        self.slice_mm = float(np.median(abs(np.diff(stack.positions_mm)))) if stack.count > 1 else POOLING_MM

    def read(self, index: int) -> Tensor:
        return self.backend.images(self.stack.hu([index]))

    def edge(self, index: int) -> FieldEdge:
        return _edge(self.stack.grid, self.field.at(index), self.field.radius_mm, self.backend)

    def neighbours(self, index: int, among: Collection[int]) -> dict[int, float]:
        """Gaussian weights, which add up to 1, for those of some slices that lie near this one."""
        others = np.fromiter(among, int)
        squares = ((self.stack.positions_mm[others] - self.stack.positions_mm[index]) / POOLING_MM) ** 2
        weights = np.exp((squares.min() - squares) / 2)
        near = weights > LEAST_POOLED
        return dict(zip(others[near].tolist(), (weights[near] / weights[near].sum()).tolist(), strict=True))

    def pooled(self, index: int, values: Mapping[int, Tensor]) -> Tensor:
        """The mean of the values of a slice and its neighbours, so that a result does not flicker."""
        return torch.stack([share * values[other] for other, share in self.neighbours(index, values).items()]).sum(0)

    def sample(self, image: Tensor, steps: Tensor) -> Tensor:
        """A slice's values at steps from the origin, which are taken with the patient upright."""
        return sample(image, self.stack.grid, self.origin + self.turn * steps)

    def spokes(self, count: int) -> Tensor:
        """Unit steps, clockwise from the patient's front."""
        return -1j * torch.exp(1j * spoke_angles(count, self.backend.device))

    def edge_mm(self, index: int, spokes: Tensor) -> Tensor:
        """How far from the origin each spoke leaves a slice's field, or the image."""
        field = self.field.at(index)
        start = self.origin - complex(*field.centre[::-1])
        steps = self.turn * spokes
        if field.sides_mm:
            upright = complex(np.exp(-1j * field.turn))
            in_field = _within_box(start * upright, steps * upright, field.sides_mm)
        else:
            along = (steps.conj() * start).real
            in_field = (along**2 + field.radius_mm**2 - abs(start) ** 2).clamp(min=0).sqrt() - along
        return in_field.minimum(_within_box(self.origin, steps, self.stack.grid.size_mm)).clamp(min=1)


def _within_box(start: complex, steps: Tensor, sides_mm: tuple[float, float]) -> Tensor:
    down, right = (
        (side / 2 - step.sign() * at) / step.abs().clamp(min=1e-6)
        for side, step, at in zip(sides_mm, (steps.imag, steps.real), (start.imag, start.real), strict=True)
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
