"""A multi-scale variational autoencoder of CT slices.

The decoder sees latents only and makes only uncorrupted slices. The encoder also accepts a damaged slice, so that one
pass gives the search a good start. Images are `[slice, 1, row, column]` of attenuation relative to water.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shape of a network. Tuples run from the coarsest level to the finest; each level doubles the resolution.

    Attributes:
        size: Pixels along each side of the canvas.
        pixel_mm: The pixel size of the training slices.
        latent_channels: Channels of each level's latent.
        decoder_widths: Channels at each level, and last at half the canvas's resolution. Likewise `encoder_widths`.
        decoder_blocks: Residual blocks at each level. Likewise `encoder_blocks`.
    """

    size: int = 256
    pixel_mm: float = 2.0
    latent_channels: tuple[int, ...] = (8, 8, 8, 4)
    decoder_widths: tuple[int, ...] = (128, 96, 64, 48, 16)
    decoder_blocks: tuple[int, ...] = (3, 2, 2, 1)
    encoder_widths: tuple[int, ...] = (192, 160, 96, 64, 32)
    encoder_blocks: tuple[int, ...] = (3, 2, 2, 2)

    @property
    def coarsest(self) -> int:
        """Pixels along each side of the coarsest level."""
        return self.size >> len(self.decoder_widths)

    @property
    def latent_shapes(self) -> list[tuple[int, int, int]]:
        return [(c, self.coarsest << i, self.coarsest << i) for i, c in enumerate(self.latent_channels)]


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


class Residual(nn.Module):
    """Two convolutions beside a shortcut. It starts as the identity plus a bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = convolution(width, width)
        self.second = convolution(width, width)
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(functional.silu(self.first(functional.silu(features))))


def residuals(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(width) for _ in range(count)))


def doubling(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(convolution(inputs, 4 * outputs, kernel=1), nn.PixelShuffle(2))


class Decoder(nn.Module):
    """Grows a learned constant into a slice, taking in one latent at each level."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, side = architecture.decoder_widths, architecture.coarsest
        self.constant = nn.Parameter(0.1 * torch.randn(1, widths[0], side, side))
        self.injections = nn.ModuleList(convolution(c, widths[i]) for i, c in enumerate(architecture.latent_channels))
        self.stages = nn.ModuleList(
            nn.Sequential(residuals(widths[i], count), doubling(widths[i], widths[i + 1]))
            for i, count in enumerate(architecture.decoder_blocks)
        )
        self.to_image = nn.Sequential(Residual(widths[-1]), convolution(widths[-1], 4), nn.PixelShuffle(2))

    def advance(self, level: int, features: Tensor, latent: Tensor) -> Tensor:
        return self.stages[level](features + 0.1 * self.injections[level](latent))

    def forward(self, latents: Sequence[Tensor]) -> Tensor:
        features: Tensor = self.constant
        for level, latent in enumerate(latents):
            features = self.advance(level, features, latent)
        return self.to_image(features)


class Encoder(nn.Module):
    """Reads a slice from fine to coarse, then chooses each level's latent in view of what is already decoded."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, side = architecture.encoder_widths, architecture.coarsest
        levels = range(len(architecture.latent_channels))
        self.stem = nn.Sequential(nn.PixelUnshuffle(2), convolution(24, widths[-1]), Residual(widths[-1]))
        self.descents = nn.ModuleList(
            nn.Sequential(convolution(widths[i + 1], widths[i], stride=2), residuals(widths[i], count))
            for i, count in enumerate(architecture.encoder_blocks)
        )
        self.position = nn.Parameter(torch.zeros(1, widths[0], side, side))
        self.ascents = nn.ModuleList(doubling(widths[i], widths[i + 1]) for i in levels[:-1])
        self.views = nn.ModuleList(convolution(architecture.decoder_widths[i], widths[i], kernel=1) for i in levels)
        self.mixers = nn.ModuleList(residuals(widths[i], 2) for i in levels)
        self.heads = nn.ModuleList(convolution(widths[i], 2 * architecture.latent_channels[i]) for i in levels)

    def read(self, image: Tensor, raw: Tensor, coverage: Tensor) -> list[Tensor]:
        """The features of each level, coarsest first. Each input comes twice: whole, and stretched where it matters."""
        planes = [plane for x in (image, raw) for plane in (x.clamp(-2, 6) - 0.5, torch.tanh(4 * (x - 1)))]
        features = self.stem(torch.cat([*planes, coverage, torch.tanh(8 * (1 - coverage))], 1))
        pyramid: list[Tensor] = []
        for descent in reversed(self.descents):
            features = descent(features)
            pyramid.insert(0, features)
        return pyramid


class Network(nn.Module):
    """An encoder and its decoder."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = Encoder(architecture)
        self.decoder = Decoder(architecture)

    def decode(self, latents: Sequence[Tensor]) -> Tensor:
        return self.decoder(latents)

    def encode(
        self, image: Tensor, raw: Tensor, coverage: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Estimate the uncorrupted slices. Returns them, their latents, and each one's KL divergence.

        Args:
            image: A classical first correction.
            raw: The slice with its metal and streaks, or else `image` again.
            coverage: The share of each pixel's rays that were measured.
            noise: For training, per slice: 1 to sample the latents and 0 to take their mean.
        """
        encoder, decoder = self.encoder, self.decoder
        features: Tensor = decoder.constant
        context: Tensor = encoder.position
        latents, divergence = [], image.new_zeros(len(image))
        for level, seen in enumerate(encoder.read(image, raw, coverage)):
            context = encoder.ascents[level - 1](context) if level else context
            context = encoder.mixers[level](seen + encoder.views[level](features) + context)
            mean, log_spread = encoder.heads[level](context).float().chunk(2, 1)
            latent = 4 * mean
            if noise is not None:
                log_spread = (log_spread - 1).clamp(-6, 1)
                spread_cost = (2 * log_spread).exp() - 1 - 2 * log_spread
                divergence = divergence + 0.5 * (latent**2 + noise * spread_cost).sum((1, 2, 3))
                latent = latent + noise * log_spread.exp() * torch.randn_like(latent)
            latents.append(latent)
            features = decoder.advance(level, features, latent)
        return decoder.to_image(features), latents, divergence
