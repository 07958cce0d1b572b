"""The processes that train together: one, or those that `torchrun` started."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

PATIENCE = datetime.timedelta(hours=12)  # the others wait while one process reads every scan


@dataclass(frozen=True)
class Team:
    """This process's place. The one of rank 0 leads: it alone reports, validates and writes results."""

    device: torch.device
    rank: int = 0
    local_rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum over all processes."""
        if self.size > 1:
            distributed.all_reduce(tensor)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Replace tensors by the leader's."""
        for tensor in tensors if self.size > 1 else ():
            sent = tensor.to(self.device).contiguous()
            distributed.broadcast(sent, 0)
            tensor.copy_(sent)

    def wait(self) -> None:
        """Return when every process has come here."""
        token = torch.zeros(1, device=self.device)
        self.add_up(token)
        token.item()


@contextmanager
def join_team(device: torch.device) -> Iterator[Team]:
    """Under `torchrun`, each process on a machine takes a GPU of its own."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    if device.type == "cuda":
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has only Gloo.
    distributed.init_process_group("nccl" if nccl else "gloo", timeout=PATIENCE)
    try:
        yield Team(device, distributed.get_rank(), local_rank, distributed.get_world_size())
        distributed.barrier()  # torch 2.2 can deadlock if the group ends while its threads still hold our tensors
    finally:
        distributed.destroy_process_group()
