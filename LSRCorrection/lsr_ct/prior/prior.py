"""The trained network as the tasks use it, and what its encoder is shown, in training and correction alike.

Images are `[slice, row, column]` on the prior's canvas, in attenuation relative to water.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..tomo.geometry import Grid
from ..tomo.projector import Projector
from ..tomo.resampling import blur
from .adapter import Adapter
from .model_file import load_model
from .network import Architecture

TRAINED_RANGE = -0.024, 4.071  # the encoder knows scans that run from -1024 to 3071 HU
WHOLE_PIXEL = 0.95  # a pixel that lies less inside the field is not shown
ALL_RAYS = 0.995  # back projection leaves a ripple on full coverage
_MASK_BLUR_BINS = 0.6  # keeps the edge of the measured rays from ringing
_VIEWS_PER_PIXEL = 300 / 256  # across the canvas, in the half turn that damages the training slices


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
    """The three planes, within the ranges that the encoder was trained on."""
    raw = image if raw is None else raw.clamp(*TRAINED_RANGE)
    return EncoderInput(image, raw, coverage.clamp(0, 1).expand_as(image))


def training_views(architecture: Architecture) -> int:
    """The parallel views of a full scan, as the encoder knows it."""
    return int(architecture.size * _VIEWS_PER_PIXEL)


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
    coverage = projector.back_project(blur(measured, (0, _MASK_BLUR_BINS))) / torch.pi
    return torch.where(coverage > ALL_RAYS, 1, coverage.clamp(min=0))


@dataclass(frozen=True)
class Encoding:
    """The encoder's answer for some slices.

    Attributes:
        latents: `[slice, coordinate]`.
        decoded: What they decode to.
        images: The best guess, which may average several passes.
    """

    latents: Tensor
    decoded: Tensor
    images: Tensor


class Prior:
    """Images are `[slice, row, column]` on a square canvas, and all of a slice's latents are one vector.

    Args:
        path: A model file, or `None` for the bundled one.
        adapter: Applied only if it was trained on that model.
    """

    def __init__(self, path: str | None, device: torch.device, adapter: Adapter | None = None) -> None:
        network, self.sha256 = load_model(path)
        self.architecture = network.architecture
        self._network = network.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]
        if adapter and adapter.model_sha256 == self.sha256:
            adapter.merge_into(self._network)
        self._sizes = [math.prod(shape) for shape in self.architecture.latent_shapes]

    def canvas(self, zoom: float = 1.0) -> Grid:
        """The network's pixels, at `zoom` times the size that it was trained on."""
        return Grid.square(self.architecture.size, self.architecture.pixel_mm * zoom)

    def encode(self, image: Tensor, coverage: Tensor, raw: Tensor | None = None, *, mirror: bool = False) -> Encoding:
        """See `EncoderInput`. With `mirror`, the guess is the mean with that for the left-right mirror image."""
        planes = [plane[:, None] for plane in encoder_input(image, coverage, raw)]
        decoded, latents, _ = self._network.encode(*planes)
        images = decoded
        if mirror:
            images = (decoded + self._network.encode(*(plane.flip(-1) for plane in planes))[0].flip(-1)) / 2
        return Encoding(torch.cat([latent.flatten(1) for latent in latents], 1), decoded[:, 0], images[:, 0])

    def decode(self, latents: Tensor) -> Tensor:
        """D(z), from `[slice, coordinate]` to images."""
        parts = zip(latents.split(self._sizes, 1), self.architecture.latent_shapes, strict=True)
        levels = [part.reshape(-1, *shape).contiguous(memory_format=torch.channels_last) for part, shape in parts]
        return self._network.decode(levels)[:, 0]
