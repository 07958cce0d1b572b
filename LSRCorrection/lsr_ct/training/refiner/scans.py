"""Scans to train on: clean slices with simulated implants, on the grids and grey scales that users have."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...metal.masks import METAL_HU, implant_ends, without_streaks
from ...metal.reconstruction import Slices
from ...simulation.artifacts import TISSUE_GRID, ArtifactScanner, Protocol
from ...simulation.exposure import Exposure
from ...simulation.hardware import Part, Surgeon
from ...simulation.implants import metal_share
from ...tomo.geometry import Grid
from ...tomo.resampling import Resampler, blur, dilate
from ...tomo.units import attenuation, hounsfield
from . import anatomy
from .anatomy import CleanSlice

PIXELS_MM = (0.2, 0.6), (0.6, 0.93), (0.93, 1.05)  # the last for fields of 500 mm, the usual ones in planning
PIXEL_SHARES = 0.28, 0.42, 0.3
TWIN_SHARE = 0.35
METAL_FREE_SHARE = 0.05
RIM_SHARE = 0.3  # of those without metal
STREAK_FREE_SHARE = 0.05
LOW_DOSE_SHARE = 0.05


@dataclass(frozen=True)
class SimulatedScan:
    """One slice, or twins that differ by a few lesions. Images are `[twin, row, column]`, relative to water.

    Attributes:
        slices: What a correction is given.
        truth: The same without the implant.
        share: `[row, column]`, how much of each pixel the implant covers.
    """

    grid: Grid
    slices: Slices
    truth: Tensor
    share: Tensor

    def body(self) -> Tensor:
        return blur(self.truth[0], 2.0) > 0.5

    def tissue(self) -> Tensor:
        """The body with its lungs, less the implant and the pixels that touch it."""
        filled = torch.from_numpy(ndimage.binary_fill_holes(self.body().numpy()))
        return filled & self.slices.field[0] & ~dilate(self.share > 0)

    def error_of(self, linear: Tensor) -> Tensor:
        """How hard the slice is: the RMS error in tissue of its linear interpolation, slightly blurred."""
        return (blur(linear[0], 0.7) - self.truth[0])[self.tissue()].square().mean().sqrt().nan_to_num()


@dataclass(frozen=True, kw_only=True)
class GreyScale:
    """How a reconstruction is stored: cut off at both ends in HU, and then perhaps smoothed by so many pixels."""

    floor_hu: float
    ceiling_hu: float
    smoothing: float

    @classmethod
    def draw(cls, random: np.random.Generator) -> GreyScale:
        ends = [(-1024, 3071), (-1024, 2976), (-1000, 3095), (-1024, 2047), (-1024, 30000), (-10240, 30000)]
        floor_hu, ceiling_hu = ends[random.choice(len(ends), p=[0.58, 0.06, 0.05, 0.03, 0.08, 0.2])]
        return cls(
            floor_hu=floor_hu, ceiling_hu=ceiling_hu, smoothing=random.uniform(0.4, 1.1) * (random.random() < 0.1)
        )

    def store(self, images: Tensor) -> Tensor:
        return blur(images.clamp(attenuation(self.floor_hu), attenuation(self.ceiling_hu)), self.smoothing)


def draw_protocol(pixel_mm: float, random: np.random.Generator) -> Protocol:
    exposure = Exposure(
        kvp=float(random.choice([80, 100, 120, 140], p=[0.05, 0.2, 0.6, 0.15])),
        filter_mm=random.uniform(6, 14),
        photons=10 ** random.uniform(5.3, 6.5),
        scatter_share=10 ** random.uniform(-2.7, -1.5),
        electronic_noise=random.uniform(2, 8),
        crosstalk=random.uniform(0.03, 0.24),
        least_count=float(random.choice([1, 1, 5, 20])),
    )
    return Protocol(
        exposure=exposure,
        bin_mm=random.uniform(0.3 if pixel_mm < 0.4 else 0.5, 0.85),
        sharpening=float(random.choice([0, 1, 1])) * random.uniform(-0.25, 0.1),
        filled=random.uniform(0.5, 1) ** 0.5 if random.random() < 0.1 else 1.0,
    )


class ScanSimulator:
    """Simulates scans on one random grid, with one number of views. Building its projectors costs as much as two scans.

    Args:
        bend: Deform each slice into another patient's. That smooths its noise a little.
    """

    def __init__(self, slices: Sequence[CleanSlice], bend: bool, random: np.random.Generator) -> None:
        pixel_mm = random.uniform(*PIXELS_MM[random.choice(len(PIXELS_MM), p=PIXEL_SHARES)])
        self._slices = slices
        self._bend = bend
        self.grid = Grid.square(512 if random.random() < 0.35 else 384, pixel_mm)
        self._chances = anatomy.chances(slices, pixel_mm)
        self._scanner = ArtifactScanner(self.grid, int(random.uniform(520, 1150)))
        self._to_tissue_grid = Resampler(self.grid, TISSUE_GRID, torch.device("cpu")).to_target

    def scan(self, random: np.random.Generator) -> SimulatedScan:
        """Draw until a slice shows something as bright as metal."""
        is_streak_free, is_low_dose = random.spawn(1)[0].random(2) < (STREAK_FREE_SHARE, LOW_DOSE_SHARE)
        while True:
            truth, scan, share, field, scale = self._simulate(is_streak_free, is_low_dose, random)
            mask = _draw_mask(hounsfield(scan[0].numpy()), share.numpy(), scale, random)
            if mask.any() and (truth[0] > 0.6).any():
                slices = Slices(scan, torch.from_numpy(mask).expand_as(scan), field.expand_as(scan))
                return SimulatedScan(self.grid, slices.on_usual_scale(), truth, share)

    def _simulate(
        self, is_streak_free: bool, is_low_dose: bool, random: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, GreyScale]:
        """The truth and the scan `[twin, row, column]`, the metal's share, the field, and the grey scale."""
        grid, pixel_mm = self.grid, self.grid.pixel_mm[0]
        clean = self._slices[random.choice(len(self._slices), p=self._chances)]
        clean = anatomy.bent(clean, random) if self._bend else clean
        hu, source_mm = anatomy.varied(clean, random), clean.pixel_mm * random.uniform(0.88, 1.12)
        keeps_pixels = 0.85 < pixel_mm / clean.pixel_mm < 1.18 and random.random() < 0.7
        source_mm, turn = (pixel_mm, 0.0) if keeps_pixels else (source_mm, random.normal(0, 0.1))
        parts = Surgeon(hu, source_mm, random).implant(clean.region)
        centre = _draw_centre(parts, grid, max(hu.shape) * source_mm, random)
        parts = [dataclasses.replace(part, outline=(part.outline - centre) * np.exp(-1j * turn)) for part in parts]
        truth = anatomy.with_kernel(anatomy.resampled(hu, source_mm, grid, centre, turn), pixel_mm, random)[None]
        if is_low_dose:
            truth = truth + anatomy.noise(truth[0], pixel_mm, (0.17, 0.3), random)
        field = torch.from_numpy(grid.distance_mm() < grid.size_mm[0] * random.choice([0.49, 0.5, 1]))
        scale = GreyScale.draw(random)
        if random.random() < 0.06:  # the cupping of a truncated scan, which is no business of the refiner's
            truth = truth + random.uniform(0.02, 0.3) * torch.from_numpy(2 * grid.distance_mm() / grid.size_mm[0]) ** 4

        if random.random() < METAL_FREE_SHARE:
            truth = scale.store(_as_bright_as_metal(truth, grid, random)) * field
            return truth, truth, torch.zeros(grid.shape), field, scale
        share = metal_share(parts, grid)
        tissues = anatomy.resampled(hu, source_mm, TISSUE_GRID, centre, turn)[None]
        if random.random() < TWIN_SHARE and (added := anatomy.lesions(truth[0], share, grid, random)).any():
            truth = torch.cat([truth, truth + added])
            tissues = torch.cat([tissues, tissues + self._to_tissue_grid(added)])
        artifacts = self._scanner.artifacts(tissues, parts, draw_protocol(pixel_mm, random), random)
        if is_streak_free:  # as after a scanner's own correction, or at a high energy
            artifacts = 0.1 * random.random() ** 2 * artifacts + blur(share, 0.6) * random.uniform(4, 9)
        scan = truth + artifacts
        return scale.store(truth) * field, scale.store(scan) * field, share, field, scale


