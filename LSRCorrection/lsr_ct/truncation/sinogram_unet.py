"""A U-Net that extends truncated sinograms: the learned rival in Table 1 of Kabelac et al. (Med Phys 2025).

Unlike the prior, it knows one scanner and one field. So only `lsr evaluate` uses it, and no weights are bundled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..prior.model_file import architecture_in, load_weights, save_network
from ..prior.network import Residual, convolution, doubling
from ..tomo.extrapolation import water_cylinder
from ..tomo.geometry import Rays
from ..tomo.inpainting import interpolate_gaps

KIND = "sinogram-unet"
UNET_VERSION = 1
TYPICAL_RAY_MM = 200.0  # of water; it brings a trunk's rays near 1
FADE_MM = 20.0  # over which the step at the field's edge dies away: five coarse bins, which the network resolves


@dataclass(frozen=True, kw_only=True)
class UNetArchitecture:
    """The shape of a sinogram U-Net, and the scans that it is made for.

    Attributes:
        size, pixel_mm: The canvas of the slices that training projects.
        views, bins: The coarse sinogram on which it works.
        widths: Channels of each level, from half that resolution downward.
        fom_radius_mm: The radius of the field of measurement.
    """

    size: int = 128
    pixel_mm: float = 4.0
    views: int = 96
    bins: int = 128
    widths: tuple[int, ...] = (24, 48, 64, 96)
    fom_radius_mm: float = 75.0
    reads_damage: ClassVar[bool] = False  # It is given clean slices, and truncates their rays itself.


class SinogramUNet(nn.Module):
    """The U-Net (Ronneberger et al., MICCAI 2015), with a residual block at each level."""

    def __init__(self, architecture: UNetArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        widths = architecture.widths
        self.stem = nn.Sequential(nn.PixelUnshuffle(2), convolution(4 * 4, widths[0]), Residual(widths[0]))
        self.descents = nn.ModuleList(
            nn.Sequential(convolution(fine, coarse, stride=2), Residual(coarse)) for fine, coarse in pairwise(widths)
        )
        self.bottom = nn.Sequential(Residual(widths[-1]), Residual(widths[-1]))
        self.ascents = nn.ModuleList(doubling(coarse, fine) for fine, coarse in pairwise(widths))
        self.merges = nn.ModuleList(Residual(width) for width in widths[:-1])
        head = convolution(widths[0], 4)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        self.head = nn.Sequential(head, nn.PixelShuffle(2))

    def forward(self, sinograms: Tensor, rays: Rays) -> Tensor:
        """Whole sinograms `[slice, view, bin]` in mm of water, from only those of their bins that lie in the field.

        The network adds to the water-cylinder extrapolation, and also sees its edges, the mask and each view's angle.
        """
        inside_mm = self.architecture.fom_radius_mm - rays.centre_bin_mm / 2
        measured = torch.tensor(abs(rays.distances_mm) <= inside_mm, device=sinograms.device).expand_as(sinograms)
        extrapolated = water_cylinder(sinograms, measured, rays) / TYPICAL_RAY_MM
        edges = 10 * extrapolated.diff(prepend=extrapolated[..., :1]) * measured
        angle = torch.linspace(-1, 1, sinograms.shape[1], device=sinograms.device)[:, None].expand_as(sinograms)
        features = self.stem(torch.stack([extrapolated, edges, measured.float(), angle], 1))
        skips = []
        for descent in self.descents:
            skips.append(features)
            features = descent(features)
        features = self.bottom(features)
        for ascent, merge in zip(self.ascents[::-1], self.merges[::-1], strict=True):
            features = merge(ascent(features) + skips.pop())
        return TYPICAL_RAY_MM * (extrapolated + self.head(features)[:, 0])

    @torch.no_grad()
    def extend(self, sinograms: Tensor, measured: Tensor, rays: Rays) -> Tensor:
        """M q + (1 - M) U(q) on the scanner's own rays, joined to the measured ones without a step.

        Args:
            sinograms, measured: q in mm of water and M, `[slice, view, bin]`.
            rays: Those that the network was trained for, with any number of views and bins.
        """
        views, bins = self.architecture.views, self.architecture.bins
        angles = tuple(rays.angles[view * len(rays.angles) // views] for view in range(views))
        coarse_rays = dataclasses.replace(rays, angles=angles, bins=bins, bin_mm=rays.bin_mm * rays.bins / bins)
        filled = interpolate_gaps(sinograms, measured)[:, None]
        coarse = functional.interpolate(filled, (views, bins), mode="bilinear", antialias=True)[:, 0]
        generated = functional.interpolate(self(coarse, coarse_rays)[:, None], rays.shape, mode="bicubic")[:, 0]

        beyond_mm = sinograms.new_tensor(abs(rays.distances_mm) - self.architecture.fom_radius_mm).clamp(min=0)
        step = interpolate_gaps(sinograms - generated, measured) * torch.exp(-beyond_mm / FADE_MM)
        return torch.where(measured, sinograms, (generated + step).clamp(min=0))


def save_unet(network: SinogramUNet, path: str | Path, training: Mapping[str, object] | None = None) -> None:
    save_network(network, path, KIND, UNET_VERSION, training)


def load_unet(path: str | Path) -> tuple[SinogramUNet, str]:
    """The network in a file, and the file's SHA-256."""
    return load_weights(
        Path(path), KIND, UNET_VERSION, lambda metadata: SinogramUNet(UNetArchitecture(**architecture_in(metadata)))
    )
