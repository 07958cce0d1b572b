"""Clean slices at the scan's resolution, varied as patients, fields and kernels vary."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ...errors import LsrError
from ...io.find import Source
from ...io.read import read_volume
from ...settings import Settings
from ...simulation.hardware import SKIN_HU
from ...tomo.geometry import Grid
from ...tomo.resampling import blur
from ...tomo.units import attenuation
from ...volume.stack import Stack

REGION_SHARES = {"jaw": 3.2, "abdomen": 3.0, "hip": 2.4, "chest": 1.6, "shoulder": 1.4, "pelvis": 1.2, "thigh": 1.2,
                 "knee": 1.0}  # fmt: skip
"""How often each region is drawn. Any other has `OTHER_SHARE`."""
OTHER_SHARE = 0.4
LEAST_BODY_MM2 = 1500.0
BENDS_MM = (90.0, 4.0), (25.0, 1.3)
"""The spacing and the sigma of random shifts: one for the body's shape, and one for that of bones and organs."""


@dataclass(frozen=True, eq=False)
class CleanSlice:
    """A slice in HU without metal."""

    hu: np.ndarray
    pixel_mm: float
    region: str
    patient: str


def read_slices(folder: Path, regions: Mapping[str, Sequence[Source]]) -> list[CleanSlice]:
    """Every slice with a body in it, from `FOLDER/REGION/PATIENT/...`."""
    slices = []
    for region, scans in regions.items():
        for scan in scans:
            stack = Stack(read_volume(scan.path, scan.series), Settings())
            pixel_mm, patient = stack.grid.pixel_mm[0], "/".join(scan.path.relative_to(folder).parts[:2])
            if not np.isclose(*stack.grid.pixel_mm, rtol=0.01):
                raise LsrError(f"The axial pixels of {scan.path} are not square. Give the scanner's original series.")
            slices += [
                CleanSlice(hu.astype(np.int16), pixel_mm, region, patient)
                for hu in stack.hu(range(stack.count))
                if (hu > SKIN_HU).sum() * pixel_mm**2 > LEAST_BODY_MM2
            ]
    if not slices:
        raise LsrError(f"No slice in {folder} shows a body. Give axial CT scans without metal.")
    return slices


def chances(slices: Sequence[CleanSlice], pixel_mm: float) -> np.ndarray:
    """Each slice's chance of being drawn: by region, and then more evenly by patient than by slice."""
    per_patient = Counter(clean.patient for clean in slices)
    weights = np.array([per_patient[clean.patient] ** -0.5 for clean in slices])
    regions = np.array([clean.region for clean in slices])
    for region in set(regions):
        # Small fields are mostly taken of heads and limbs, and a pelvis needs a large one.
        is_usual = region in ("jaw", "knee", "ankle-foot") if pixel_mm < 0.55 else pixel_mm > 0.8 and region == "hip"
        favour = 2.5 if is_usual else 1
        weights[regions == region] *= favour * REGION_SHARES.get(region, OTHER_SHARE) / weights[regions == region].sum()
    return weights / weights.sum()


def varied(clean: CleanSlice, random: np.random.Generator) -> np.ndarray:
    """The slice mirrored or not, with brighter bone or a dense object now and then."""
    hu = clean.hu[:, :: random.choice([-1, 1])].astype(np.float32)
    gain = random.uniform(1.3, 2.2) if random.random() < 0.12 else random.uniform(0.85, 1.2)
    hu += (gain - 1) * (hu - 120).clip(0)
    if random.random() < 0.15:
        rows, columns = np.indices(hu.shape)
        row, column = np.unravel_index(random.choice(np.flatnonzero(hu > -800)), hu.shape)
        depth = random.uniform(1.5, 9) / clean.pixel_mm - np.hypot(rows - row, columns - column)
        hu += ndimage.gaussian_filter(depth.clip(0, 1), 0.6) * (random.uniform(400, 2200) - hu)
    return hu


