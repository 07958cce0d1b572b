"""Low-rank changes that adapt a trained network to one task (LoRA: Hu et al., ICLR 2022).

They take a quarter of the network's size, and cost no time once they are added to its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class LowRankChange(nn.Module):
    """W + U D for a kernel W, flattened to `[output, input]`. It starts as no change."""

    def __init__(self, outputs: int, rank: int, inputs: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self.down = nn.Parameter(torch.randn(rank, inputs) / math.sqrt(inputs))

    def forward(self, kernel: Tensor) -> Tensor:
        return kernel + (self.up @ self.down).view(kernel.shape)


class Adapter(nn.Module):
    """A change for each convolution of one model.

    Args:
        model_sha256: Of that model's file.
        shapes: The outputs, rank and inputs of each change.
    """

    def __init__(self, model_sha256: str = "", shapes: Sequence[Sequence[int]] = ()) -> None:
        super().__init__()
        self.model_sha256 = model_sha256
        self.shapes = shapes
        self.changes = nn.ModuleList(LowRankChange(*shape) for shape in shapes)

    @classmethod
    def untrained(cls, network: nn.Module, model_sha256: str, rank: int) -> Adapter:
        kernels = [layer.weight for layer in _convolutions(network)]
        return cls(model_sha256, [(len(kernel), min(rank, len(kernel)), kernel[0].numel()) for kernel in kernels])

    def attach_to(self, network: nn.Module) -> None:
        """For training: the network computes with the changes from now on, and passes their gradients back."""
        for layer, change in zip(_convolutions(network), self.changes, strict=True):
            parametrize.register_parametrization(layer, "weight", change)

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiply every change."""
        for change in self.changes:
            change.get_parameter("up").mul_(factor)

    @torch.no_grad()
    def merge_into(self, network: nn.Module) -> None:
        """Add the changes to the network's weights."""
        for layer, change in zip(_convolutions(network), self.changes, strict=True):
            layer.weight.copy_(change(layer.weight))


def _convolutions(network: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
