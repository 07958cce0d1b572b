"""Chooses the slices to evaluate: short runs of clean neighbours, spread over the patients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..io.find import Source
from ..simulation.pose import Pose, place
from ..tomo.geometry import Grid
from ..training.scans import Screening
from ..volume.stack import Stack

RUN = 3  # slices that are corrected together, so that one can start from the last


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


def choose_cases(
    patients: Mapping[str, Sequence[Source]], slices: int, screening: Screening, seed: int
) -> Iterator[Case]:
    """Cases with at most so many slices in all. Every patient gives one scan before any gives two."""
    names = [str(name) for name in np.random.default_rng(seed).permutation(np.array(list(patients), object))]
    turns = itertools.zip_longest(*([(name, *entry) for entry in enumerate(patients[name], 1)] for name in names))
    queue = [entry for turn in turns for entry in turn if entry]
    for done, (name, number, scan) in enumerate(queue):
        if slices <= 0:
            return
        if not (found := screening.read(scan)):
            continue
        stack, clean = found
        stretches = [range(s[0], s[-1] + 1) for s in np.split(clean, np.flatnonzero(np.diff(clean) > 1) + 1)]
        runs = [
            (stretch[start : start + RUN], stretch) for stretch in stretches for start in range(0, len(stretch), RUN)
        ]
        wanted = min(len(runs), math.ceil(slices / RUN / (len(queue) - done)))
        if len(whole := [entry for entry in runs if len(entry[0]) == RUN]) >= wanted:
            runs = whole
        for run, stretch in (runs[int((part + 0.5) * len(runs) / wanted)] for part in range(wanted)):
            yield Case(name, number, stack, run[:slices], stretch)
            slices -= len(run)
