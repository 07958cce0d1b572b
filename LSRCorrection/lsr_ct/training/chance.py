"""Random numbers for a batch, shaped `[slice, 1, 1]` so that each slice gets its own."""

import math

import numpy as np
import torch
from torch import Tensor


def reseed(*keys: int) -> None:
    """Seed torch from a place in the run, so that a resumed run draws what an unbroken one would have."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


class Chance:
    def __init__(self, batch: Tensor) -> None:
        self._shape, self._device = (len(batch), 1, 1), batch.device

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * torch.rand(self._shape, device=self._device)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, spread: float) -> Tensor:
        return spread * torch.randn(self._shape, device=self._device)

    def happens(self, probability: float) -> Tensor:
        return self.uniform() < probability
