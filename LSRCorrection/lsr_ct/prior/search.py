"""Search the latent space for the images that fit the trusted data. Every task comes through here.

From the encoder's latents z0 and its guess g, the search finds the displacement

    d = argmin  misfit(f(d)) + regularisation |d|^2,    f(d) = D(z0 + d) + g - D(z0)

Neighbouring slices form *chains*, along which each slice starts from its predecessor's displacement.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..settings import Settings
from ..tomo.projector import Projector
from ..tomo.resampling import blur
from .descent import Schedule, minimise
from .prior import Encoding, Prior

Misfit = Callable[[Tensor, list[int]], Tensor]
"""From the images of some rows of a batch, and those rows, to each one's misfit."""

CHAIN_LENGTH = 8  # slices; short chains can run side by side, and pass on no error for long
LONGEST_GAP_MM = 10.0  # a slice farther from its predecessor shows other anatomy
JUMP = 0.3  # so does one whose guess differs from its predecessor's by this share of its mass
RANDOM_STEPS = 500, 30  # from a random start, and from the previous slice, as in Kabelac et al.
PLAIN_ENCODER_STEPS = 120, 30  # an encoder that takes every slice for a clean one gives a poor start
FOLLOWING_STEPS = 1 / 3  # of the steps that the user gives, for a slice that starts from its predecessor
FOLLOWING_RATE = 0.4  # of Adam's step length there, since it starts near its goal
RANDOM_ADAM_SHARE, RANDOM_TOLERANCE = 0.8, 0.001  # mostly Adam, as they do; so long a search gains little in a step
_EDGE_BLUR_BINS = 0.5  # fitting finer differences teaches the decoder the resampling, not the patient
_LEVEL_WEIGHT = 1e-3  # of the rays themselves, whose differences do not fix their level
_FAT = 0.9  # relative to water
_BELOW_AIR_WEIGHT = 10  # against haze; nothing is lighter than air


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
    """What a task spends on its search.

    Attributes:
        first_steps: Steps for a slice that starts a chain.
        next_steps: Steps for a slice that starts from its predecessor.
        regularisation: The weight of the squared distance from the encoder's latents.
        rate: Adam's step length.
    """

    first_steps: int
    next_steps: int
    regularisation: float
    rate: float = 0.15


class Searcher:
    """Solves batches in the order of `chain_batches`, and remembers the last one for the next.

    Attributes:
        searches: False if it takes no step, and the encoder's guess is the answer.
        chain_length: For `chain_batches`.
    """

    def __init__(self, prior: Prior, settings: Settings, budget: SearchBudget) -> None:
        self.prior = prior
        self._budget = budget
        self._seed = settings.seed
        self._chained = settings.start == "previous"
        self._random = settings.start == "random"
        first, following = budget.first_steps, budget.next_steps
        if self._random:
            first, following = RANDOM_STEPS
        elif not prior.architecture.reads_damage:
            first, following = PLAIN_ENCODER_STEPS
        if settings.steps is not None:
            first = settings.steps
            following = min(first, max(following, int(first * FOLLOWING_STEPS)))
        self._steps = {False: first, True: following}
        self.searches = self._random or first > 0
        self.chain_length = CHAIN_LENGTH if self._chained and self.searches else 1
        self._previous: dict[int, tuple[Tensor, Tensor]] = {}

    def solve(
        self, indices: list[int], encoding: Encoding, make_misfit: Callable[[], Misfit]
    ) -> tuple[Tensor, list[int]]:
        """The images found for these slices, and the steps spent on each. The misfit is made only if it is needed."""
        steps = [0] * len(indices)
        if not self.searches:
            return encoding.images, steps
        origin = torch.zeros_like(encoding.latents) if self._random else encoding.latents
        offset = (encoding.images - encoding.decoded) * (not self._random)
        misfit = make_misfit()

        def loss(rows: list[int], displacement: Tensor) -> Tensor:
            images = self.prior.decode(origin[rows] + displacement) + offset[rows]
            return misfit(images, rows) + self._budget.regularisation * (displacement**2).sum(1)

        displacement = torch.zeros_like(origin)
        follows = [self._follows(index, image) for index, image in zip(indices, encoding.images, strict=True)]
        for following in (False, True):
            if rows := [row for row in range(len(indices)) if follows[row] == following]:
                start = torch.stack([self._start(indices[row], following, origin[row]) for row in rows])
                displacement[rows], spent = minimise(partial(loss, rows), start, self._schedule(following))
                for row in rows:
                    steps[row] = spent
        if self._chained:
            self._previous = dict(zip(indices, zip(displacement, encoding.images, strict=True), strict=True))
        return self.prior.decode(origin + displacement) + offset, steps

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

    def _schedule(self, following: bool) -> Schedule:
        steps = self._steps[following]
        if self._random:
            return Schedule(steps=steps, adam_share=RANDOM_ADAM_SHARE, tolerance=RANDOM_TOLERANCE)
        return Schedule(steps=steps, rate=self._budget.rate * (FOLLOWING_RATE if following else 1))


def chain_batches(indices: Sequence[int], positions_mm: np.ndarray, length: int, width: int) -> Iterator[list[int]]:
    """Batches of at most `width` slices, in which each slice comes one batch after its predecessor in its chain.

    A chain holds at most `length` slices and never crosses a gap. The chains do not depend on `width`, so every device
    searches the same ones.

    >>> list(chain_batches(range(4), np.array([0, 2, 50, 52]), length=8, width=4))
    [[0, 2], [1, 3]]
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
    """The mean of w (d/ds (X f - q))^2 over the rays, with s along the bins, plus a little of w (X f - q)^2.

    Eq. 2 of Kabelac et al. (Med Phys 2025) has only the second term. The first weighs edges as the reconstruction does,
    and converges about three times as fast.

    Args:
        rays, weights: q in mm of water, and w, which is 0 where q is not trusted. Both are `[slice, view, bin]`.
    """
    weights = weights / weights.mean((1, 2), keepdim=True).clamp(min=1e-6)
    pairs = weights[..., 1:].minimum(weights[..., :-1])

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        residual = projector.project(images) - rays[rows]
        level = (weights[rows] * residual**2).mean((1, 2))
        return (blur(pairs[rows] * residual.diff(), (0, _EDGE_BLUR_BINS)) ** 2).mean((1, 2)) + _LEVEL_WEIGHT * level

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
        haze = images.clamp(0, _FAT) * (_FAT - images).clamp(0, _FAT) * where[rows]
        return (haze + _BELOW_AIR_WEIGHT * images.clamp(max=0) ** 2).mean((1, 2))

    return misfit


def weighted_sum(*terms: tuple[float, Misfit]) -> Misfit:
    return lambda images, rows: sum(
        (weight * term(images, rows) for weight, term in terms), images.new_zeros(len(rows))
    )
