"""A sample scan: the generated torso with screws in its spine, cut by a field that is too small."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
import torch

from ..tomo.backends import make_projector
from ..tomo.geometry import Grid
from ..tomo.units import attenuation
from ..volume.volume import Volume
from .implants import Implant
from .phantom import SPINE_MM, VERTEBRA_MM, torso
from .scanner import STORED_HU, Damage, Scanner, scanner_rays

FIELD_MM = 420.0
FOM_RADIUS_MM = 135.0
SLICE_MM = 2.5
NOISE_HU = 14.0  # as in a routine abdomen
SCREWED_VERTEBRA_MM = 3 * VERTEBRA_MM  # between the kidneys, beside the liver
SCREWS = tuple(Implant((side * 8, SPINE_MM - 6), (side * 18, SPINE_MM + 36), 6, "titanium") for side in (-1, 1))
SCREW_SLAB_MM = 4.0  # slices within this of the vertebra's pedicles cut the screws


@dataclass(frozen=True)
class Sample:
    """A scan whose truth is known.

    Attributes:
        scan: As the scanner stored it.
        truth: The same patient scanned whole and without implants, on a grid that may be wider.
        metal: On the truth's grid, true for each voxel that holds any metal.
    """

    scan: Volume
    truth: Volume
    metal: np.ndarray


def make_sample(
    slices: int = 5, size: int = 448, *, metal: bool = True, truncation: bool = True, seed: int = 0
) -> Volume:
    """The sample as a scanner would store it: int16 HU, with the patient's front in row 0. It shows no real person.

    Args:
        slices: How many, 2.5 mm apart. The middle three or four hold the screws.
        size: Pixels across 420 mm. A truncated sample is cropped to its 270 mm field, and so has fewer.
    """
    return sample_with_truth(slices, size, metal=metal, truncation=truncation, seed=seed).scan


def sample_with_truth(
    slices: int = 5, size: int = 448, *, metal: bool = True, truncation: bool = True, seed: int = 0
) -> Sample:
    """See `make_sample`."""
    pixel_mm = FIELD_MM / size
    grid = Grid.square(size, pixel_mm)
    projector = make_projector(grid, scanner_rays("parallel", 3 * size // 2, size, FIELD_MM))
    radius = FOM_RADIUS_MM if truncation else None
    plain = Scanner(projector, Damage(fom_radius_mm=radius))
    screwed = Scanner(projector, Damage(fom_radius_mm=radius, implants=SCREWS)) if metal else plain
    random = np.random.default_rng(seed)
    scans, truths, metals = [], [], []
    for offset in (np.arange(slices) - (slices - 1) / 2) * SLICE_MM:
        scanner = screwed if abs(offset) <= SCREW_SLAB_MM else plain
        image = attenuation(torso(grid, [SCREWED_VERTEBRA_MM + offset], seed=seed, noise_hu=NOISE_HU))
        scan = scanner.scan(torch.from_numpy(image), random)
        scans.append(scanner.finished(scan))
        truths.append(np.rint(scanner.truth(scan)).astype(np.int16))
        metals.append(scan.metal.numpy() > 0)
    margin = size // 2 - math.ceil(radius / pixel_mm) if radius else 0
    shown = np.concatenate(scans)[:, margin : size - margin, margin : size - margin].copy()
    spacing = pixel_mm, pixel_mm, SLICE_MM
    return Sample(
        Volume.from_array(shown, spacing), Volume.from_array(np.concatenate(truths), spacing), np.concatenate(metals)
    )


def on_grid_of(volume: Volume, other: Volume) -> np.ndarray:
    """A volume's HU at another's voxels, from the nearest of its own, with air beyond its edge."""
    image = sitk.Resample(volume.to_image(), other.to_image(), sitk.Transform(), sitk.sitkNearestNeighbor, STORED_HU[0])
    return sitk.GetArrayFromImage(image)
