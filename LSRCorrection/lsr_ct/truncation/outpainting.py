"""The prior's image of whole slices, from the part of a finished scan that lies inside the field."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device import slices_at_once
from ..prior.checks import misfit_hu, why_not_extend
from ..prior.prior import TRAINED_RANGE, Prior, cut_to_field
from ..prior.search import SearchBudget, Searcher, pixel_misfit
from ..settings import Settings
from ..tomo.resampling import Resampler, blur
from .scan import CutScan, sample

# No ray outside the field is known, so a search has nothing to add to the encoder's answer.
BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=1e-6, rate=0.05)
ZOOMS = 1.1, 0.9, 0.75  # the last sees the finest detail but too little around the field, so it counts only inside
SURROUND_MM = 60.0  # by which a canvas at zoom 1 is at least wider than the field
LEAST_SURROUND_MM = 40.0  # with less, the last zoom is left out
FEWEST_PASSES = 18  # a short scan has few neighbours to share passes with
FINE_SPACING_MM = 3.0  # between passes, where a bias is fitted
COARSE_SPACING_MM = 6.0
TISSUE = 0.6, 3.0  # the values, relative to water, at which a misfit is measured


class Pass(NamedTuple):
    """One way to show a slice to the encoder. `zoom` counts `ZOOMS`."""

    zoom: int
    mirrored: bool


PLAIN = Pass(0, mirrored=False)
FIRST_PASSES = PLAIN, Pass(1, mirrored=True)


class Outpainter:
    """Collects passes of the encoder at several zooms, mirrored or not. Their errors partly cancel.

    Neighbouring slices take turns at the passes and share their answers, so a long scan costs at most a pass in 3 mm.

    Attributes:
        steps: The search steps spent on each slice that was searched.
    """

    def __init__(self, prior: Prior, settings: Settings, scan: CutScan) -> None:
        self._prior = prior
        self._scan = scan
        self._searcher = Searcher(prior, settings, BUDGET)
        grid = scan.stack.grid
        device = scan.backend.device
        trained_mm = prior.canvas().size_mm[0]
        width_mm = min(2 * scan.field.radius_mm, max(grid.size_mm))
        scale = max(1, (width_mm + SURROUND_MM) / trained_mm)
        zooms = ZOOMS if ZOOMS[-1] * scale * trained_mm > width_mm + LEAST_SURROUND_MM else ZOOMS[:-1]
        self._canvases = [
            Resampler(grid, prior.canvas(scale * zoom), device, scan.field.centre, scan.stack.roll) for zoom in zooms
        ]
        self._widest = self._canvases[0]  # on which the answers lie
        self._from_widest = [Resampler(self._widest.grid, canvas.grid, device) for canvas in self._canvases]
        inside = self._widest.to_target(scan.backend.tensor(scan.field.inside(grid))[None]) > 0.01
        near_inside = (2 * blur(inside, 2.0)).clamp(max=1)
        self._weights = [torch.ones_like(near_inside), self._from_widest[1].reach, near_inside]
        self._answers: dict[int, dict[Pass, Tensor]] = {}
        self.steps: dict[int, int] = {}

    def plan(self, indices: list[int], *, biased: bool) -> dict[int, list[Pass]]:
        """The passes that each slice takes, so that every stretch of the scan gets them all in turn."""
        if self._searcher.searches:
            return {index: [PLAIN] for index in indices}
        zooms = len(self._canvases) if biased else 2
        passes = [Pass(turn % zooms, (turn + turn // zooms * (zooms + 1)) % 2 == 1) for turn in range(2 * zooms)]
        spacing_mm = FINE_SPACING_MM if biased else COARSE_SPACING_MM
        per_slice = min(len(passes), max(FEWEST_PASSES / len(indices), self._scan.slice_mm / spacing_mm))
        planned: dict[int, list[Pass]] = {index: [] for index in indices}
        for stretch in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
            count = max(1, round(per_slice * len(stretch)))
            for turn in range(count):
                planned[stretch[int((turn + 0.5) * len(stretch) / count)]].append(passes[turn % len(passes)])
        return planned

    def encode(self, planned: Mapping[int, Sequence[Pass]]) -> None:
        """Give slices those of their passes that they have not had yet."""
        wanted = [(i, one) for i, passes in planned.items() for one in passes if one not in self._answers.get(i, {})]
        width = slices_at_once(self._scan.backend.device, 1)
        for batch in (wanted[first : first + width] for first in range(0, len(wanted), width)):
            inputs = [
                [_mirrored(plane, one) for plane in self._on_canvas(index, self._scan.read(index), one.zoom)]
                for index, one in batch
            ]
            answers = self._prior.encode(*map(torch.cat, zip(*inputs, strict=True))).images
            for (index, one), answer in zip(batch, answers.split(1), strict=True):
                answer = _mirrored(answer, one)
                answer = self._from_widest[one.zoom].to_source(answer) if one.zoom else answer
                self._answers.setdefault(index, {})[one] = answer.half()

    def search(self, index: int, unbiased: Callable[[int], Tensor]) -> None:
        """Refine a slice's answer against its own pixels, if the settings or the model ask for a search."""
        if self._searcher.searches:
            start = self._prior.encode(*self._on_canvas(index, self._scan.read(index)))
            found, steps = self._searcher.solve(
                [index], start, lambda: pixel_misfit(*self._on_canvas(index, unbiased(index)))
            )
            self._answers[index] = {PLAIN: found.half()}
            self.steps[index] = steps[0]

    def _on_canvas(self, index: int, image: Tensor, zoom: int = 0) -> tuple[Tensor, Tensor]:
        """A slice as the encoder is shown it, and the mask of its field."""
        known = self._scan.edge(index).known
        canvas = self._canvases[zoom]
        return cut_to_field(canvas.to_target(image.clamp(max=TRAINED_RANGE[1]) * known), canvas.to_target(known[None]))

    def _mean(self, shares: Mapping[int, float]) -> Tensor:
        total = torch.zeros_like(self._weights[0])
        weight = torch.full_like(total, 1e-6)
        for index, share in shares.items():
            for one, answer in self._answers[index].items():
                total.addcmul_(answer, self._weights[one.zoom], value=share)
                weight.add_(self._weights[one.zoom], alpha=share)
        return total / weight

    def inside(self, index: int) -> Tensor:
        """The answer for this slice, or for the nearest that has one, on the scan's grid."""
        shares = self._scan.neighbours(index, self._answers)
        return self._widest.to_source(self._mean({max(shares, key=shares.__getitem__): 1.0}))

    def sample(self, index: int, steps: Tensor) -> Tensor:
        """The mean of the answers for this slice and its neighbours, at places as `CutScan.sample` takes them."""
        scan = self._scan
        at = (scan.origin + scan.turn * steps - scan.centre) * complex(np.exp(-1j * self._widest.roll))
        return sample(self._mean(scan.neighbours(index, self._answers)), self._widest.grid, at, "zeros")

    def misfit_hu(self, index: int, unbiased: Tensor) -> float | None:
        """How far a slice's own answer lies from its tissue, if it has one."""
        if index not in self._answers:
            return None
        return round(float(self._misfits_hu(self._mean({index: 1.0}), *self._on_canvas(index, unbiased))), 1)

    def _misfits_hu(self, answers: Tensor, images: Tensor, shown: Tensor) -> Tensor:
        tissue = (shown * answers > TISSUE[0]) & (images < TISSUE[1])
        return misfit_hu(answers - images, tissue, self._widest.grid.pixel_mm[0])

    def why_not(self, unbiased: Mapping[int, Tensor]) -> str | None:
        """The reason not to extend slices like these, which have been encoded, if there is one."""
        if not self._prior.architecture.reads_damage:
            return None
        answers = torch.cat([self._mean({index: 1.0}) for index in unbiased])
        images, shown = map(torch.cat, zip(*(self._on_canvas(*item) for item in unbiased.items()), strict=True))
        misfits_hu = self._misfits_hu(answers, images, shown)
        return why_not_extend(images, answers, shown > 0, self._widest.grid.pixel_mm[0], misfits_hu)


def _mirrored(images: Tensor, one: Pass) -> Tensor:
    return images.flip(-1) if one.mirrored else images
