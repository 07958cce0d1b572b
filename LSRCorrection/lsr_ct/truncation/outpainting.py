"""The prior's image of whole slices, from the part of a finished scan that lies inside the field."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..device import slices_at_once
from ..prior.checks import misfit_hu, why_not_extend
from ..prior.prior import TRAINED_RANGE, Prior, cut_to_field
from ..prior.search import SearchBudget, Searcher, pixel_misfit
from ..settings import Settings
from ..tomo.resampling import Resampler, blur
from .scan import CutScan

# No ray outside the field is known, so a search has nothing to add to the encoder's answer.
BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=1e-6, rate=0.05)
ZOOMS = 1.1, 0.9, 0.75  # the last sees the finest detail but too little around the field, so it counts only inside
FEWEST_PASSES = 18  # a short scan has few neighbours to share passes with
FINE_SPACING_MM, COARSE_SPACING_MM = 3.0, 6.0  # between passes, with and without a bias to fit

View = tuple[int, bool]
"""A zoom's index, and whether the slice is mirrored."""
FIRST_VIEWS: tuple[View, ...] = (0, False), (1, True)


class Outpainter:
    """Passes of the encoder at several zooms, mirrored or not. Their errors partly cancel.

    Neighbouring slices take turns at the views and share their answers, so a long scan costs at most a pass in 3 mm.

    Attributes:
        canvas: The widest canvas, on which the answers lie.
        steps: The search steps spent on each slice that was searched.
    """

    def __init__(self, prior: Prior, settings: Settings, scan: CutScan) -> None:
        self._prior, self._scan, self._searcher = prior, scan, Searcher(prior, settings, BUDGET)
        backend = scan.backend
        stack, field, taught_mm = scan.stack, scan.field, prior.canvas().size_mm[0]
        width_mm = min(2 * field.radius_mm, max(stack.grid.size_mm))
        zoom = max(1, (width_mm + 60) / taught_mm)
        self._canvases = [
            Resampler(stack.grid, prior.canvas(zoom * z), backend.device, field.centre, stack.roll)
            for z in ZOOMS
            if z > ZOOMS[-1] or z * zoom * taught_mm > width_mm + 40
        ]
        self.canvas = self._canvases[0]
        self._between = [Resampler(self.canvas.grid, canvas.grid, backend.device) for canvas in self._canvases]
        inside = (
            blur(self.canvas.to_target(backend.tensor(field.inside(stack.grid))[None]) > 0.01, 2.0)
            .mul_(2)
            .clamp_(max=1)
        )
        self._reaches = [torch.ones_like(inside), self._between[1].reach, inside]
        self._passes: dict[int, dict[View, Tensor]] = {}
        self.steps: dict[int, int] = {}

    def plan(self, indices: list[int], *, biased: bool) -> dict[int, list[View]]:
        """The views that each slice takes, so that every stretch of the scan gets them all in turn."""
        if self._searcher.searches:
            return {index: [(0, False)] for index in indices}
        zooms = len(self._canvases) if biased else 2
        views = [(turn % zooms, (turn + turn // zooms * (zooms + 1)) % 2 == 1) for turn in range(2 * zooms)]
        spacing_mm = FINE_SPACING_MM if biased else COARSE_SPACING_MM
        rate = min(len(views), max(FEWEST_PASSES / len(indices), self._scan.slice_mm / spacing_mm))
        planned: dict[int, list[View]] = {index: [] for index in indices}
        for stretch in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
            count = max(1, round(rate * len(stretch)))
            for turn in range(count):
                planned[stretch[int((turn + 0.5) * len(stretch) / count)]].append(views[turn % len(views)])
        return planned

    def look(self, planned: Mapping[int, Sequence[View]]) -> None:
        """Encode slices in those of their views that they have not had yet."""
        wanted = [(i, view) for i, views in planned.items() for view in views if view not in self._passes.get(i, {})]
        width = slices_at_once(self._scan.backend.device, 1)
        for batch in (wanted[first : first + width] for first in range(0, len(wanted), width)):
            seen = [
                [_mirrored(plane, mirror) for plane in self._seen(index, self._scan.read(index), zoom)]
                for index, (zoom, mirror) in batch
            ]
            answers = self._prior.encode(*map(torch.cat, zip(*seen, strict=True))).images
            for (index, (zoom, mirror)), answer in zip(batch, answers.split(1), strict=True):
                answer = _mirrored(answer, mirror)
                on_canvas = self._between[zoom].to_source(answer) if zoom else answer
                self._passes.setdefault(index, {})[zoom, mirror] = on_canvas.half()

    def search(self, index: int, unbiased: Callable[[int], Tensor]) -> None:
        """Refine a slice's answer against its own pixels, if the settings or the model ask for a search."""
        if self._searcher.searches:
            estimate = self._prior.encode(*self._seen(index, self._scan.read(index)))
            found, steps = self._searcher.solve(
                [index], estimate, lambda: pixel_misfit(*self._seen(index, unbiased(index)))
            )
            self._passes[index], self.steps[index] = {(0, False): found.half()}, steps[0]

    def _seen(self, index: int, image: Tensor, zoom: int = 0) -> tuple[Tensor, Tensor]:
        known, canvas = self._scan.edge(index).known, self._canvases[zoom]
        return cut_to_field(canvas.to_target(image.clamp(max=TRAINED_RANGE[1]) * known), canvas.to_target(known[None]))

    def inside(self, index: int) -> Tensor:
        """The answer for this slice, or for the nearest that has one, on the scan's grid."""
        positions_mm = self._scan.stack.positions_mm
        nearest = min(self._passes, key=lambda other: abs(positions_mm[other] - positions_mm[index]))
        return self.canvas.to_source(self._mean({nearest: 1.0}))

    def whole(self, index: int) -> Tensor:
        """The mean of the answers for this slice and its neighbours, on the canvas."""
        return self._mean(self._scan.neighbours(index, self._passes))

    def _mean(self, shares: dict[int, float]) -> Tensor:
        total, weight = torch.zeros_like(self._reaches[0]), torch.full_like(self._reaches[0], 1e-6)
        for index, share in shares.items():
            for (zoom, _), answer in self._passes[index].items():
                total.addcmul_(answer, self._reaches[zoom], value=share)
                weight.add_(self._reaches[zoom], alpha=share)
        return total / weight

    def misfit_hu(self, index: int, unbiased: Tensor) -> float | None:
        """How far a slice's own answer lies from its tissue, if it has one."""
        if index not in self._passes:
            return None
        return round(float(self._misfit_hu(self._mean({index: 1.0}), *self._seen(index, unbiased))), 1)

    def _misfit_hu(self, images: Tensor, seen: Tensor, shown: Tensor) -> Tensor:
        return misfit_hu(images - seen, (shown * images > 0.6) & (seen < 3), self.canvas.grid.pixel_mm[0])

    def why_not(self, unbiased: dict[int, Tensor]) -> str | None:
        """The reason not to extend slices like these, which have been looked at, if there is one."""
        if not self._prior.architecture.reads_damage:
            return None
        images = torch.cat([self._mean({index: 1.0}) for index in unbiased])
        seen, shown = map(torch.cat, zip(*(self._seen(*item) for item in unbiased.items()), strict=True))
        misfits = self._misfit_hu(images, seen, shown)
        return why_not_extend(seen, images, shown > 0, self.canvas.grid.pixel_mm[0], misfits)


def _mirrored(images: Tensor, mirror: bool) -> Tensor:
    return images.flip(-1) if mirror else images
