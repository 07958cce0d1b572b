"""Spoils clean slices into what the encoder meets in a correction. It knows no other inputs than these.

Each kind of damage is a record of parameters, `[slice, 1, 1]` unless said otherwise, which `draw` fills and the
simulator's stages apply. The ranges are those with which the bundled prior was trained. Lengths are in mm.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..prior.prior import EncoderInput, cut_to_field, encoder_input, ray_coverage
from ..simulation.exposure import Exposure, expose_by_curve
from ..simulation.hardware import Part, rod
from ..simulation.implants import SHORTEST_ROD_MM, metal_paths
from ..simulation.materials import METALS
from ..simulation.scanner import STORED_HU, every_nth_view, tissue_paths, transmit, within_arc, within_field
from ..tomo.backends import make_projector
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.inpainting import interpolate_gaps, taper
from ..tomo.projector import Projector
from ..tomo.units import attenuation
from .augmentation import BatchRandom

KINDS = ("clean", "truncation", "metal", "views")
MIX = (0, 1, 2, 1, 2, 1, 2, 3, 1, 2, 1, 2)
"""The kinds of twelve slices in a row."""
VIEWS_PER_PIXEL, BINS_PER_PIXEL = 300 / 256, 364 / 256  # across the canvas; the bins reach its corners
DARKEST, BRIGHTEST = (attenuation(float(hu)) for hu in STORED_HU)
FILTER = "ram-lak"
ROD_CHANCES = (1, 0.65, 0.35, 0.2, 0.15)  # of a slice having a first, a second, ... piece of metal
INSIDE_WEIGHT, OUTSIDE_WEIGHT = 3.0, 0.4  # in the loss: the field can be recovered, and the rest only guessed


class Examples(NamedTuple):
    """The encoder's three inputs, the clean slices and each pixel's weight in the loss, all `[slice, row, column]`.

    `kind`, `[slice, 1, 1]`, indexes `KINDS`.
    """

    image: Tensor
    raw: Tensor
    coverage: Tensor
    target: Tensor
    weight: Tensor
    kind: Tensor

    def mirrored(self) -> Examples:
        return Examples(*(part.flip(-1) for part in self))

    def pick(self, slices: slice) -> Examples:
        return Examples(*(part[slices] for part in self))


class Damager:
    """Damages slices on a network's canvas at random. See `Recipe` for `metal_physics`."""

    def __init__(self, canvas: Grid, metal_physics: str, device: torch.device) -> None:
        size = canvas.shape[0]
        rays = Rays.parallel(int(size * VIEWS_PER_PIXEL), 2 * math.ceil(size * BINS_PER_PIXEL / 2), canvas.pixel_mm[0])
        self._projector = make_projector(canvas, rays, device=device)
        self._by_spectrum = metal_physics == "spectrum"

    def damage(self, images: Tensor, kinds: Sequence[int]) -> Examples:
        """Give each image the damage that its index into `KINDS` names."""
        ones = torch.ones_like(images)
        image, raw, coverage = (plane.clone() for plane in encoder_input(images, ones))
        weight = ones.clone()
        for number in sorted(set(kinds) - {KINDS.index("clean")}):
            rows = [row for row, kind in enumerate(kinds) if kind == number]
            drawn = self._draw(KINDS[number], images[rows])
            (image[rows], raw[rows], coverage[rows]), weight[rows] = drawn.apply(images[rows], self._projector)
        return Examples(image, raw, coverage, images, weight, torch.tensor(kinds, device=images.device).view(-1, 1, 1))

    def _draw(self, kind: str, images: Tensor) -> Truncation | Metal | MissingViews:
        if kind == "metal":
            return Metal.draw(images, self._projector.grid, self._by_spectrum)
        return (Truncation if kind == "truncation" else MissingViews).draw(BatchRandom(images))


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """Either a sinogram that the engine tapers itself, or a volume from a scanner that extrapolates its own way.

    Attributes:
        reach, power: Of the extrapolation; see `taper`. A reach of 0 is none.
        only_cropped: The rays were complete, and the volume merely ends at the field.
        clipped: The volume is stored on a 12-bit scale.
        shows_all: What lies beyond the field is shown too, as from a sinogram or in a volume without padding.
    """

    radius_mm: Tensor
    reach: Tensor
    power: Tensor
    only_cropped: Tensor
    clipped: Tensor
    shows_all: Tensor

    @classmethod
    def draw(cls, random: BatchRandom) -> Truncation:
        source = random.uniform()
        from_sinogram = source > 0.65
        extrapolated = source > 0.25
        only_cropped = ~from_sinogram & random.happens(0.12)
        return cls(
            radius_mm=torch.where(random.happens(0.6), random.uniform(66, 120), random.uniform(50, 244)),
            reach=torch.where(from_sinogram, 0.5, random.log_uniform(0.08, 1) * extrapolated),
            power=torch.where(from_sinogram, 1, random.uniform(0.5, 3)),
            only_cropped=only_cropped,
            clipped=~from_sinogram & random.happens(0.5),
            shows_all=from_sinogram | (random.happens(0.25) & ~only_cropped),
        )

    def apply(self, images: Tensor, projector: Projector) -> tuple[EncoderInput, Tensor]:
        """The encoder's input, and each pixel's weight in the loss. Likewise for the other kinds."""
        true = projector.project(images)
        measured = within_field(projector.rays, self.radius_mm, images.device).expand_as(true)
        extrapolated = taper(true, measured, projector.rays, self.reach, self.power)
        image = images + projector.fbp(extrapolated - true, FILTER) * ~self.only_cropped
        image = torch.where(self.clipped, image.clamp(DARKEST, BRIGHTEST), image)
        inside = images.new_tensor(projector.grid.distance_mm()) <= self.radius_mm
        image, shown = cut_to_field(image, (inside | self.shows_all).float())
        coverage = torch.where(self.shows_all, ray_coverage(projector, measured), shown)
        return encoder_input(image, coverage), torch.where(inside, INSIDE_WEIGHT, OUTSIDE_WEIGHT)


