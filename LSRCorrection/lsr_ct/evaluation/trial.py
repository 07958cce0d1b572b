"""One run of clean slices under one kind of damage, corrected by each method and measured against its truth."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from ..api import correct_metal, correct_sinogram, correct_truncation
from ..simulation.implants import KINDS, place_implants
from ..simulation.materials import MU_WATER_PER_MM
from ..simulation.sample import on_grid_of
from ..simulation.scanner import (
    FIELD_MM,
    STORED_HU,
    Damage,
    Pose,
    Scanner,
    as_hu,
    as_line_integrals,
    paper_rays,
    place,
    random_scale,
    random_shift,
    scanner_rays,
)
from ..tomo.backends import make_projector
from ..tomo.geometry import Grid, ScanGeometry
from ..truncation.sinogram_unet import SinogramUNet
from ..volume.stack import Stack
from ..volume.volume import Volume
from .plan import Experiment, Plan

FULL_SIZE = 512  # pixels across the field, at which the scanners have the following views and bins
PAPER_RAYS = 720, 500
METAL_RAYS = 1440, 736  # a clinical scanner's whole turn, since streaks depend on the sampling

SKIN_HU = -500.0
BONE_HU = 250.0
SSIM_WINDOW_HU = (-1000.0, 1000.0)
RIM_MM = 2.0  # of the field, where its edge's pixels are only partly measured
CLEARANCE_MM = 2.0  # around the metal, which a result keeps and blurs
NEAR_MM = 40.0  # from the metal, within which bone is compared
LEAST_BONE_MM2 = 100.0  # for a Dice coefficient that is more than noise


@dataclass(frozen=True)
class Case:
    """Neighbouring slices of one scan.

    Attributes:
        scan: The scan's number among its patient's, from 1.
        indices: The slices to correct.
        stretch: All the clean slices that adjoin them, themselves included.
    """

    patient: str
    scan: int
    stack: Stack
    indices: range
    stretch: range

    @property
    def slice_mm(self) -> float:
        return float(self.stack.volume.spacing[2 - self.stack.axis])

    def images(self, indices: Sequence[int], grid: Grid, pose: Pose) -> torch.Tensor:
        return place(self.stack.hu(indices), self.stack.grid, grid, pose, self.stack.roll)


@dataclass(frozen=True)
class Outcome:
    """What a method made of a case: the slices in HU, each slice's figures, and the engine's notes."""

    hu: np.ndarray
    figures: list[dict[str, float]]
    notes: list[str]


def draw_damage(
    case: Case, number: int, experiment: Experiment, grid: Grid, random: np.random.Generator
) -> tuple[Pose, Damage]:
    """The patient's pose and the damage. Case after case gets the next kind of implant."""
    shift_mm = random_shift(random) if experiment.shifted else (0.0, 0.0)
    pose = Pose(shift_mm, random_scale(random) if experiment.enlarged else 1)
    if experiment.fom_radius_mm:
        return pose, Damage(fom_radius_mm=experiment.fom_radius_mm)
    middle = case.images([case.indices[len(case.indices) // 2]], grid, pose)[0].numpy()
    return pose, Damage(implants=place_implants(middle, grid, list(KINDS)[number % len(KINDS)], random))


class Trial:
    """The damaged scan of a case, which every method gets through the public functions.

    Args:
        number: The case's place in the evaluation, which with the seed decides its pose, implants and noise.
    """

    def __init__(self, case: Case, number: int, experiment: Experiment, plan: Plan, device: torch.device) -> None:
        self.experiment = experiment
        self._plan = plan
        self._slice_mm = case.slice_mm
        self.grid = Grid.square(plan.size, FIELD_MM / plan.size)
        random = np.random.default_rng([abs(plan.settings.seed), number])
        pose, damage = draw_damage(case, number, experiment, self.grid, random)
        views, bins = (count * plan.size // FULL_SIZE for count in (METAL_RAYS if damage.implants else PAPER_RAYS))
        rays = scanner_rays("fan-flat", views, bins, FIELD_MM) if damage.implants else paper_rays(views, bins)
        self._scanner = Scanner(make_projector(self.grid, rays, device=device), damage)
        self._scan = self._scanner.scan(case.images(case.indices, self.grid, pose), random)
        self.truth = self._scanner.truth(self._scan)
        reconstruct = self._scanner.finished if experiment.from_volume else self._scanner.uncorrected
        self._uncorrected = reconstruct(self._scan)

    def outcome(self, method: str, unet: SinogramUNet | None = None) -> Outcome:
        """`unet` serves the method `sinogram-unet`."""
        began = time.perf_counter()
        notes: list[str] = []
        if method == "uncorrected":
            hu = self._uncorrected
            sinogram = None if self.experiment.from_volume else as_line_integrals(self._scan.sinogram)
        elif unet and method == "sinogram-unet":
            extended = unet.extend(self._scan.sinogram, self._scan.measured, self._scanner.projector.rays)
            hu = as_hu(self._scanner.projector.fbp(extended))
            sinogram = as_line_integrals(extended)
        else:
            hu, sinogram, notes = self._correct(method)
        timing = {} if method == "uncorrected" else {"seconds": (time.perf_counter() - began) / len(hu)}
        return Outcome(hu, [self._figures(row, hu, sinogram) | timing for row in range(len(hu))], notes)

    def _correct(self, method: str) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
        """The slices in HU, the completed sinogram if there is one, and notes."""
        truncated = bool(self.experiment.fom_radius_mm)
        settings = self._plan.settings_for(method)
        if self.experiment.from_volume:
            volume = Volume.from_array(self._uncorrected, (*self.grid.pixel_mm, self._slice_mm))
            if truncated:
                result = correct_truncation(volume, dataclasses.replace(settings, fov_mm=FIELD_MM))
            else:
                result = correct_metal(volume, settings)
            return on_grid_of(result.volume, volume), None, result.record.notes
        result = correct_sinogram(
            as_line_integrals(self._scan.sinogram),
            ScanGeometry(self._scanner.projector.rays, self._slice_mm, MU_WATER_PER_MM),
            dataclasses.replace(settings, metal=not truncated, fov_mm=FIELD_MM),
            size=self._plan.size,
            measured=self._scan.measured.cpu().numpy() if truncated else None,
            keep_sinogram=truncated,
        )
        return result.volume.voxels, result.sinogram, result.record.notes

    def _figures(self, row: int, hu: np.ndarray, sinogram: np.ndarray | None) -> dict[str, float]:
        if not self.experiment.fom_radius_mm:
            return metal_figures(hu[row], self.truth[row], self.grid, self._scan.metal[row].cpu().numpy() > 0)
        figures = truncation_figures(hu[row], self.truth[row], self.grid, self.experiment.fom_radius_mm)
        if sinogram is not None:
            true = as_line_integrals(self._scan.true_sinogram[row])
            figures["mae_sinogram"] = float(abs(sinogram[row] - true).mean())
        return figures


def truncation_figures(result: np.ndarray, truth: np.ndarray, grid: Grid, radius_mm: float) -> dict[str, float]:
    """Mean absolute error inside the field of measurement, short of its rim, and from there to the grid's circle."""
    error = abs(_error(result, truth))
    distance = grid.distance_mm()
    outside = (distance > radius_mm) & (distance < grid.size_mm[0] / 2 - 1)
    return {
        "mae_inside": float(error[distance < radius_mm - RIM_MM].mean()),
        "mae_outside": float(error[outside].mean()),
    }


def metal_figures(result: np.ndarray, truth: np.ndarray, grid: Grid, metal: np.ndarray) -> dict[str, float]:
    """RMSE and SSIM over the body beside the metal, and the Dice overlap of bone near it, if there is any."""
    away = ndimage.distance_transform_edt(~metal, grid.pixel_mm)
    body = ndimage.binary_fill_holes(ndimage.binary_opening(truth > SKIN_HU, iterations=2))
    tissue = body & (away > CLEARANCE_MM)
    figures = {
        "rmse": float(np.sqrt(np.mean(_error(result, truth)[tissue] ** 2))),
        # The truth has no implant, and a result keeps it: SSIM's windows must not see that as a difference.
        "ssim": float(ssim(np.where(away > CLEARANCE_MM, result, truth), truth)[tissue].mean()),
    }
    found, true = ((image > BONE_HU) & tissue & (away < NEAR_MM) for image in (result, truth))
    if true.sum() * grid.pixel_mm[0] * grid.pixel_mm[1] >= LEAST_BONE_MM2:
        figures["bone_dice"] = float(2 * (found & true).sum() / (found.sum() + true.sum()))
    return figures


def ssim(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each pixel's structural similarity, in a Gaussian window of 1.5 pixels (Wang et al., IEEE TIP 2004)."""
    x, y = (np.interp(image, SSIM_WINDOW_HU, (0, 1)) for image in (first, second))
    mean_x, mean_y, xx, yy, xy = (ndimage.gaussian_filter(v, 1.5, truncate=3.5) for v in (x, y, x * x, y * y, x * y))
    squares = mean_x**2 + mean_y**2
    product = mean_x * mean_y
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    return luminance * (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)


def _error(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Both images are cut off below, as a stored scan is."""
    return np.maximum(result, STORED_HU[0], dtype=np.float32) - np.maximum(truth, STORED_HU[0], dtype=np.float32)
