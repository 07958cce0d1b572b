"""What the encoder is shown. Training and every correction build it here, so that the two cannot drift apart.

Images are `[slice, row, column]` on the prior's canvas, in attenuation relative to water.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..tomo.projector import Projector
from ..tomo.resampling import blur

TAUGHT_RANGE = -0.024, 4.071  # the encoder knows scans that run from -1024 to 3071 HU
WHOLE_PIXEL = 0.95  # a pixel that lies less inside the field is not shown
ALL_RAYS = 0.995  # back projection leaves a ripple on full coverage


class EncoderInput(NamedTuple):
    """The encoder's three planes.

    Attributes:
        image: A classical first correction.
        raw: The slice with its metal and streaks, or else `image` again.
        coverage: The share of each pixel's rays that were measured.
    """

    image: Tensor
    raw: Tensor
    coverage: Tensor


def encoder_input(image: Tensor, coverage: Tensor, raw: Tensor | None = None) -> EncoderInput:
    """The three planes, within the ranges that the encoder was taught."""
    raw = image if raw is None else raw.clamp(*TAUGHT_RANGE)
    return EncoderInput(image, raw, coverage.clamp(0, 1).expand_as(image))


def cut_to_field(weighted: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The image and the coverage of a finished slice, with no blur across the edge of its field.

    Args:
        weighted: The slice on the canvas, with zero having been put outside the field.
        share: How much of each pixel lies inside the field.
    """
    shown = (share > WHOLE_PIXEL).float()
    return weighted / share.clamp(min=WHOLE_PIXEL) * shown, shown


def ray_coverage(projector: Projector, measured: Tensor) -> Tensor:
    """The share of each pixel's rays that `measured`, `[slice, view, bin]`, marks."""
    coverage = projector.back_project(blur(measured, (0, 0.6))) / torch.pi
    return torch.where(coverage > ALL_RAYS, 1, coverage.clamp(min=0))
