"""The examples of each step. They depend on the seed, the step and the team's size, and not on what came before."""

from __future__ import annotations

import numpy as np
import torch

from .augmentation import augment
from .chance import reseed
from .damage import MIX, Damager, Examples
from .recipes import Recipe
from .store import SliceStore
from .team import Team

MIRROR_LAG = 16
VALIDATION_SLICES = 48
SPLIT, ORDER, DAMAGE, VALIDATION, LATENTS = range(5)
"""Keys that keep the random streams apart."""


def hold_out(patients: int, share: float, seed: int) -> np.ndarray:
    """Which patients validate: at least one if the share is above zero, but never all."""
    count = min(max(round(share * patients), share > 0), patients - 1)
    return np.sort(np.random.default_rng([seed, SPLIT]).permutation(patients)[:count])


class Batches:
    """This process's part of each batch.

    Attributes:
        held_out: The numbers of the patients who are not trained on.
        training: The store's indices of everyone else's slices.
    """

    def __init__(self, store: SliceStore, recipe: Recipe, team: Team) -> None:
        self._store, self._recipe, self._team = store, recipe, team
        self._damager = Damager(recipe.architecture, recipe.metal_physics, team.device)
        self.held_out = hold_out(len(store.patients), recipe.held_out, recipe.seed)
        held = np.isin(store.patient_of, self.held_out)
        self.training, self._validation = np.flatnonzero(~held), np.flatnonzero(held)
        odds = store.odds[self.training]
        self._odds = odds / odds.sum()
        self._waiting: dict[int, Examples] = {}

    def at(self, step: int) -> tuple[Examples, list[int]]:
        """The examples and their kinds. Damage is costly, so an augmented batch returns, mirrored, 16 steps later."""
        if not self._recipe.augment:
            return self._draw(step), self._kinds(self._places(step))
        rounds, within = divmod(step, 2 * MIRROR_LAG)
        draw = rounds * MIRROR_LAG + within % MIRROR_LAG
        if within < MIRROR_LAG:
            examples = self._waiting[draw] = self._draw(draw)
        else:
            examples = (self._waiting.pop(draw) if draw in self._waiting else self._draw(draw)).mirrored()
        return examples, self._kinds(self._places(draw))

    def validation(self) -> tuple[Examples, list[int]]:
        """Fixed examples from the held-out patients, or from the others if there are none."""
        pool = self._validation if len(self._validation) else self.training
        chosen = np.resize(np.random.default_rng([self._recipe.seed, VALIDATION]).permutation(pool), VALIDATION_SLICES)
        kinds = self._kinds(np.arange(VALIDATION_SLICES))
        reseed(self._recipe.seed, VALIDATION)
        return self._damager.damage(self._images(chosen), kinds), kinds

    def _places(self, draw: int) -> np.ndarray:
        """This process's places in the endless row of examples."""
        return draw * self._recipe.batch + np.arange(self._team.rank, self._recipe.batch, self._team.size)

    def _kinds(self, places: np.ndarray) -> list[int]:
        return [MIX[place % len(MIX)] if self._recipe.architecture.reads_damage else 0 for place in places]

    def _images(self, indices: np.ndarray) -> torch.Tensor:
        return (torch.from_numpy(self._store.hu[indices]).to(self._team.device) / 1000 + 1).clamp(min=0)

    def _draw(self, draw: int) -> Examples:
        recipe, places = self._recipe, self._places(draw)
        reseed(recipe.seed, DAMAGE, draw, self._team.rank)
        if recipe.augment:
            random = np.random.default_rng([recipe.seed, ORDER, draw])
            chosen = random.choice(self.training, recipe.batch, p=self._odds)[places % recipe.batch]
            images = augment(self._images(chosen), torch.from_numpy(self._store.small[chosen]).to(self._team.device))
        else:  # in epochs, each of which shows every slice once
            epochs, within = np.divmod(places, len(self.training))
            orders = {e: np.random.default_rng([recipe.seed, ORDER, e]).permutation(self.training) for e in set(epochs)}
            images = self._images(np.array([orders[e][i] for e, i in zip(epochs, within, strict=True)]))
        return self._damager.damage(images, self._kinds(places))
