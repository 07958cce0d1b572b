"""The loss, and the figures by which a run is watched."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..prior.network import Network
from .damage import KINDS, Examples
from .recipes import Recipe

OFFSET_MM = 32.0
DAMAGED_KL = 0.15  # of the clean slices' KL weight
NEAR_METAL_WEIGHT = 4.0  # pixels that weigh more have lost over a tenth of their rays


def loss(network: Network, examples: Examples, clean: Tensor, recipe: Recipe) -> Tensor:
    """The mean over the slices of the weighted L1 error plus the KL divergence.

    A clean slice's latents are sampled, which makes the decoder a generative model. A damaged slice's are the mean,
    which makes the encoder an estimator.

    Args:
        clean: For each slice, 1 if it is undamaged and 0 if not.
    """
    image, raw, coverage, target, weight = (part[:, None] for part in examples)
    # bfloat16 has the range of float32, so gradients need no scaling. Cards before Ampere lack it.
    has_bfloat16 = image.is_cuda and torch.cuda.get_device_capability(image.device) >= (8, 0)
    with torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16):
        decoded, _, divergence = network.encode(image, raw, coverage, clean.view(-1, 1, 1, 1))
    miss = (decoded.float() - target) * weight
    offsets = functional.avg_pool2d(miss, max(1, round(OFFSET_MM / recipe.architecture.pixel_mm)))
    divergence = (divergence * (DAMAGED_KL + (1 - DAMAGED_KL) * clean)).mean() / recipe.architecture.size**2
    return miss.abs().mean() + recipe.offset_weight * offsets.abs().mean() + recipe.kl_weight * divergence


@torch.no_grad()
def estimate(network: Network, examples: Examples) -> Tensor:
    """The encoder's estimate of each clean slice."""
    inputs = (part[:, None].split(4) for part in (examples.image, examples.raw, examples.coverage))
    return torch.cat([network.encode(*few)[0][:, 0] for few in zip(*inputs, strict=True)])


def errors_hu(estimates: Tensor, examples: Examples, kinds: list[int]) -> dict[str, float]:
    """Mean absolute errors: over `all` pixels, and where each kind of damage that occurs matters."""
    error = 1000 * (estimates - examples.target).abs()
    index = torch.tensor(kinds, device=error.device)[:, None, None].expand_as(error)
    of = {kind: index == number for number, kind in enumerate(KINDS)}
    regions = {
        "all": index >= 0,
        "clean": of["clean"],
        "inside_field": of["truncation"] & (examples.weight > 1),
        "outside_field": of["truncation"] & (examples.weight < 1),
        "near_metal": of["metal"] & (examples.weight > NEAR_METAL_WEIGHT),
        "missing_views": of["views"],
    }
    return {name: float(error[region].mean()) for name, region in regions.items() if region.any()}
