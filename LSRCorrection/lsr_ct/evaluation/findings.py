"""What an evaluation found."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..io.pictures import Tile
from .plan import METHODS, Plan

FIGURES = {
    "mae_inside": ("MAE inside (HU)", 1),
    "mae_outside": ("MAE outside (HU)", 1),
    "mae_sinogram": ("MAE of sinogram", 3),
    "rmse": ("RMSE (HU)", 1),
    "ssim": ("SSIM", 3),
    "bone_dice": ("Bone Dice", 3),
    "seconds": ("Seconds a slice", 2),
}
"""Each figure's heading and decimals."""


class Row(NamedTuple):
    """One slice by one method. `figures` holds those of `FIGURES` that apply to it."""

    experiment: str
    method: str
    patient: str
    scan: int
    slice: int
    figures: dict[str, float]


class Distance(NamedTuple):
    """Mean absolute differences between two slices of one patient: of HU, of line integrals, and of latents."""

    apart_mm: float
    image: float
    sinogram: float
    latent: float


class Spread(NamedTuple):
    """A figure over slices. One slice has no standard deviation."""

    mean: float
    deviation: float | None
    slices: int


@dataclass
class Findings:
    """The results of a plan.

    Attributes:
        slices: How many each patient gave.
        pictures: Rows of tiles for each experiment.
        notes: What was left out, and what the engine remarked.
    """

    plan: Plan
    model_sha256: str
    device: str
    slices: Counter[str] = field(default_factory=Counter)
    rows: list[Row] = field(default_factory=list)
    distances: list[Distance] = field(default_factory=list)
    pictures: dict[str, list[list[Tile]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def summary(self, experiment: str, method: str) -> dict[str, Spread]:
        rows = [row.figures for row in self.rows if (row.experiment, row.method) == (experiment, method)]
        columns = {name: [row[name] for row in rows if name in row] for name in FIGURES}
        return {
            name: Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))
            for name, values in columns.items()
            if values
        }

    def table(self, experiment: str) -> list[list[str]]:
        """Headings, then a row for each method with its means and standard deviations, as text."""
        summaries = {method: self.summary(experiment, method) for method in self.plan.trials[experiment]}
        names = [name for name in FIGURES if any(name in summary for summary in summaries.values())]
        rows = [[METHODS[method], *(_cell(summary, name) for name in names)] for method, summary in summaries.items()]
        return [["Method", *(FIGURES[name][0] for name in names)], *rows]


def _cell(summary: dict[str, Spread], name: str) -> str:
    numbers = summary[name][: 1 if name == "seconds" else 2] if name in summary else ()
    return " ± ".join(f"{number:.{FIGURES[name][1]}f}" for number in numbers if number is not None)
