"""A small network that tells how far beyond the edge of the field the skin lies.

It reads a slice along spokes from the field's centre, so its answer is an outline and cannot be a blur. Spoke 0 points
to the patient's front and the others follow clockwise, so reversing their order mirrors the patient. Tensors are
`[slice, spoke, ...]`, lengths are in mm, and images hold attenuation relative to water at about 2 mm resolution.
"""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

BUNDLED_SKIN = Path(__file__).with_name("skin.safetensors")
SPOKES = 128
SAMPLES = 32  # along each spoke
MARGIN_MM = 2.5  # the last pixels of a field mix with the padding, and are not read
FAT = 0.9
WIDTHS = 48, 64, 96, 128  # channels for 128, 64, 32 and 16 spokes
TYPICAL_RADIUS_MM = 150.0


def spoke_angles(count: int = SPOKES, device: torch.device | None = None) -> Tensor:
    """Radians, clockwise from the front."""
    return (torch.arange(count, device=device) + 0.5) * (2 * torch.pi / count)


def sample_radii(edge_mm: Tensor) -> Tensor:
    """`[slice, spoke, sample]`: where each spoke is read, from the field's edge inward. Samples crowd at the edge."""
    place = torch.arange(SAMPLES, device=edge_mm.device) / SAMPLES
    return (edge_mm[..., None] - MARGIN_MM) * (1 - 0.25 * place - 0.75 * place**2)


def unbroken_mm(shares: Tensor, radii_mm: Tensor) -> Tensor:
    """How far along each spoke a material lasts from the first sample on, given its share of every sample."""
    return torch.trapezoid(shares.cummin(-1).values, radii_mm).abs()


class Block(nn.Module):
    """Two convolutions around the ring of spokes, beside a shortcut. The first may also see the mirrored spoke."""

    def __init__(self, width: int, *, mirrors: bool = False) -> None:
        super().__init__()
        self.mirrors = mirrors
        self.norm = nn.LayerNorm(width)
        self.first = nn.Linear((5 if mirrors else 3) * width, width)
        self.second = nn.Linear(3 * width, width)
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        seen = self.norm(features)
        distant = [seen.flip(1), seen.mean(1, keepdim=True).expand_as(seen)] if self.mirrors else []
        hidden = functional.silu(self.first(torch.cat([*_neighbours(seen), *distant], -1)))
        return features + self.second(torch.cat(_neighbours(hidden), -1))


def _neighbours(features: Tensor) -> list[Tensor]:
    return [features.roll(1, 1), features, features.roll(-1, 1)]


class SkinNetwork(nn.Module):
    """A U-Net around the ring of spokes."""

    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(WIDTHS))
        self.stem = nn.Linear(3 * SAMPLES + 6, WIDTHS[0])
        self.down_blocks = nn.ModuleList(Block(width, mirrors=width == WIDTHS[-2]) for width in WIDTHS[:-1])
        self.halvings = nn.ModuleList(nn.Linear(2 * fine, coarse) for fine, coarse in pairs)
        self.middle = nn.Sequential(*(Block(WIDTHS[-1], mirrors=True) for _ in range(2)))
        self.doublings = nn.ModuleList(nn.Linear(coarse, 2 * fine) for fine, coarse in pairs)
        self.up_blocks = nn.ModuleList(Block(width) for width in WIDTHS[:-1])
        self.head = nn.Linear(WIDTHS[0], 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, samples: Tensor, edge_mm: Tensor) -> tuple[Tensor, Tensor]:
        """The skin's distance beyond the edge, negative inside it, and the mean error to expect of that.

        Args:
            samples: The slices at `sample_radii`.
            edge_mm: The distance of the field's edge from its centre, along each spoke.
        """
        radius_mm = edge_mm.mean(1, keepdim=True)
        features = self.stem(_inputs(samples, edge_mm, radius_mm))
        skips = []
        for block, halve in zip(self.down_blocks, self.halvings, strict=True):
            skips.append(block(features))
            features = halve(skips[-1].reshape(len(samples), features.shape[1] // 2, -1))
        features = self.middle(features)
        for block, double, skip in zip(self.up_blocks[::-1], self.doublings[::-1], skips[::-1], strict=True):
            features = block(skip + double(features).view_as(skip))
        distance, log_error = self.head(features).unbind(-1)
        return 0.1 * radius_mm * distance, 0.03 * radius_mm * log_error.clamp(-4, 4).exp()


def air_depth_mm(samples: Tensor, edge_mm: Tensor) -> Tensor:
    """How far each spoke runs through air from its first sample inward."""
    return unbroken_mm(1 - (samples / FAT).clamp(0, 1), sample_radii(edge_mm))


def load_skin(device: torch.device) -> SkinNetwork:
    network = SkinNetwork()
    network.load_state_dict(load_file(BUNDLED_SKIN))
    return network.to(device).requires_grad_(False)


def _inputs(samples: Tensor, edge_mm: Tensor, radius_mm: Tensor) -> Tensor:
    """Three windows (air to water, fat to muscle, bone), the depth of the skin that is seen, and the spoke's place."""
    solid = samples.clamp(0, 1)
    windows = 2 * solid - 1, torch.tanh(10 * (samples - 0.97)) * solid, 3 * (samples - 1.12).clamp(0, 0.7)
    air_depth = air_depth_mm(samples, edge_mm) / radius_mm
    angles = spoke_angles(device=samples.device).expand_as(edge_mm)
    size = (radius_mm / TYPICAL_RADIUS_MM).log().expand_as(edge_mm)
    scalars = 4 * air_depth, 3 * torch.tanh(10 * air_depth), 2 * angles.cos(), 2 * angles.sin(), 3 * size
    return torch.cat([*windows, torch.stack([*scalars, 10 * (edge_mm / radius_mm - 1)], -1)], -1)
