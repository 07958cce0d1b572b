"""A multi-scale variational autoencoder of CT slices.

The decoder sees latents only and makes only uncorrupted slices. The encoder also accepts a damaged slice, so that one
pass gives the search a good start. Images are `[slice, 1, row, column]` of attenuation relative to water.
"""

from __future__ import annotations

import math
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
        latent_channels: Channels of each level's latent. The finer levels may have none.
        decoder_widths: Channels at each level, and last at half the canvas's resolution. Likewise `encoder_widths`.
        decoder_blocks: Residual blocks at each level. Likewise `encoder_blocks`.
        norm_groups: Groups of the normalisation that opens each residual block; 0 for none.
        widen_in_blocks: The residual blocks change the number of channels. If not, the changes of resolution do.
        reads_damage: The encoder was taught on damaged slices. If not, it takes every slice for a clean one.
    """

    size: int = 256
    pixel_mm: float = 2.0
    latent_channels: tuple[int, ...] = (8, 8, 8, 4)
    decoder_widths: tuple[int, ...] = (128, 96, 64, 48, 16)
    decoder_blocks: tuple[int, ...] = (3, 2, 2, 1)
    encoder_widths: tuple[int, ...] = (192, 160, 96, 64, 32)
    encoder_blocks: tuple[int, ...] = (3, 2, 2, 2)
    norm_groups: int = 0
    widen_in_blocks: bool = False
    reads_damage: bool = True

    def __post_init__(self) -> None:
        levels = len(self.decoder_blocks)
        lengths = len(self.encoder_blocks), len(self.decoder_widths) - 1, len(self.encoder_widths) - 1
        if set(lengths) != {levels} or not 0 < len(self.latent_channels) <= levels:
            raise ValueError("The widths, blocks and latents do not describe the same levels.")
        if self.size <= 0 or self.size % (2 << levels) or not 0 < self.pixel_mm < math.inf:
            raise ValueError("The canvas does not halve evenly at each level, or its pixels have no size.")

    @property
    def coarsest(self) -> int:
        """Pixels along each side of the coarsest level."""
        return self.size >> len(self.decoder_widths)

    def part(self, share: float) -> int:
        """The side of a smaller canvas that can be encoded, about this share of the whole."""
        return max(round(share * self.coarsest), 1) << len(self.decoder_widths)

    @property
    def latent_shapes(self) -> list[tuple[int, int, int]]:
        return [(c, self.coarsest << i, self.coarsest << i) for i, c in enumerate(self.latent_channels)]


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


class Residual(nn.Module):
    """x + conv(silu(conv(silu(norm(x))))), where x passes a 1 x 1 convolution if the number of channels changes.

    The last convolution starts at zero, so that a deep stack starts near the identity.
    """

    def __init__(self, inputs: int, groups: int = 0, outputs: int | None = None) -> None:
        super().__init__()
        outputs = outputs or inputs
        self.norm = nn.GroupNorm(groups, inputs) if groups else nn.Identity()
        self.first = convolution(inputs, outputs)
        self.second = convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else convolution(inputs, outputs, kernel=1)
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.second(functional.silu(self.first(functional.silu(self.norm(features)))))


def residuals(inputs: int, count: int, groups: int, outputs: int | None = None) -> nn.Sequential:
    """A stack of blocks, of which the first changes the number of channels."""
    outputs = outputs or inputs
    return nn.Sequential(*(Residual(outputs if place else inputs, groups, outputs) for place in range(count)))


def doubling(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(convolution(inputs, 4 * outputs, kernel=1), nn.PixelShuffle(2))


class Decoder(nn.Module):
    """Grows a learned constant into a slice, taking in one latent at each level."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, side, groups = architecture.decoder_widths, architecture.coarsest, architecture.norm_groups
        self.constant = nn.Parameter(0.1 * torch.randn(1, widths[0], side, side))
        self.injections = nn.ModuleList(convolution(c, widths[i]) for i, c in enumerate(architecture.latent_channels))
        between = widths[1:] if architecture.widen_in_blocks else widths  # channels after a level's blocks
        self.stages = nn.ModuleList(
            nn.Sequential(residuals(widths[i], count, groups, between[i]), doubling(between[i], widths[i + 1]))
            for i, count in enumerate(architecture.decoder_blocks)
        )
        self.to_image = nn.Sequential(Residual(widths[-1], groups), convolution(widths[-1], 4), nn.PixelShuffle(2))

    def advance(self, level: int, features: Tensor, latent: Tensor) -> Tensor:
        return self.stages[level](features + 0.1 * self.injections[level](latent))

    def finish(self, features: Tensor) -> Tensor:
        """From the last level that has a latent to the image."""
        for level in range(len(self.injections), len(self.stages)):
            features = self.stages[level](features)
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 would round soft tissue to 4 or 8 HU
            return self.to_image(features.float())

    def forward(self, latents: Sequence[Tensor]) -> Tensor:
        features: Tensor = self.constant
        for level, latent in enumerate(latents):
            features = self.advance(level, features, latent)
        return self.finish(features)


