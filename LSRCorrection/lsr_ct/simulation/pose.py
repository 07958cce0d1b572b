"""Lays a patient into the simulated scanner: moved and enlarged as in Appendix A.3 of Kabelac et al. (2025)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import LsrError
from ..tomo.geometry import Grid
from ..tomo.resampling import Resampler


@dataclass(frozen=True)
class Pose:
    """A shift in millimetres, (right, down) in the image, and an enlargement around the image's middle."""

    shift_mm: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(sum(self.shift_mm)) and 0.1 <= self.scale <= 10):
            raise LsrError("The shift or the enlargement is out of range. Give millimetres, and a factor such as 1.15.")


def random_shift(random: np.random.Generator) -> tuple[float, float]:
    """25 to 50 mm either way, along each axis."""
    right, down = (random.uniform(25, 50, 2) * random.choice([-1, 1], 2)).tolist()
    return right, down


def random_scale(random: np.random.Generator) -> float:
    return float(random.uniform(1.1, 1.2))


def place(hu: np.ndarray, source: Grid, target: Grid, pose: Pose, roll: float = 0.0) -> torch.Tensor:
    """Slices in HU as attenuation relative to water on another grid, with air around them.

    Args:
        roll: The angle in radians by which the patient lies turned, clockwise, in the source. It is undone.
    """
    before_enlarging = Grid(target.shape, (target.pixel_mm[0] / pose.scale, target.pixel_mm[1] / pose.scale))
    centre = -pose.shift_mm[1] / pose.scale, -pose.shift_mm[0] / pose.scale
    images = torch.from_numpy(np.maximum(hu, -1000, dtype=np.float32)) / 1000 + 1
    return Resampler(source, before_enlarging, images.device, centre, roll).to_target(images).clamp(min=0)
