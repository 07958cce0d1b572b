"""Spoils clean slices into what the encoder meets in a correction. It knows no other inputs than these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..prior.network import Architecture
from ..prior.prior import cut_to_field, encoder_input, ray_coverage
from ..simulation import masks
from ..simulation.exposure import expose, expose_by_curve, split_tissue
from ..simulation.implants import rod_share
from ..simulation.materials import METALS
from ..simulation.scanner import STORED_HU, metal_path
from ..tomo.fourier import FourierProjector
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.inpainting import interpolate_gaps, taper
from .chance import Chance

KINDS = ("clean", "truncation", "metal", "views")
MIX = (0, 1, 2, 1, 2, 1, 2, 3, 1, 2, 1, 2)
"""The kinds of twelve slices in a row."""
DARKEST, BRIGHTEST = (hu / 1000 + 1 for hu in STORED_HU)
PART_CHANCES = (1, 0.65, 0.35, 0.2, 0.15)


class Examples(NamedTuple):
    """The encoder's three inputs, the clean slices, and each pixel's weight in the loss: all `[slice, row, column]`."""

    image: Tensor
    raw: Tensor
    coverage: Tensor
    target: Tensor
    weight: Tensor

    def mirrored(self) -> Examples:
        return Examples(*(part.flip(-1) for part in self))

    def pick(self, slices: slice | Tensor) -> Examples:
        return Examples(*(part[slices] for part in self))


class Damager:
    """Damages slices on a network's canvas, with random strength. Lengths are in millimetres."""

    def __init__(self, architecture: Architecture, metal_physics: str, device: torch.device) -> None:
        size, pixel_mm = architecture.size, architecture.pixel_mm
        self._grid = Grid.square(size, pixel_mm)
        self._rays = Rays.parallel(size * 300 // 256, 2 * math.ceil(size * 182 / 256), pixel_mm)
        self._projector = FourierProjector(self._grid, self._rays, device)
        self._distance = torch.from_numpy(self._grid.distance_mm()).to(device)
        self._axis = torch.from_numpy(centred(size, pixel_mm)).float().to(device)
        self._expose = {"curves": self._expose_by_curve, "spectrum": self._expose_by_spectrum}[metal_physics]

    def damage(self, images: Tensor, kinds: Sequence[int]) -> Examples:
        """Give each image the damage that its index into `KINDS` names."""
        examples = Examples(*(torch.empty_like(images) for _ in Examples._fields))
        for kind, spoil in enumerate((self._clean, self._truncation, self._metal, self._views)):
            if chosen := [index for index, other in enumerate(kinds) if other == kind]:
                for whole, part in zip(examples, spoil(images[chosen]), strict=True):
                    whole[chosen] = part
        return examples

    def _fbp(self, sinograms: Tensor) -> Tensor:
        return self._projector.fbp(sinograms, "ram-lak")

    def _clean(self, images: Tensor) -> Examples:
        ones = torch.ones_like(images)
        return Examples(*encoder_input(images, ones), images, ones)

    def _truncation(self, images: Tensor) -> Examples:
        """Either a sinogram that the engine tapers itself, or a volume from a scanner that extrapolates its own way."""
        chance = Chance(images)
        radius = torch.where(chance.happens(0.6), chance.uniform(66, 120), chance.uniform(50, 244))
        source = chance.uniform()
        from_sinogram, not_extrapolated = source > 0.65, source < 0.25
        from_volume = ~from_sinogram
        reach = torch.where(from_sinogram, 0.5, chance.log_uniform(0.08, 1) * ~not_extrapolated)
        power = torch.where(from_sinogram, 1, chance.uniform(0.5, 3))
        only_cropped = from_volume & chance.happens(0.12)

        true = self._projector.project(images)
        measured = masks.within_field(self._rays, radius, images.device).expand_as(true)
        image = images + self._fbp(taper(true, measured, self._rays, reach, power) - true) * ~only_cropped
        image = torch.where(from_volume & chance.happens(0.5), image.clamp(DARKEST, BRIGHTEST), image)
        inside = self._distance <= radius
        # A sinogram, and a volume without padding, show what lies beyond the field too.
        shows_all = from_sinogram | (chance.happens(0.25) & ~only_cropped)
        image, shown = cut_to_field(image, (inside | shows_all).float())
        coverage = torch.where(shows_all, ray_coverage(self._projector, measured), shown)
        return Examples(*encoder_input(image, coverage), images, torch.where(inside, 3.0, 0.4))

    def _metal(self, images: Tensor) -> Examples:
        chance, project = Chance(images), self._projector.project
        metal = self._implants(images)
        true = project(images)
        raw = images + self._fbp(self._expose(images, true, metal_path(metal, self._projector)))
        raw = raw.clamp(DARKEST, BRIGHTEST)
        # A real scan is clipped on its own, finer grid and then resampled, which narrows and softens its metal.
        narrowed = raw.minimum(images + (BRIGHTEST - images) * (1.3 * metal + 0.25).clamp(max=1)).clamp(min=DARKEST)
        raw = raw.lerp(narrowed, chance.uniform())
        raw = raw.lerp(images + functional.avg_pool2d(raw - images, 3, 1, 1), chance.uniform(0, 0.5))

        segmented = metal.lerp(functional.max_pool2d(metal, 3, 1, 1), chance.uniform())
        trace = metal_path(segmented, self._projector) >= chance.log_uniform(0.1, 2.4)
        # A volume's rays come from its own streaked pixels; a sinogram's are the scanner's.
        reprojected = project(torch.where(self._distance < chance.uniform(170, 300), raw, images))
        rays = torch.where(chance.happens(0.7), reprojected, true)
        image = images + self._fbp(interpolate_gaps(rays, ~trace) - true)
        lost = (self._projector.back_project(trace.float()) / math.pi).clamp(0, 1)
        weight = 0.3 + (1 + 25 * lost).clamp(max=7) * (lost < 0.98)
        return Examples(*encoder_input(image, 1 - lost, raw), images, weight)

    def _implants(self, images: Tensor) -> Tensor:
        """Each pixel's share of metal: up to five rods and discs, mostly in bone, the second a twin of the first."""
        chance = Chance(images)
        odds = 1e-6 + (images > 0.8) + 40.0 * (images > 1.2) + 150.0 * (images > 1.7)
        sites = torch.multinomial(odds.flatten(1), len(PART_CHANCES), replacement=True).T[..., None, None]
        rights, downs = self._axis[sites % len(self._axis)], self._axis[sites // len(self._axis)]
        metal = torch.zeros_like(images)
        for part, (probability, right, down) in enumerate(zip(PART_CHANCES, rights, downs, strict=True)):
            if part != 1:
                turn, radius = chance.uniform(0, math.pi), chance.log_uniform(1, 7)
                if part == 0:  # it may be a prosthesis
                    radius = torch.where(chance.happens(0.25), chance.uniform(8, 26), radius)
                half_length = chance.happens(0.45) * chance.uniform(2, 30) / torch.where(radius > 8, 1 + radius / 8, 1)
            else:
                beside, gap = chance.happens(0.6), 2 * radius + chance.uniform(4, 32)
                right = torch.where(beside, rights[0] - gap * turn.sin(), right)
                down = torch.where(beside, downs[0] + gap * turn.cos(), down)
                turn = turn + chance.uniform(-0.6, 0.6)
            rod = rod_share(self._grid, right, down, turn, half_length, radius)
            metal = metal.maximum(rod * chance.happens(probability))
        return metal

    def _expose_by_curve(self, images: Tensor, true: Tensor, path: Tensor) -> Tensor:
        """What the metal adds to each ray."""
        chance = Chance(images)
        spoiled = expose_by_curve(
            true.clamp(min=0),
            path,
            torch.randn_like(true),
            density=chance.log_uniform(7, 70),
            knee_mm=chance.log_uniform(80, 3000),
            ceiling_mm=chance.uniform(380, 760).maximum(true / 2 + chance.uniform(220, 520)),
            grain=chance.log_uniform(0.004, 0.06),
        )
        return spoiled - true.clamp(min=0)

    def _expose_by_spectrum(self, images: Tensor, true: Tensor, path: Tensor) -> Tensor:
        """What the metal adds to each ray."""
        chance = Chance(images)
        tissues = {name: self._projector.project(amount) for name, amount in split_tissue(images).items()}
        which = chance.uniform(0, len(METALS)).long()
        metals = {name: path * (which == index) for index, name in enumerate(METALS)}
        kvp, photons, noise = 80 + 60 * float(torch.rand(())), chance.log_uniform(3e5, 1e7), torch.randn_like(true)
        spoiled, clean = (expose(paths, noise, kvp=kvp, photons=photons) for paths in (tissues | metals, tissues))
        return spoiled - clean

    def _views(self, images: Tensor) -> Examples:
        """A limited angle, or sparse views."""
        chance = Chance(images)
        limited = chance.happens(0.7)
        arc = masks.within_arc(self._rays, chance.uniform(0.5, 0.9), images.device, start=chance.uniform())
        sparse = masks.every_nth_view(self._rays, chance.uniform(3, 12).round(), images.device)
        kept = torch.where(limited, arc, sparse).float()
        share = kept.mean(1, keepdim=True)
        image = self._fbp(self._projector.project(images) * kept) / torch.where(limited, 1, share)
        return Examples(*encoder_input(image, share), images, torch.ones_like(images))