def _as_bright_as_metal(clean: Tensor, grid: Grid, random: np.random.Generator) -> Tensor:
    """The slice with its bone brightened, or with the rim that truncated rays leave at the field's edge."""
    excess = random.uniform(2.8, 4)
    if random.random() < RIM_SHARE:
        depth_mm = torch.from_numpy(0.49 * grid.size_mm[0] - grid.distance_mm()).float().clamp(min=0)
        return clean + excess * blur(clean, 6.0).clamp(0, 1) * (-depth_mm / random.uniform(2, 6)).exp()
    bone = (clean - 1.12).clamp(min=0)
    return clean + bone * (excess / bone.max().clamp(min=0.5) - 1)


def _draw_centre(parts: Sequence[Part], grid: Grid, patient_mm: float, random: np.random.Generator) -> complex:
    """A field that is smaller than the patient is aimed at the implant, and sometimes misses a part of it."""
    implant = np.concatenate([part.outline for part in parts]).mean()
    width_mm = grid.size_mm[0]
    aim = float(np.clip(2 * (1 - width_mm / patient_mm), 0, 1))
    return aim * implant + complex(*random.normal(0, width_mm * (0.02 + 0.12 * aim), 2))


def _draw_mask(hu: np.ndarray, share: np.ndarray, scale: GreyScale, random: np.random.Generator) -> np.ndarray:
    """A mask with all its glow, which is the hard case; or as a user thresholds or draws it."""
    threshold_hu, source = min(METAL_HU, scale.ceiling_hu - 150), random.random()
    if source < 0.04:
        return ndimage.maximum_filter(share > 0.3, random.choice([1, 3, 5]))
    if source < 0.1:
        return hu >= threshold_hu * random.uniform(0.65, 1)
    mask = without_streaks(hu >= threshold_hu)
    return mask if mask.any() and source < 0.6 else mask | implant_ends(hu, mask, share > 0.1)
