"""A network with its optimiser: one update at a time."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor

from ..errors import LsrError
from ..prior.network import Network
from .damage import Examples
from .objective import loss
from .recipes import Recipe
from .team import Team

LOSS_SCALE = 4096.0  # keeps half-precision gradients from vanishing
CPU_PIXELS = 4 * 256**2  # in one pass; a larger batch adds up over several, which bounds the memory
MOST_FAILURES = 10


class Learner:
    """Every process holds the same weights, and makes the same update from the gradients of all.

    Attributes:
        average: The running mean of the weights, which is the model.
    """

    def __init__(self, network: Network, recipe: Recipe, team: Team, compiled: bool = False) -> None:
        self._recipe, self._team, self._failures = recipe, team, 0
        self._network = network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average: Network = copy.deepcopy(self._network).requires_grad_(False)
        self._weights = list(self._network.requires_grad_(True).parameters())
        self._loss = torch.compile(loss, dynamic=False) if compiled else loss
        self._optimiser = torch.optim.AdamW(self._weights, 0.0, recipe.betas, weight_decay=recipe.weight_decay)
        # An idle step makes the optimiser's tensors, so that a checkpoint has somewhere to go.
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self._optimiser.step()
        for state in self._optimiser.state.values():
            state["step"].zero_()

    def state(self) -> dict[str, Tensor]:
        """All that a run has learned, as the live tensors: writing to them restores it."""
        state = {f"average.{name}": weight for name, weight in self.average.state_dict().items()}
        for name, weight in self._network.named_parameters():
            state[f"weight.{name}"] = weight.detach()
            state |= {f"{key}.{name}": value for key, value in self._optimiser.state[weight].items()}
        return state

    def update(self, examples: Examples, kinds: list[int], step: int, total: int) -> float:
        """Learn from this process's part of a batch, and return the whole batch's loss.

        A batch whose gradient overflows is skipped. If that goes on, the run has diverged.
        """
        value, length = self._find_gradient(examples, kinds)
        if not math.isfinite(value + length):
            self._failures += 1
            if self._failures >= MOST_FAILURES:
                raise diverged(step, "the loss is no longer a number")
            return math.nan
        self._failures = 0
        self._optimiser.param_groups[0]["lr"] = self._recipe.rate_at(step, total)
        self._optimiser.step()
        # Early on the mean forgets faster, or a short run would end with its starting weights.
        share = max(self._recipe.averaging, 9 / (10 + step))
        with torch.no_grad():
            for mean, weight in zip(self.average.parameters(), self._weights, strict=True):
                mean.lerp_(weight, share)
        return value

    def _find_gradient(self, examples: Examples, kinds: list[int]) -> tuple[float, float]:
        """Leave the batch's clipped gradient with the weights. Returns the loss, and the gradient's length before."""
        recipe, device = self._recipe, self._team.device
        clean = (torch.tensor(kinds, device=device) == 0).float()
        at_once = max(1, CPU_PIXELS // recipe.architecture.size**2) if device.type == "cpu" else len(kinds)
        total = torch.zeros(1, device=device)
        self._optimiser.zero_grad(set_to_none=False)
        for start in range(0, len(kinds), at_once):
            few = slice(start, start + at_once)
            part = self._loss(self._network, examples.pick(few), clean[few], recipe) * len(clean[few]) / recipe.batch
            (LOSS_SCALE * part).backward()
            total += part.detach()
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        flat = torch.cat([total, *(gradient.flatten() for gradient in gradients)])
        self._team.add_up(flat)
        value, length = float(flat[0]), float(flat[1:].div_(LOSS_SCALE).norm())
        if 0 < recipe.clip < length:
            flat *= recipe.clip / length
        for gradient, summed in zip(gradients, flat[1:].split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(summed.view(gradient.shape))
        return value, length


def diverged(step: int, sign: str) -> LsrError:
    return LsrError(f"Training diverged at step {step}: {sign}. No model was written. Restart with a lower --rate.")
