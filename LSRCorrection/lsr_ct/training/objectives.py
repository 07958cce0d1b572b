"""What each kind of network is trained to do: its loss, its validation and its file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..device import mixed_precision
from ..prior.model_file import load_model, save_model
from ..prior.network import Architecture, Network
from ..simulation.scanner import paper_rays, within_bore, within_field
from ..tomo.backends import make_projector
from ..tomo.geometry import Grid
from ..tomo.units import HU_PER_WATER
from ..truncation.sinogram_unet import TYPICAL_RAY_MM, SinogramUNet, load_unet, save_unet
from .damage import KINDS, Examples
from .recipes import Recipe

OFFSET_MM = 32.0  # the side of the blocks whose mean error counts too, since noise hides it from single pixels
DAMAGED_KL = 0.15  # of the clean slices' KL weight: their latents are estimates, which the prior should pull less
NEAR_METAL_WEIGHT = 4.0  # pixels that weigh more have lost over a tenth of their rays


class Objective(nn.Module, ABC):
    """A network with its loss as `forward`, which is what `DistributedDataParallel` watches."""

    def __init__(self, network: Any, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe

    @abstractmethod
    def forward(self, examples: Examples) -> Tensor:
        """The mean loss over the slices."""

    @abstractmethod
    def estimate(self, network: Any, examples: Examples) -> tuple[Examples, Tensor]:
        """For validation: the examples as this network meets them, and its estimates of their targets."""

    @abstractmethod
    def save(self, network: Any, path: Path, training: Mapping[str, object]) -> None: ...


class PriorObjective(Objective):
    """L = |w (D(z) - f)|_1 + offset_weight |mean_32mm(w (D(z) - f))|_1 + kl_weight KL(z) / pixels.

    A clean slice's latents are sampled, which makes the decoder a generative model. A damaged slice's are the mean,
    which makes the encoder an estimator. The `paper` preset has w = 1 and no offsets: Eq. A1 of Kabelac et al. (2025).
    """

    def forward(self, examples: Examples) -> Tensor:
        recipe, canvas = self.recipe, self.recipe.architecture
        image, raw, coverage, target, weight, kind = (part[:, None] for part in examples)
        clean = (kind == KINDS.index("clean")).float()
        with mixed_precision(image.device):
            decoded, _, divergence = self.network.encode(image, raw, coverage, clean)
        error = (decoded.float() - target) * weight
        offsets = functional.avg_pool2d(error, max(1, round(OFFSET_MM / canvas.pixel_mm)))
        divergence = (divergence * (DAMAGED_KL + (1 - DAMAGED_KL) * clean.flatten())).mean() / canvas.size**2
        return error.abs().mean() + recipe.offset_weight * offsets.abs().mean() + recipe.kl_weight * divergence

    @torch.no_grad()
    def estimate(self, network: Network, examples: Examples) -> tuple[Examples, Tensor]:
        inputs = (part[:, None].split(4) for part in (examples.image, examples.raw, examples.coverage))
        return examples, torch.cat([network.encode(*few)[0][:, 0] for few in zip(*inputs, strict=True)])

    def save(self, network: Network, path: Path, training: Mapping[str, object]) -> None:
        save_model(network, path, training)


class UNetObjective(Objective):
    """L = |U(M X f) - X f|_1 on the paper's fan. Validation reconstructs the sinograms, so that it is in HU."""

    def __init__(self, network: SinogramUNet, recipe: Recipe, device: torch.device) -> None:
        super().__init__(network, recipe)
        shape = network.architecture
        grid = Grid.square(shape.size, shape.pixel_mm)
        self._projector = make_projector(grid, paper_rays(shape.views, shape.bins), device=device)
        self._bore = within_bore(self._projector)
        self._inside = torch.from_numpy(grid.distance_mm() < shape.fom_radius_mm).to(device)

    def forward(self, examples: Examples) -> Tensor:
        sinograms = self._projector.project(examples.target * self._bore)
        with mixed_precision(sinograms.device):
            extended = self.network(sinograms, self._projector.rays)
        return functional.l1_loss(extended, sinograms) / TYPICAL_RAY_MM

    def estimate(self, network: SinogramUNet, examples: Examples) -> tuple[Examples, Tensor]:
        projector = self._projector
        whole = projector.project(examples.target * self._bore)
        measured = within_field(projector.rays, network.architecture.fom_radius_mm, whole.device).expand_as(whole)
        extended = network.extend(whole * measured, measured, projector.rays)
        raw, estimates, target = (projector.fbp(rays) * self._bore for rays in (whole * measured, extended, whole))
        weight = torch.where(self._inside, 2.0, 0.5).expand_as(raw)
        kind = torch.full_like(examples.kind, KINDS.index("truncation"))
        return examples._replace(raw=raw, target=target, weight=weight, kind=kind), estimates

    def save(self, network: SinogramUNet, path: Path, training: Mapping[str, object]) -> None:
        save_unet(network, path, training)


def make_objective(recipe: Recipe, start: Path | None, device: torch.device) -> tuple[Objective, str | None]:
    """The recipe's objective around a new network, or around the one in the file `start`, with that file's SHA-256."""
    if isinstance(recipe.architecture, Architecture):
        prior, sha256 = load_model(start) if start else (Network(recipe.architecture), None)
        return PriorObjective(prior, recipe), sha256
    unet, sha256 = load_unet(start) if start else (SinogramUNet(recipe.architecture), None)
    return UNetObjective(unet, recipe, device), sha256


def errors_hu(estimates: Tensor, examples: Examples) -> dict[str, float]:
    """Mean absolute errors: over `all` pixels, and where each kind of damage that occurs matters."""
    error = HU_PER_WATER * (estimates - examples.target).abs()
    kind = examples.kind.expand_as(error)
    has = {name: kind == number for number, name in enumerate(KINDS)}
    regions = {
        "all": kind >= 0,
        "clean": has["clean"],
        "inside_field": has["truncation"] & (examples.weight > 1),
        "outside_field": has["truncation"] & (examples.weight < 1),
        "near_metal": has["metal"] & (examples.weight > NEAR_METAL_WEIGHT),
        "missing_views": has["views"],
    }
    return {name: float(error[region].mean()) for name, region in regions.items() if region.any()}
