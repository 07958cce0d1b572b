"""Search the latent space for the images that fit the trusted data. Every task comes through here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...settings import Settings
from ..prior import Estimate, Prior
from .chains import side_by_side
from .descent import Objective, Schedule, minimise
from .misfits import Misfit

CHAIN_LENGTH = 8
RANDOM_STEPS = 500, 30  # from a random start, and from the previous slice
JUMP = 0.3  # neighbours whose estimates differ by this share of their mass show other anatomy


@dataclass(frozen=True, kw_only=True)
class Effort:
    """What a task spends on its search.

    Attributes:
        first_steps: Steps for a slice that starts a chain.
        next_steps: Steps for a slice that starts from its predecessor.
        pull: The weight of the squared distance from the encoder's latents.
        rate: Adam's step length.
    """

    first_steps: int
    next_steps: int
    pull: float
    rate: float = 0.15


class Searcher:
    """Solves batches in the order that `batches` gives, and remembers the last one for the next."""

    def __init__(self, prior: Prior, settings: Settings, effort: Effort) -> None:
        self.prior, self._effort, self._seed = prior, effort, settings.seed
        self._chained = settings.start == "previous"
        self._random = settings.start == "random"
        steps = effort.first_steps, effort.next_steps
        if self._random:
            steps = RANDOM_STEPS
        elif not prior.architecture.reads_damage:
            steps = 4 * RANDOM_STEPS[1], RANDOM_STEPS[1]
        if settings.steps is not None:
            steps = settings.steps, min(settings.steps, max(steps[1], settings.steps // 3))
        self._steps = steps
        self.searches = self._random or steps[0] > 0
        self._previous: dict[int, tuple[Tensor, Tensor]] = {}

    def batches(self, indices: Sequence[int], positions_mm: np.ndarray, width: int) -> Iterator[list[int]]:
        length = CHAIN_LENGTH if self._chained and self.searches else 1
        return side_by_side(indices, positions_mm, length, width)

    def solve(
        self, indices: list[int], estimate: Estimate, make_misfit: Callable[[], Misfit]
    ) -> tuple[Tensor, list[int]]:
        """The images found for these slices, and the steps spent on each. The misfit is made only if it is needed."""
        if not self.searches:
            return estimate.images, [0] * len(indices)
        # Latents are searched as a displacement from an origin, and it is the displacement that a chain passes on.
        origin = torch.zeros_like(estimate.latents) if self._random else estimate.latents
        offset = (estimate.images - estimate.decoded) * (not self._random)
        pull, misfit = self._effort.pull, make_misfit()

        def objective(rows: list[int]) -> Objective:
            def loss(moved: Tensor) -> Tensor:
                return misfit(self.prior.decode(origin[rows] + moved) + offset[rows], rows) + pull * (moved**2).sum(1)

            return loss

        moved, steps = torch.zeros_like(origin), [0] * len(indices)
        follows = [self._follows(index, image) for index, image in zip(indices, estimate.images, strict=True)]
        for following, budget in zip((False, True), self._steps, strict=True):
            if rows := [row for row in range(len(indices)) if follows[row] == following]:
                start = torch.stack([self._start(indices[row], following, origin[row]) for row in rows])
                moved[rows], spent = minimise(objective(rows), start, self._schedule(budget, following))
                for row in rows:
                    steps[row] = spent
        if self._chained:
            self._previous = dict(zip(indices, zip(moved, estimate.images, strict=True), strict=True))
        return self.prior.decode(origin + moved) + offset, steps

    def _follows(self, index: int, image: Tensor) -> bool:
        if index - 1 not in self._previous:
            return False
        return bool((image - self._previous[index - 1][1]).abs().mean() < JUMP * image.abs().mean())

    def _start(self, index: int, following: bool, like: Tensor) -> Tensor:
        if following:
            return self._previous[index - 1][0]
        if not self._random:
            return torch.zeros_like(like)
        noise = np.random.default_rng([abs(self._seed), index]).standard_normal(len(like), np.float32)
        return torch.from_numpy(noise).to(like.device)

    def _schedule(self, steps: int, following: bool) -> Schedule:
        if self._random:
            return Schedule(steps=steps, adam_share=0.8, tolerance=0.001)
        return Schedule(steps=steps, rate=self._effort.rate * (0.4 if following else 1))
