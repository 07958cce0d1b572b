"""What an evaluation found, and its report: CSV tables and one HTML page that needs no other file."""

from __future__ import annotations

import base64
import csv
import io
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from ..io.outputs import atomic_path
from ..io.pictures import Tile, sheet
from ..record import VERSION
from .plan import EXPERIMENTS, METHODS, Plan

REPORT_VERSION = 1
FILES = ("report.html", "summary.csv", "slices.csv", "distances.csv")
CURVE_POINTS = 12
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

_HEADINGS = ["Method in the paper", *(FIGURES[name][0] for name in ("mae_inside", "mae_outside", "mae_sinogram"))]
PUBLISHED = {  # Kabelac et al., Med Phys 2025, Tables 1 and A1
    "truncation": [
        _HEADINGS,
        ["Uncorrected", "703.5 ± 178.2", "568.5 ± 147.9", "1.19 ± 0.39"],
        ["ADT", "112.6 ± 55.5", "313.2 ± 76.5", "0.91 ± 0.33"],
        ["Sinogram U-Net", "26.2 ± 24.0", "134.4 ± 40.7", "0.23 ± 0.17"],
        ["LSR", "15.0 ± 9.5", "102.6 ± 75.5", "0.20 ± 0.07"],
    ],
    "shifted": [_HEADINGS, ["LSR", "14.8 ± 11.2", "127 ± 91", "0.26 ± 0.16"]],
    "enlarged": [_HEADINGS, ["LSR", "16.4 ± 13.1", "155 ± 83", "0.29 ± 0.11"]],
}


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
    refiner_sha256: str | None = None
    unet_sha256: str | None = None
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
        rows = [
            [METHODS[method], *(_spread_text(summary, name) for name in names)] for method, summary in summaries.items()
        ]
        return [["Method", *(FIGURES[name][0] for name in names)], *rows]


def _spread_text(summary: dict[str, Spread], name: str) -> str:
    numbers = summary[name][: 1 if name == "seconds" else 2] if name in summary else ()
    return " ± ".join(f"{number:.{FIGURES[name][1]}f}" for number in numbers if number is not None)


def write_report(findings: Findings, folder: Path) -> None:
    """Write `FILES`."""
    page, summary, slices, distances = (folder / name for name in FILES)
    spreads = (
        [experiment, method, name, *spread]
        for experiment, methods in findings.plan.trials.items()
        for method in methods
        for name, spread in findings.summary(experiment, method).items()
    )
    _write_csv(summary, ["experiment", "method", "figure", "mean", "deviation", "slices"], spreads)
    rows = ([*row[:-1], *(row.figures.get(name) for name in FIGURES)] for row in findings.rows)
    _write_csv(slices, [*Row._fields[:-1], *FIGURES], rows)
    _write_csv(distances, Distance._fields, findings.distances)
    with atomic_path(page) as partial:
        partial.write_text(_page(findings), encoding="utf-8", errors="replace")


def _write_csv(path: Path, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow([*headings, "version"])
        writer.writerows([*map(_csv_cell, row), REPORT_VERSION] for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return f"{value:.5g}" if isinstance(value, float) else value


def _page(findings: Findings) -> str:
    pictures = {name: _embedded(sheet(rows, 300).save) for name, rows in findings.pictures.items()}
    if findings.distances:
        pictures["latents"] = _embedded(_distance_chart(findings.distances).savefig)
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        findings=findings,
        plan=findings.plan,
        experiments=EXPERIMENTS,
        published=PUBLISHED,
        pictures=pictures,
        release=VERSION,
        version=REPORT_VERSION,
    )


def _embedded(save: Callable[..., None]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return base64.b64encode(buffer.getvalue()).decode()


def _distance_chart(distances: Sequence[Distance]) -> Figure:
    table = np.array(distances)
    groups = np.rint(table[:, 0] * CURVE_POINTS / max(table[:, 0].max(), 1e-6))
    apart, *curves = np.array([np.zeros(4), *(table[groups == group].mean(0) for group in np.unique(groups))]).T
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for curve, label in zip(curves, ("Image", "Sinogram", "Latent"), strict=True):
        axes.plot(apart, curve / max(curve.max(), 1e-12), ".-", label=label)
    axes.set(xlabel="Distance between the slices (mm)", ylabel="Relative difference")
    axes.legend()
    return figure
