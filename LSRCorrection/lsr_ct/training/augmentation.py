"""Random variations of clean slices, which stand in for more patients. Parameters are drawn first, then applied."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

ENHANCED_ABOVE = 1.06  # relative to water: bone and contrast agent, whose brightness varies with the tube's voltage
WARPS = (5, 0.03), (12, 0.012)  # knots along a side, and their spread in half widths: the build, and the organs


def reseed(*keys: int) -> None:
    """Seed torch from a place in the run, so that a resumed run draws what an unbroken one would have."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


class BatchRandom:
    """Random numbers `[slice, 1, 1]` from torch's generator: one for each slice of a batch, on its device."""

    def __init__(self, batch: Tensor) -> None:
        self.shape = len(batch), 1, 1
        self.device = batch.device

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * torch.rand(self.shape, device=self.device)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, spread: float) -> Tensor:
        return spread * torch.randn(self.shape, device=self.device)

    def happens(self, probability: float) -> Tensor:
        return self.uniform() < probability


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """A pose, a shape and a contrast for each slice, `[slice, 1, 1]`. Lengths are in half widths of the canvas.

    Attributes:
        aspect: The width shrinks, and the depth grows, by this factor. A negative one mirrors the slice as well.
        turn: In radians.
        warps: For each of `WARPS`, the displacements of its knots, `[slice, 2, knot, knot]`.
        enhancement: The relative change of what lies above `ENHANCED_ABOVE`.
        gain: A factor on the whole slice, as from a scanner's calibration.
    """

    zoom: Tensor
    aspect: Tensor
    turn: Tensor
    right: Tensor
    down: Tensor
    warps: list[Tensor]
    enhancement: Tensor
    gain: Tensor

    @classmethod
    def draw(cls, small: Tensor) -> Augmentation:
        """`small`, `[slice]`, marks heads, necks and limbs. They are often magnified, as a correction's canvas does."""
        random = BatchRandom(small)
        magnified = small[:, None, None] & random.happens(0.6)
        reach = torch.where(random.happens(0.7), 0.1, 0.25)
        pliancy = random.uniform(0.3, 1.3)[:, None]
        return cls(
            zoom=random.uniform(-0.17, 0.2).exp() * torch.where(magnified, random.uniform(1, 1.9), 1),
            aspect=random.uniform(-0.1, 0.1).exp() * torch.where(random.happens(0.5), -1, 1),
            turn=random.normal(0.07) + math.pi * random.happens(0.04),
            right=reach * random.uniform(-1, 1),
            down=reach * random.uniform(-1, 1),
            warps=[spread * pliancy * torch.randn(len(small), 2, n, n, device=small.device) for n, spread in WARPS],
            enhancement=random.uniform(-0.3, 0.5),
            gain=random.uniform(0.992, 1.008),
        )

    def apply(self, images: Tensor) -> Tensor:
        """Square images `[slice, row, column]` of attenuation relative to water."""
        size = images.shape[-1]
        axis = torch.linspace(-1, 1, size, device=images.device)
        x = axis - self.right
        y = axis[:, None] - self.down
        across = x * self.turn.cos() - y * self.turn.sin()
        down = x * self.turn.sin() + y * self.turn.cos()
        source = torch.stack([across * self.aspect, down / self.aspect.abs()], 1)
        for warp in self.warps:
            source = source + functional.interpolate(warp, size, mode="bicubic", align_corners=True)
        source = (source / self.zoom[:, None]).permute(0, 2, 3, 1)
        moved = functional.grid_sample(images[:, None], source, "bicubic", align_corners=True)[:, 0].clamp(min=0)
        return (moved + self.enhancement * (moved - ENHANCED_ABOVE).clamp(min=0)) * self.gain
