"""One case under one kind of damage, corrected by each method through the engine's own entry points."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

import numpy as np
import torch

from ..api import correct_sinogram
from ..pipelines.volume import correct
from ..record import Result
from ..simulation.implants import KINDS, place_implants
from ..simulation.materials import MU_WATER_PER_MM
from ..simulation.pose import Pose, random_scale, random_shift
from ..simulation.sample import on_grid_of
from ..simulation.scanner import Damage
from ..simulation.simulate import Simulation
from ..tomo.geometry import ScanGeometry
from ..volume.volume import Volume
from .cases import Case
from .metrics import metal_figures, truncation_figures
from .plan import Experiment, Plan


@dataclass(frozen=True)
class Outcome:
    """What a method made of a case: the slices in HU, each slice's figures, and the engine's notes."""

    hu: np.ndarray
    figures: list[dict[str, float]]
    notes: list[str]


def paper_scanner(size: int) -> Simulation:
    """The paper's 720 parallel views of 500 bins, scaled to a grid of this size."""
    return Simulation(views=720 * size // 512, bins=500 * size // 512, size=size)


class Trial:
    """The damaged scan of a case.

    Args:
        number: The case's place in the evaluation, which with the seed decides its pose, implants and noise.
    """

    def __init__(self, case: Case, number: int, experiment: Experiment, plan: Plan, device: torch.device) -> None:
        self.experiment, self._plan, self._slice_mm = experiment, plan, case.slice_mm
        random = np.random.default_rng([abs(plan.settings.seed), number])
        shift = random_shift(random) if experiment.shifted else (0.0, 0.0)
        simulation = paper_scanner(plan.size)
        self.grid = simulation.grid
        images = case.images(case.indices, self.grid, Pose(shift, random_scale(random) if experiment.enlarged else 1))
        if experiment.fom_radius_mm:
            simulation = dataclasses.replace(simulation, damage=Damage(fom_radius_mm=experiment.fom_radius_mm))
        else:
            implants = place_implants(
                images[len(images) // 2].numpy(), self.grid, [*KINDS][number % len(KINDS)], random
            )
            fan = {"beam": "fan-flat", "views": 2 * simulation.views, "bins": 736 * plan.size // 512}
            simulation = dataclasses.replace(simulation, damage=Damage(implants=implants), **fan)  # type: ignore[arg-type]
        self.scanner = simulation.scanner(device)
        self.scan = self.scanner.scan(images, random)
        self.truth = self.scanner.truth(self.scan)

    def outcome(self, method: str) -> Outcome:
        began = time.perf_counter()
        hu, sinogram, notes = self._correct(method)
        shared = {} if method == "uncorrected" else {"seconds": (time.perf_counter() - began) / len(hu)}
        figures = []
        for index, (result, truth) in enumerate(zip(hu, self.truth, strict=True)):
            if radius := self.experiment.fom_radius_mm:
                row = truncation_figures(result, truth, self.grid, radius)
                if sinogram is not None:
                    row["mae_sinogram"] = float(abs(sinogram[index] - _unitless(self.scan.true_sinogram[index])).mean())
            else:
                row = metal_figures(result, truth, self.grid, self.scan.metal[index].cpu().numpy() > 0)
            figures.append(row | shared)
        return Outcome(hu, figures, notes)

    def _correct(self, method: str) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
        """The slices in HU, the completed sinogram if there is one, and notes."""
        truncated, sinogram = bool(self.experiment.fom_radius_mm), _unitless(self.scan.sinogram)
        if method == "uncorrected":
            if self.experiment.from_volume:
                return self.scanner.finished(self.scan), None, []
            return self.scanner.uncorrected(self.scan), sinogram, []
        settings = dataclasses.replace(
            self._plan.settings_for(method), metal=not truncated, fov_mm=self.grid.size_mm[0]
        )
        result: Result
        if self.experiment.from_volume:
            volume = Volume.from_array(self.scanner.finished(self.scan), (*self.grid.pixel_mm, self._slice_mm))
            result = correct(volume, dataclasses.replace(settings, truncation=truncated))
            return on_grid_of(result.volume, volume), None, result.record.notes
        result = correct_sinogram(
            sinogram,
            ScanGeometry(self.scanner.projector.rays, self._slice_mm, MU_WATER_PER_MM),
            settings,
            size=self._plan.size,
            measured=self.scan.measured.cpu().numpy() if truncated else None,
            keep_sinogram=truncated,
        )
        return result.volume.voxels, result.sinogram, result.record.notes


def _unitless(sinogram_mm: torch.Tensor) -> np.ndarray:
    return (sinogram_mm * MU_WATER_PER_MM).cpu().numpy()