@dataclass(frozen=True, kw_only=True)
class MissingViews:
    """Where `is_limited`, a run of views: see `within_arc`. Elsewhere every `view_step`th view."""

    is_limited: Tensor
    share: Tensor
    start: Tensor
    view_step: Tensor

    @classmethod
    def draw(cls, random: BatchRandom) -> MissingViews:
        return cls(
            is_limited=random.happens(0.7),
            share=random.uniform(0.5, 0.9),
            start=random.uniform(),
            view_step=random.uniform(3, 12).round(),
        )

    def apply(self, images: Tensor, projector: Projector) -> tuple[EncoderInput, Tensor]:
        arc = within_arc(projector.rays, self.share, images.device, self.start)
        measured = torch.where(self.is_limited, arc, every_nth_view(projector.rays, self.view_step, images.device))
        share = measured.float().mean(1, keepdim=True)
        image = projector.fbp(projector.project(images) * measured, FILTER) / torch.where(self.is_limited, 1, share)
        return encoder_input(image, share), torch.ones_like(images)


@dataclass(frozen=True, kw_only=True)
class Metal:
    """Up to five rods and discs, with linear interpolation across their trace as the first correction.

    Attributes:
        rods: Each holds one piece for every slice, with a density of 0 where the slice lacks it.
        segmented: The same with a margin, as a threshold finds them.
        curves: The keywords of `expose_by_curve`. They spoil the rays unless there is an `exposure`.
        metal_index: Into `METALS`, for the exposure.
        narrowing, softening: From 0 to 1. A real scan is clipped on its own, finer grid and then resampled.
        least_chord_mm: A ray with less of the segmented metal counts as measured.
        reprojected: The rays come from a volume's streaked pixels within `field_radius_mm`, and not from the scanner.
    """

    rods: list[Part]
    segmented: list[Part]
    curves: dict[str, Tensor]
    exposure: Exposure | None
    metal_index: Tensor
    narrowing: Tensor
    softening: Tensor
    least_chord_mm: Tensor
    reprojected: Tensor
    field_radius_mm: Tensor

    @classmethod
    def draw(cls, images: Tensor, grid: Grid, by_spectrum: bool) -> Metal:
        random = BatchRandom(images)
        rods, segmented = _draw_rods(images, grid, margin_mm=random.uniform(0, grid.pixel_mm[0]))
        exposure = Exposure(kvp=80 + 60 * float(torch.rand(())), photons=random.log_uniform(3e5, 1e7))
        return cls(
            rods=rods,
            segmented=segmented,
            curves={
                "density": random.log_uniform(7, 70),
                "knee_mm": random.log_uniform(80, 3000),
                "ceiling_mm": random.uniform(380, 760),
                "headroom_mm": random.uniform(220, 520),
                "grain": random.log_uniform(0.004, 0.06),
            },
            exposure=exposure if by_spectrum else None,
            metal_index=random.uniform(0, len(METALS)).long(),
            narrowing=random.uniform(),
            softening=random.uniform(0, 0.5),
            least_chord_mm=random.log_uniform(0.1, 2.4),
            reprojected=random.happens(0.7),
            field_radius_mm=random.uniform(170, 300),
        )

    def apply(self, images: Tensor, projector: Projector) -> tuple[EncoderInput, Tensor]:
        true = projector.project(images)
        (metal_mm,) = metal_paths(self.rods, projector.rays, images.device).values()
        raw = images + projector.fbp(self._added(images, true, metal_mm, projector), FILTER)
        raw = raw.clamp(DARKEST, BRIGHTEST)
        share = projector.fbp(metal_mm.mean(-1), FILTER).clamp(0, 1)
        narrowed = raw.minimum(images + (BRIGHTEST - images) * (1.3 * share + 0.25).clamp(max=1)).clamp(min=DARKEST)
        raw = raw.lerp(narrowed, self.narrowing)
        raw = raw.lerp(images + functional.avg_pool2d(raw - images, 3, 1, 1), self.softening)

        (segmented_mm,) = metal_paths(self.segmented, projector.rays, images.device).values()
        trace = segmented_mm.mean(-1) >= self.least_chord_mm
        in_field = images.new_tensor(projector.grid.distance_mm()) < self.field_radius_mm
        rays = torch.where(self.reprojected, projector.project(torch.where(in_field, raw, images)), true)
        image = images + projector.fbp(interpolate_gaps(rays, ~trace) - true, FILTER)
        lost = (projector.back_project(trace.float()) / math.pi).clamp(0, 1)
        weight = 0.3 + (1 + 25 * lost).clamp(max=7) * (lost < 0.98)  # most beside the metal, and least within it
        return encoder_input(image, 1 - lost, raw), weight

    def _added(self, images: Tensor, true: Tensor, metal_mm: Tensor, projector: Projector) -> Tensor:
        """What the metal adds to each ray."""
        noise = torch.randn_like(true)
        if self.exposure is None:
            tissue_mm = true.clamp(min=0)
            return expose_by_curve(tissue_mm, metal_mm.mean(-1), noise, **self.curves) - tissue_mm
        metals = {name: metal_mm * (self.metal_index == index)[..., None] for index, name in enumerate(METALS)}
        without, with_metal, _ = transmit(self.exposure, tissue_paths(images, projector), metals)
        return self.exposure.detect(with_metal, noise) - self.exposure.detect(without, noise)