def bent(clean: CleanSlice, random: np.random.Generator) -> CleanSlice:
    """Another patient's slice: stretched and smoothly deformed, so that a network cannot learn it by heart."""
    hu = np.pad(clean.hu, round(0.12 * max(clean.hu.shape)), constant_values=-1000)
    size_mm = np.array(hu.shape) * clean.pixel_mm
    stretch = torch.diag(torch.tensor(np.exp(random.normal(0, 0.06, 2)), dtype=torch.float32))
    places = functional.affine_grid(functional.pad(stretch, (0, 1))[None], [1, 1, *hu.shape], align_corners=False)
    for spacing_mm, shift_mm in BENDS_MM:
        knots = random.normal(0, shift_mm, (1, 2, *(size_mm // spacing_mm + 2).astype(int))).astype(np.float32)
        shifts_mm = functional.interpolate(torch.from_numpy(knots), hu.shape, mode="bicubic", align_corners=True)
        places += shifts_mm.permute(0, 2, 3, 1) * torch.tensor(2 / size_mm[::-1], dtype=torch.float32)
    image = torch.from_numpy(hu.astype(np.float32))[None, None]
    moved = functional.grid_sample(image, places, "bicubic", "border", align_corners=False)
    return dataclasses.replace(clean, hu=moved[0, 0].numpy())


def resampled(hu: np.ndarray, pixel_mm: float, grid: Grid, centre: complex, turn: float) -> Tensor:
    """`[row, column]` relative to water, on a grid that is turned and lies centred on a point of the slice."""
    # Whole steps from a pixel's centre leave a slice of the grid's own pixel size as sharp as it was.
    steps = (np.arange(grid.shape[0]) - grid.shape[0] // 2) * grid.pixel_mm[0] / pixel_mm
    start = np.round(centre / pixel_mm + complex(hu.shape[1], hu.shape[0]) / 2)
    places = start + (steps + 1j * steps[:, None]) * np.exp(1j * turn)
    at = np.stack([(2 * places.real + 1) / hu.shape[1] - 1, (2 * places.imag + 1) / hu.shape[0] - 1], -1)
    image = blur(torch.from_numpy(attenuation(hu))[None], max(0.0, 0.4 * (grid.pixel_mm[0] / pixel_mm - 1.3)))
    return functional.grid_sample(image[None], torch.from_numpy(at).float()[None], "bicubic", align_corners=False)[0, 0]


def with_kernel(image: Tensor, pixel_mm: float, random: np.random.Generator) -> Tensor:
    """The slice as a sharper or a softer kernel and a lower dose would show it."""
    style = random.random()
    if style < 0.15:
        image = image + random.uniform(0.5, 3) * (image - blur(image, 1.0))
    elif style < 0.35:
        image = blur(image, random.uniform(0.4, 0.7))
    return image + noise(image, pixel_mm, (0.06, 0.17), random) if random.random() < 0.6 else image


def noise(image: Tensor, pixel_mm: float, roots: tuple[float, float], random: np.random.Generator) -> Tensor:
    """Noise with the spectrum of FBP. The root of its size, relative to water, is drawn between `roots`."""
    size = len(image)
    frequency = torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size)) / pixel_mm
    spectrum = frequency.sqrt() * (-((frequency / random.uniform(0.35, 1.0)) ** 2)).exp()
    white = torch.from_numpy(random.standard_normal(image.shape, np.float32))
    grain = torch.fft.irfft2(torch.fft.rfft2(white) * spectrum, image.shape)
    return grain / grain.std() * random.uniform(*roots) ** 2 * (0.5 + 0.5 * blur(image, 8.0).clamp(0, 1))


def lesions(image: Tensor, metal: Tensor, grid: Grid, random: np.random.Generator) -> Tensor:
    """A few faint discs in the soft tissue near the metal, relative to water."""
    pixel_mm = grid.pixel_mm[0]
    away_mm = ndimage.distance_transform_edt(metal.numpy() == 0) * pixel_mm
    is_place = (abs(blur(image, 2.0).numpy() - 1) < 0.15) & (away_mm > 7) & (away_mm < 60)
    weights = away_mm[is_place] ** -1.5  # the nearer ones lose more rays
    added = np.zeros(grid.shape, np.float32)
    for place in random.choice(np.argwhere(is_place), 6, p=weights / weights.sum()) if is_place.any() else ():
        distance_mm = grid.distance_mm(tuple((place - (grid.shape[0] - 1) / 2) * pixel_mm))
        disc = ((random.uniform(2.5, 7) - distance_mm) / max(pixel_mm, 0.8) + 0.5).clip(0, 1)
        added += random.choice([-1, 1]) * random.uniform(0.03, 0.1) * disc * (added == 0)
    return torch.from_numpy(added)
