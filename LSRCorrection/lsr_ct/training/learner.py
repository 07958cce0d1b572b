"""A network with its optimiser: one update at a time."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

from ..errors import LsrError
from ..prior.network import Network
from .damage import Examples
from .objective import loss
from .recipes import Recipe
from .team import Team

CPU_PIXELS = 4 * 256**2  # in one pass; a larger batch adds up over several, which bounds the memory
MOST_FAILURES = 10


class _Objective(nn.Module):
    """The loss as a module's `forward`, which is what `DistributedDataParallel` watches."""

    def __init__(self, network: Network, recipe: Recipe, compiled: bool) -> None:
        super().__init__()
        self.network, self._recipe = network, recipe
        self._loss = torch.compile(loss, dynamic=False) if compiled else loss

    def forward(self, examples: Examples, clean: Tensor) -> Tensor:
        return self._loss(self.network, examples, clean, self._recipe)


class Learner:
    """Every process holds the same weights, and makes the same update from the gradients of all.

    Attributes:
        average: The running mean of the weights, which is the model.
    """

    def __init__(self, network: Network, recipe: Recipe, team: Team, compiled: bool = False) -> None:
        self._recipe, self._team, self._failures = recipe, team, 0
        self._network = network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._weights = list(self._network.requires_grad_(True).parameters())
        objective = _Objective(self._network, recipe, compiled)
        self._objective = DistributedDataParallel(objective) if team.size > 1 else objective
        self._mean = AveragedModel(self._network, avg_fn=self._blend).requires_grad_(False)
        self.average = cast(Network, self._mean.module)
        self._optimiser = torch.optim.AdamW(self._weights, 0.0, recipe.betas, weight_decay=recipe.weight_decay)
        self._schedule: LambdaLR | None = None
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

        Steps follow one another from the first call on. A batch whose gradient is not finite is skipped. If that goes
        on, the run has diverged.
        """
        self._schedule = self._schedule or self._begin(step, total)
        value = self._find_gradient(examples, kinds)
        length = float(nn.utils.clip_grad_norm_(self._weights, self._recipe.clip or math.inf))
        self._failures = 0 if math.isfinite(value + length) else self._failures + 1
        if self._failures >= MOST_FAILURES:
            raise diverged(step, "the loss is no longer a number")
        if not self._failures:
            self._optimiser.step()
            self._mean.update_parameters(self._network)
        self._schedule.step()
        return math.nan if self._failures else value

    def _begin(self, step: int, total: int) -> LambdaLR:
        """The schedule and the mean need no state of their own in a checkpoint: both follow from the step."""
        self._mean.n_averaged.fill_(step)
        self._optimiser.param_groups[0]["lr"] = 1.0
        return LambdaLR(self._optimiser, lambda later: self._recipe.rate_at(step + later, total))

    def _blend(self, mean: Tensor, weight: Tensor, count: Tensor | int) -> Tensor:
        """Early on the mean forgets faster, or a short run would end with its starting weights."""
        return mean.lerp(weight, torch.as_tensor(9 / (10 + count)).clamp(min=self._recipe.averaging))

    def _find_gradient(self, examples: Examples, kinds: list[int]) -> float:
        """Leave the whole batch's gradient with the weights, and return its loss."""
        recipe, team = self._recipe, self._team
        clean = (torch.tensor(kinds, device=team.device) == 0).float()
        at_once = max(1, CPU_PIXELS // recipe.architecture.size**2) if team.device.type == "cpu" else len(kinds)
        total = torch.zeros(1, device=team.device)
        self._optimiser.zero_grad(set_to_none=False)
        for start in range(0, len(kinds), at_once):
            few, objective = slice(start, start + at_once), self._objective
            more_to_come = isinstance(objective, DistributedDataParallel) and few.stop < len(kinds)
            with objective.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
                part = objective(examples.pick(few), clean[few]) * len(clean[few]) / recipe.batch
                (team.size * part).backward()  # The processes' gradients are averaged, and we need their sum.
            total += part.detach()
        team.add_up(total)
        return float(total)


def diverged(step: int, sign: str) -> LsrError:
    return LsrError(f"Training diverged at step {step}: {sign}. No model was written. Restart with a lower --rate.")
