"""Muon (Jordan et al., 2024) for the hidden convolutions, and AdamW for the other parameters.

`torch.optim.Muon` takes no convolution kernels, computes in bfloat16, which most processors lack, and is missing from
the older releases of torch that LSR supports.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...metal.refiner import Refiner

MOMENTUM = 0.93
WEIGHT_DECAY = 0.05
ADAM_SHARE = 0.5  # of the learning rate
ADAM_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one rate serves both


class Optimiser:
    def __init__(self, refiner: Refiner) -> None:
        named = dict(refiner.named_parameters())
        self._kernels = {name: p for name, p in named.items() if p.ndim == 4 and not name.startswith("head")}
        self._momenta = {name: torch.zeros_like(kernel) for name, kernel in self._kernels.items()}
        self._others = {name: p for name, p in named.items() if name not in self._kernels}
        self._adam = torch.optim.AdamW(self._others.values(), lr=0, betas=(0.9, 0.98), weight_decay=0)
        # AdamW makes its state at its first step, and a checkpoint must have somewhere to go.
        for parameter in self._others.values():
            parameter.grad = torch.zeros_like(parameter)
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores."""
        adam = {f"{key}.{name}": t for name, p in self._others.items() for key, t in self._adam.state[p].items()}
        return adam | {f"momentum.{name}": momentum for name, momentum in self._momenta.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = ADAM_SHARE * rate
        self._adam.step()
        for name, kernel in self._kernels.items():
            assert kernel.grad is not None
            momentum = self._momenta[name].lerp_(kernel.grad, 1 - MOMENTUM)
            direction = _orthogonalised(kernel.grad.lerp(momentum, MOMENTUM).flatten(1))
            kernel.mul_(1 - rate * WEIGHT_DECAY)
            kernel.sub_(direction.reshape(kernel.shape), alpha=rate * ADAM_STEP_RMS * max(direction.shape) ** 0.5)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps with Muon's coefficients."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