def _draw_rods(images: Tensor, grid: Grid, margin_mm: Tensor) -> tuple[list[Part], list[Part]]:
    """Rods that lie mostly in bone, and the same with a margin. The second is a twin of the first."""
    random = BatchRandom(images)
    odds = 1e-6 + (images > 0.8) + 40.0 * (images > 1.2) + 150.0 * (images > 1.7)
    pixels = torch.multinomial(odds.flatten(1), len(ROD_CHANCES), replacement=True).T[..., None, None]
    axis_mm = images.new_tensor(centred(grid.shape[0], grid.pixel_mm[0]))
    sites = torch.complex(axis_mm[pixels % len(axis_mm)], axis_mm[pixels // len(axis_mm)])
    rods: list[Part] = []
    segmented: list[Part] = []
    for number, (chance, site) in enumerate(zip(ROD_CHANCES, sites, strict=True)):
        if number != 1:
            turn = random.uniform(0, math.pi)
            radius = random.log_uniform(1, 7)
            if number == 0:  # It may be a prosthesis.
                radius = torch.where(random.happens(0.25), random.uniform(8, 26), radius)
            half_length = random.happens(0.45) * random.uniform(2, 30) / torch.where(radius > 8, 1 + radius / 8, 1)
        else:
            beside = sites[0] + torch.polar(2 * radius + random.uniform(4, 32), turn + math.pi / 2)
            site = torch.where(random.happens(0.6), beside, site)
            turn = turn + random.uniform(-0.6, 0.6)
        half = torch.polar(half_length + SHORTEST_ROD_MM, turn)
        ends = torch.cat([site - half, site + half], -1)[:, 0].cpu().numpy().astype(complex)
        present = random.happens(chance).float().cpu().numpy()
        for parts, half_width in ((rods, radius), (segmented, radius + margin_mm)):
            parts.append(Part(rod(ends, 2 * half_width[:, 0].cpu().numpy()), "metal", present))
    return rods, segmented