class Encoder(nn.Module):
    """Reads a slice from fine to coarse, then chooses each level's latent in view of what is already decoded."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, side, groups = architecture.encoder_widths, architecture.coarsest, architecture.norm_groups
        levels = range(len(architecture.latent_channels))
        self.reads_damage = architecture.reads_damage
        planes = 6 if self.reads_damage else 2
        self.stem = nn.Sequential(
            nn.PixelUnshuffle(2), convolution(4 * planes, widths[-1]), Residual(widths[-1], groups)
        )
        between = widths[1:] if architecture.widen_in_blocks else widths  # channels before a level's blocks
        self.descents = nn.ModuleList(
            nn.Sequential(
                convolution(widths[i + 1], between[i], stride=2), residuals(between[i], count, groups, widths[i])
            )
            for i, count in enumerate(architecture.encoder_blocks)
        )
        self.position = nn.Parameter(torch.zeros(1, widths[0], side, side))
        self.ascents = nn.ModuleList(doubling(widths[i], widths[i + 1]) for i in levels[:-1])
        self.views = nn.ModuleList(convolution(architecture.decoder_widths[i], widths[i], kernel=1) for i in levels)
        self.mixers = nn.ModuleList(residuals(widths[i], 2, groups) for i in levels)
        self.heads = nn.ModuleList(convolution(widths[i], 2 * architecture.latent_channels[i]) for i in levels)

    def read(self, image: Tensor, raw: Tensor, coverage: Tensor) -> list[Tensor]:
        """Features for each latent, coarsest first. Each input comes twice: whole, and stretched where it matters."""
        images = (image, raw) if self.reads_damage else (image,)
        planes = [plane for x in images for plane in (x.clamp(-2, 6) - 0.5, torch.tanh(4 * (x - 1)))]
        if self.reads_damage:
            planes += [coverage, torch.tanh(8 * (1 - coverage))]
        features = self.stem(torch.cat(planes, 1))
        pyramid: list[Tensor] = []
        for descent in reversed(self.descents):
            features = descent(features)
            pyramid.insert(0, features)
        return pyramid[: len(self.heads)]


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
            image: A classical first correction. One of `Architecture.part` pixels counts as the canvas's middle.
            raw: The slice with its metal and streaks, or else `image` again.
            coverage: The share of each pixel's rays that were measured.
            noise: For training, per slice: 1 to sample the latents and 0 to take their mean.
        """
        encoder, decoder = self.encoder, self.decoder
        side = image.shape[-1] >> len(self.architecture.decoder_widths)
        features = _middle(decoder.constant, side)
        context = _middle(encoder.position, side)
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
        return decoder.finish(features), latents, divergence


def _middle(features: Tensor, side: int) -> Tensor:
    first = (features.shape[-1] - side) // 2
    return features[..., first : first + side, first : first + side]
