"""Muon (Jordan et al., 2024) for a network's hidden weights, and Adam for its head and biases.

`torch.optim.Muon` takes no convolution kernels, computes in bfloat16 even on processors that lack it, and is missing
from the older releases of torch that LSR supports.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..device import mixed_precision

ADAM_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one rate serves both


class Muon:
    """`adam_share` is Adam's share of the learning rate."""

    def __init__(self, network: nn.Module, *, momentum: float, weight_decay: float, adam_share: float) -> None:
        self._momentum, self._weight_decay, self._adam_share = momentum, weight_decay, adam_share
        named = dict(network.named_parameters())
        self._kernels = {name: p for name, p in named.items() if p.ndim in (2, 4) and not name.startswith("head.")}
        self._momenta = {name: torch.zeros_like(kernel) for name, kernel in self._kernels.items()}
        self._others = {name: p for name, p in named.items() if name not in self._kernels}
        self._adam = torch.optim.Adam([{"params": list(self._others.values())}], lr=0, betas=(0.9, 0.98))
        # Adam makes its state at its first step, and a checkpoint must have somewhere to go.
        for parameter in self._others.values():
            parameter.grad = torch.zeros_like(parameter)
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores."""
        adam = {f"{key}.{name}": t for name, p in self._others.items() for key, t in self._adam.state[p].items()}
        return adam | {f"momentum.{name}": momentum for name, momentum in self._momenta.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = self._adam_share * rate
        self._adam.step()
        for name, kernel in self._kernels.items():
            assert kernel.grad is not None
            momentum = self._momenta[name].lerp_(kernel.grad, 1 - self._momentum)
            with mixed_precision(kernel.device):
                direction = _orthogonalised(kernel.grad.lerp(momentum, self._momentum).flatten(1))
            kernel.mul_(1 - rate * self._weight_decay)
            kernel.sub_(direction.reshape(kernel.shape), alpha=rate * ADAM_STEP_RMS * max(direction.shape) ** 0.5)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps with Muon's coefficients."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
