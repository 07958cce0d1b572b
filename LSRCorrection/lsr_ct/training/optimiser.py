"""One update of a network's weights, shared among the processes that train together."""

from __future__ import annotations

import datetime
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

from ..errors import LsrError
from .damage import Examples
from .objectives import Objective

TIMEOUT = datetime.timedelta(hours=12)  # the other processes wait while one reads every scan
CPU_PIXELS = 4 * 256**2  # in one pass; a larger batch accumulates over several, which bounds the memory
MOST_FAILURES = 10  # steps in a row whose gradient is not finite


@dataclass(frozen=True)
class Process:
    """This process, alone or among those that `torchrun` started. Only the main one reports and writes results."""

    device: torch.device
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The tensor, replaced by its sum over all processes."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Replace tensors by the main process's."""
        for tensor in tensors if self.world_size > 1 else ():
            sent = tensor.to(self.device).contiguous()
            distributed.broadcast(sent, 0)
            tensor.copy_(sent)

    def barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


@contextmanager
def process_group(device: torch.device) -> Iterator[Process]:
    """Under `torchrun`, each process on a machine takes a GPU of its own."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Process(device)
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    if device.type == "cuda":
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has only Gloo.
    distributed.init_process_group("nccl" if has_nccl else "gloo", timeout=TIMEOUT)
    try:
        yield Process(device, distributed.get_rank(), local_rank, distributed.get_world_size())
        distributed.barrier()  # torch 2.2 can deadlock if the group ends while its threads still hold our tensors
    finally:
        distributed.destroy_process_group()


class Optimiser:
    """AdamW with the recipe's schedule, gradient clipping, and an exponential moving average (EMA) of the weights.

    Args:
        done, total: The steps of the run. The schedule and the EMA follow from these, and need no place in `state`.

    Attributes:
        average: The network with the averaged weights, which is the model.
    """

    def __init__(self, objective: Objective, process: Process, done: int, total: int, compiled: bool = False) -> None:
        self._recipe = recipe = objective.recipe
        self._process = process
        self._failures = 0
        self._network = objective.network.to(process.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._weights = list(self._network.requires_grad_(True).parameters())
        if compiled:
            objective.compile(dynamic=False)
        self._objective = DistributedDataParallel(objective) if process.world_size > 1 else objective
        self._ema = AveragedModel(self._network, avg_fn=self._blend).requires_grad_(False)
        self._ema.n_averaged.fill_(done)
        self.average = self._ema.module

        # An idle step makes AdamW's tensors, so that a checkpoint has somewhere to go.
        self._adam = torch.optim.AdamW(self._weights, 0.0, recipe.betas, weight_decay=recipe.weight_decay)
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self._adam.step()
        for state in self._adam.state.values():
            state["step"].zero_()
        self._adam.param_groups[0]["lr"] = 1.0
        self._schedule = LambdaLR(self._adam, lambda later: recipe.rate_at(done + later, total))

    def state(self) -> dict[str, Tensor]:
        """All that a run has learned, as the live tensors: writing to them restores it."""
        state = {f"average.{name}": weight for name, weight in self.average.state_dict().items()}
        for name, weight in self._network.named_parameters():
            state[f"weight.{name}"] = weight.detach()
            state |= {f"{key}.{name}": value for key, value in self._adam.state[weight].items()}
        return state

    def step(self, examples: Examples, number: int) -> float:
        """Learn from this process's part of a batch. Returns the whole batch's loss, or NaN if it had to be skipped."""
        loss = self._accumulate_gradient(examples)
        norm = float(nn.utils.clip_grad_norm_(self._weights, self._recipe.clip or math.inf))
        self._failures = 0 if math.isfinite(loss + norm) else self._failures + 1
        if self._failures >= MOST_FAILURES:
            raise diverged(number, "the loss is no longer a number")
        if not self._failures:
            self._adam.step()
            self._ema.update_parameters(self._network)
        self._schedule.step()
        return math.nan if self._failures else loss

    def _blend(self, average: Tensor, weight: Tensor, count: Tensor | int) -> Tensor:
        """Early on the average forgets faster, or a short run would end with its starting weights."""
        return average.lerp(weight, torch.as_tensor(9 / (10 + count)).clamp(min=self._recipe.averaging))

    def _accumulate_gradient(self, examples: Examples) -> float:
        """Leave the whole batch's gradient with the weights, and return its loss."""
        process, objective = self._process, self._objective
        count = len(examples.target)
        at_once = max(1, CPU_PIXELS // examples.target[0].numel()) if process.device.type == "cpu" else count
        total = torch.zeros(1, device=process.device)
        self._adam.zero_grad(set_to_none=False)
        for start in range(0, count, at_once):
            few = examples.pick(slice(start, start + at_once))
            more_to_come = isinstance(objective, DistributedDataParallel) and start + at_once < count
            with objective.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
                part = objective(few) * len(few.target) / self._recipe.batch
                (process.world_size * part).backward()  # DDP averages the gradients, and their sum is needed.
            total += part.detach()
        return float(process.all_reduce(total))


def diverged(step: int, sign: str) -> LsrError:
    return LsrError(f"Training diverged at step {step}: {sign}. No model was written. Restart with a lower --rate.")
