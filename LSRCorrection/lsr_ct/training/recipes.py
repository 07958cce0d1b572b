"""The presets: a network's shape together with the way to train it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from ..errors import LsrError
from ..prior.network import Architecture
from ..tomo.geometry import Grid
from ..truncation.sinogram_unet import UNetArchitecture

FINE_TUNING_STEPS = 5000
FINE_TUNING_RATE = 0.25  # of the preset's


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults made the bundled model.

    Attributes:
        architecture: The network. If it `reads_damage`, eleven slices in twelve reach the encoder damaged.
        steps: Updates of the weights; `None` for as many as `epochs` take.
        batch: Slices in an update, over all processes.
        rate: AdamW's highest learning rate.
        schedule: `trapezoid` warms up, holds, and falls over the last 60%. `stairs` cuts tenfold after each quarter.
        clip: The longest gradient; 0 for no limit.
        averaging: Each step's weight in the running mean of the weights that becomes the model; 1 for no mean.
        kl_weight: The weight of the KL divergence per pixel.
        offset_weight: The weight of the error's 32 mm means, which noise hides from a loss on single pixels.
        augment: Vary the slices, and draw them so that long scans and torsos do not crowd the rest out.
        metal_physics: `curves` or `spectrum`: which of the two models in `simulation.exposure` spoils rays.
        held_out: The share of the patients that is kept for validation.
    """

    architecture: Architecture | UNetArchitecture = dataclasses.field(default_factory=Architecture)
    steps: int | None = 77_728
    epochs: int = 100
    batch: int = 48
    rate: float = 6e-4
    schedule: Literal["trapezoid", "stairs"] = "trapezoid"
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.05
    clip: float = 0.3
    averaging: float = 0.002
    kl_weight: float = 0.02
    offset_weight: float = 1.0
    augment: bool = True
    metal_physics: Literal["curves", "spectrum"] = "curves"
    held_out: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise LsrError(f"The training's {name} is {value:g}. Give a number above zero.")
        if not 0 <= self.held_out < 1:
            raise LsrError(f"The held-out share is {self.held_out:g}. Give a share from 0 to below 1, such as 0.1.")
        if self.seed < 0:
            raise LsrError(f"The seed is {self.seed}. Give 0 or more.")

    @property
    def canvas(self) -> Grid:
        """The pixels to which the training slices are resampled."""
        return Grid.square(self.architecture.size, self.architecture.pixel_mm)

    def total_steps(self, slices: int) -> int:
        return self.steps or math.ceil(self.epochs * slices / self.batch)

    def rate_at(self, step: int, total: int) -> float:
        """The learning rate of a step, counted from 0. The schedule stretches to fit the run."""
        if self.schedule == "stairs":
            return self.rate * 0.1 ** (4 * step // total)
        warm_up = min(600, max(total / 10, 20))  # Adam's first steps would shake a trained network
        return self.rate * min(1, (step + 1) / warm_up) * min(1, 0.01 + (1 - step / total) / 0.6)

    def for_fine_tuning(self) -> Recipe:
        """A short, gentle run for a network that is already trained."""
        steps = min(self.steps or FINE_TUNING_STEPS, FINE_TUNING_STEPS)
        return dataclasses.replace(self, steps=steps, rate=FINE_TUNING_RATE * self.rate)


PRESETS = {
    "bundled": Recipe(),
    # Kabelac et al., Med Phys 2025, Appendix A.1. docs/paper.md lists what its text leaves open.
    "paper": Recipe(
        architecture=Architecture(
            size=512,
            pixel_mm=1.0,
            latent_channels=(8,),
            decoder_widths=(128, 128, 128, 64, 32, 16),
            decoder_blocks=(2, 2, 2, 2, 1),
            encoder_widths=(128, 128, 128, 64, 32, 16),
            encoder_blocks=(2, 2, 2, 2, 1),
            norm_groups=8,
            widen_in_blocks=True,
            reads_damage=False,
        ),
        steps=None,
        batch=16,
        rate=1e-3,
        schedule="stairs",
        betas=(0.9, 0.999),
        weight_decay=0.0,
        clip=0.0,
        averaging=1.0,
        offset_weight=0.0,
        augment=False,
    ),
    "tiny": Recipe(
        architecture=Architecture(
            size=64,
            pixel_mm=8.0,
            latent_channels=(4, 4),
            decoder_widths=(24, 16, 8),
            decoder_blocks=(1, 1),
            encoder_widths=(24, 16, 8),
            encoder_blocks=(1, 1),
        ),
        steps=500,
        batch=12,
        rate=4e-3,
    ),
    "sinogram-unet": Recipe(architecture=UNetArchitecture(), steps=3000, batch=8, rate=2e-3, averaging=0.01),
}


def preset_for(architecture: Architecture) -> Recipe:
    """A network's own preset, or else the recipe of the preset with the same kind of encoder."""
    for recipe in PRESETS.values():
        if recipe.architecture == architecture:
            return recipe
    return dataclasses.replace(PRESETS["bundled" if architecture.reads_damage else "paper"], architecture=architecture)
