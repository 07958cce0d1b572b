"""Search the latent space for the images that fit the trusted data. Every task comes through here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..settings import Settings
from ..tomo.projector import Projector
from ..tomo.resampling import blur
from .descent import Objective, Schedule, minimise
from .prior import Encoding, Prior

Misfit = Callable[[Tensor, list[int]], Tensor]
"""From the images of some rows of a batch, and those rows, to each one's misfit."""

CHAIN_LENGTH = 8
RANDOM_STEPS = 500, 30  # from a random start, and from the previous slice
JUMP = 0.3  # neighbours whose estimates differ by this share of their mass show other anatomy


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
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

    def __init__(self, prior: Prior, settings: Settings, effort: SearchBudget) -> None:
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
        self.chain_length = CHAIN_LENGTH if self._chained and self.searches else 1
        self._previous: dict[int, tuple[Tensor, Tensor]] = {}

    def solve(
        self, indices: list[int], estimate: Encoding, make_misfit: Callable[[], Misfit]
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


LONGEST_GAP_MM = 10.0


def chain_batches(indices: Sequence[int], positions_mm: np.ndarray, length: int, width: int) -> Iterator[list[int]]:
    """Batches of at most `width` slices, in which each slice comes one batch after its predecessor in its chain.

    A chain holds at most `length` slices and never crosses a gap. The chains do not depend on `width`, so every device
    searches the same ones.
    """
    if not len(indices):
        return
    order = np.asarray(indices)
    gaps = (np.diff(order) != 1) | (abs(np.diff(positions_mm[order])) > LONGEST_GAP_MM)
    runs = np.split(order, np.flatnonzero(gaps) + 1)
    chains = [chain for run in runs for chain in np.array_split(run, math.ceil(len(run) / length))]
    chains.sort(key=len, reverse=True)
    for first in range(0, len(chains), width):
        group = chains[first : first + width]
        for place in range(len(group[0])):
            yield [int(chain[place]) for chain in group if place < len(chain)]


def ray_misfit(projector: Projector, rays: Tensor, weights: Tensor) -> Misfit:
    """`|M (X D(z) - q)|^2`, Eq. 2 of Kabelac et al. (Med Phys 2025), as a mean over the measured rays.

    It is taken mostly on the differences between neighbouring bins. That weighs edges as the
    reconstruction does, and converges about three times as fast. The finest differences are softened: fitting them
    teaches the decoder the resampling, not the patient.
    """
    weights = weights / weights.mean((1, 2), keepdim=True).clamp(min=1e-6)
    pairs = weights[..., 1:].minimum(weights[..., :-1])

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        residual = projector.project(images) - rays[rows]
        level = (weights[rows] * residual**2).mean((1, 2))
        return (blur(pairs[rows] * residual.diff(), (0, 0.5)) ** 2).mean((1, 2)) + 1e-3 * level

    return misfit


def pixel_misfit(target: Tensor, weights: Tensor, block: int = 1) -> Misfit:
    """The weighted mean squared difference from `target`, or that of its means over blocks of pixels."""
    weights = weights.expand_as(target)
    share = weights.mean((1, 2)).clamp(min=1e-6)

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        means = functional.avg_pool2d((images - target[rows]) * weights[rows], block)
        return (means**2).mean((1, 2)) / share[rows]

    return misfit


def haze_penalty(where: Tensor) -> Misfit:
    """Penalises values below air, and between air and fat. An unsure prior blurs the skin into such a haze."""

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        haze = images.clamp(0, 0.9) * (0.9 - images).clamp(0, 0.9) * where[rows]
        return (haze + 10 * images.clamp(max=0) ** 2).mean((1, 2))

    return misfit


def weighted_sum(*terms: tuple[float, Misfit]) -> Misfit:
    return lambda images, rows: sum(
        (weight * term(images, rows) for weight, term in terms), images.new_zeros(len(rows))
    )
