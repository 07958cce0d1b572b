"""A trained network as the search and the tasks use it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..tomo.geometry import Grid
from .inputs import encoder_input
from .model_file import load_model


@dataclass(frozen=True)
class Estimate:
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
    """Images are `[slice, row, column]` on a square canvas, and all of a slice's latents are one vector."""

    def __init__(self, path: str | None, device: torch.device) -> None:
        network, self.sha256 = load_model(path)
        self.architecture = network.architecture
        self._network = network.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]
        self._sizes = [math.prod(shape) for shape in self.architecture.latent_shapes]

    def canvas(self, zoom: float = 1.0) -> Grid:
        """The network's pixels, at `zoom` times the size that it was trained on."""
        return Grid.square(self.architecture.size, self.architecture.pixel_mm * zoom)

    def encode(self, image: Tensor, coverage: Tensor, raw: Tensor | None = None, *, mirror: bool = False) -> Estimate:
        """See `EncoderInput`. With `mirror`, the guess is the mean with that for the left-right mirror image."""
        planes = [plane[:, None] for plane in encoder_input(image, coverage, raw)]
        decoded, latents, _ = self._network.encode(*planes)
        images = decoded
        if mirror:
            images = (decoded + self._network.encode(*(plane.flip(-1) for plane in planes))[0].flip(-1)) / 2
        return Estimate(torch.cat([latent.flatten(1) for latent in latents], 1), decoded[:, 0], images[:, 0])

    def decode(self, latents: Tensor) -> Tensor:
        parts = zip(latents.split(self._sizes, 1), self.architecture.latent_shapes, strict=True)
        levels = [part.reshape(-1, *shape).contiguous(memory_format=torch.channels_last) for part, shape in parts]
        return self._network.decode(levels)[:, 0]
