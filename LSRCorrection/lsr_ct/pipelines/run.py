"""What the tasks of one correction share: settings, device, prior, record and progress."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..device import choose_device, slices_at_once
from ..prior.prior import Prior
from ..prior.search import SearchBudget, Searcher, chain_batches
from ..record import Progress, Record, SliceRecord
from ..tomo.backends import make_projector
from ..tomo.geometry import Grid, Rays
from ..tomo.projector import Projector


class Run:
    """One correction in progress. `total` is the number of slices that its tasks will report."""

    def __init__(self, record: Record, progress: Progress, total: int) -> None:
        self.settings, self.record = record.settings, record
        self.device = choose_device(self.settings.device)
        self.learned = self.settings.method == "lsr"
        record.device = self.device.type
        self._progress, self._done, self._total = progress, 0, total
        progress(0, total)

    @cached_property
    def prior(self) -> Prior:
        prior = Prior(self.settings.model, self.device)
        self.record.model_sha256 = prior.sha256
        return prior

    def projector(self, grid: Grid, rays: Rays) -> Projector:
        return make_projector(grid, rays, self.settings.projector, self.device)

    def searcher(self, effort: SearchBudget) -> Searcher:
        return Searcher(self.prior, self.settings, effort)

    def batches(
        self, indices: Sequence[int], positions_mm: np.ndarray, grid: Grid, searcher: Searcher | None = None
    ) -> Iterator[list[int]]:
        """The slices in groups that fit in memory, and in the searcher's order."""
        width = slices_at_once(self.device, grid.shape[0] * grid.shape[1])
        return (
            searcher.batches(indices, positions_mm, width)
            if searcher
            else chain_batches(indices, positions_mm, 1, width)
        )

    def note(self, sentence: str) -> None:
        if sentence not in self.record.notes:
            self.record.notes.append(sentence)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def images(self, hu: np.ndarray) -> Tensor:
        """Slices in HU as attenuation relative to water."""
        return self.tensor(hu).div_(1000).add_(1)

    def report(self, slices: Sequence[SliceRecord], count: int) -> None:
        """Record what was changed among `count` finished slices."""
        self.record.slices += slices
        self._done += count
        self._progress(min(self._done, self._total), self._total)


def slice_records(
    indices: list[int], task: str, method: str, misfits_hu: Tensor | None = None, steps: list[int] | None = None
) -> list[SliceRecord]:
    misfits = [None] * len(indices) if misfits_hu is None else [round(value, 1) for value in misfits_hu.tolist()]
    return [
        SliceRecord(index=index, task=task, method=method, misfit_hu=misfit, steps=spent)
        for index, misfit, spent in zip(indices, misfits, steps or [0] * len(indices), strict=True)
    ]


def hounsfield(images: Tensor) -> np.ndarray:
    return ((images - 1) * 1000).cpu().numpy()


def percent(shares: Tensor) -> np.ndarray:
    return (shares * 100).round_().clamp_(0, 100).to(torch.uint8).cpu().numpy()
