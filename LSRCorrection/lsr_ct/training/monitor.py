"""Validates a run now and then, and writes its curves and sample pictures."""

from __future__ import annotations

import csv
import math
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from ..io.outputs import atomic_path
from ..io.pictures import DIFFERENCE_WINDOW, Tile, write_sheet
from ..prior.network import Network
from ..simulation.scanner import hounsfield
from .damage import KINDS, Examples
from .objective import errors_hu, estimate


class Monitor:
    """Keeps `curves.csv`, `curves.png` and `samples.png` in a folder up to date.

    Attributes:
        history: For each validation, the `step`, the mean training `loss` since the last one, and the errors in HU.
    """

    def __init__(self, folder: Path, examples: Examples, kinds: list[int], history: list[dict[str, float]]) -> None:
        self._folder, self._examples, self._kinds, self.history = folder, examples, kinds, history

    def validate(self, network: Network, step: int, loss: float) -> dict[str, float]:
        estimates = estimate(network, self._examples)
        row = {"step": step, "loss": loss, **errors_hu(estimates, self._examples, self._kinds)}
        self.history.append(row)
        with atomic_path(self._folder / "curves.csv") as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(row))
            writer.writeheader()
            writer.writerows({key: "" if math.isnan(v) else f"{v:.7g}" for key, v in r.items()} for r in self.history)
        if step:
            self._draw_curves()
            self._draw_samples(estimates.nan_to_num())
        return row

    def _draw_curves(self) -> None:
        figure = Figure((10, 4), layout="constrained")
        training, validation = figure.subplots(1, 2)
        steps = [row["step"] for row in self.history]
        for name in list(self.history[-1])[1:]:
            axes = training if name == "loss" else validation
            axes.semilogy(steps, [row[name] for row in self.history], ".-", label=name.replace("_", " "))
        training.set(xlabel="Step", title="Training loss")
        validation.set(xlabel="Step", title="Validation: mean absolute error (HU)")
        validation.legend()
        with atomic_path(self._folder / "curves.png") as partial:
            figure.savefig(partial)

    def _draw_samples(self, estimates: Tensor) -> None:
        shown = [self._kinds.index(kind) for kind in sorted(set(self._kinds))]
        rows = []
        for index in shown if len(shown) > 1 else range(3):
            raw, guess, truth = (hounsfield(x[index]) for x in (self._examples.raw, estimates, self._examples.target))
            given = Tile(raw, f"Input: {KINDS[self._kinds[index]]}")
            error = Tile(guess - truth, "Error", DIFFERENCE_WINDOW)
            rows.append([given, Tile(guess, "Estimate"), Tile(truth, "Truth"), error])
        write_sheet(rows, self._folder / "samples.png", 256)
