"""What the refiner is trained to get right, on batches of patches `[patch, row, column]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...metal.refiner import Estimates, Refiner
from .examples import CROP, Example

WEIGHTS = {"error": 1.0, "absolute": 0.4, "bone": 0.25, "harm": 15.0, "implant": 0.8, "lesion": 0.08, "contrast": 0.3}
AT_METAL_SHARE = 0.55
BONE = 1.25  # relative to water, like the next four
BONE_SOFTNESS = 0.04
DENSE = 3.5
EASIEST_ERROR = 0.02  # keeps slices with next to no artifact from outweighing the others
HARMLESS = 0.01
IMPLANT_SHARE = 0.15  # of a pixel


@dataclass(frozen=True)
class Batch:
    """Patches of examples. The first two are twins, without and with lesions."""

    planes: Tensor
    pixel_mm: Tensor
    linear_error: Tensor

    @classmethod
    def draw(cls, examples: Sequence[Example], size: int, random: np.random.Generator, rivals: int = 0) -> Batch:
        """Each patch away from the metal is drawn against so many `rivals`, by how much is left to correct in it."""
        twins = [example for example in examples if len(example.planes) == 2]
        pair = twins[random.integers(len(twins))]
        sources, patches = [pair, pair], [_patch(pair.planes, pair.at_lesions, random)]
        for index in random.integers(len(examples), size=size - 2):
            example = examples[index]
            is_at_metal = random.random() < AT_METAL_SHARE
            patch = _patch(example.planes[-1:], example.at_metal if is_at_metal else example.in_tissue, random)
            if rivals and not is_at_metal:
                others = [examples[other] for other in random.integers(len(examples), size=rivals)]
                drawn = [(example, patch), *((e, _patch(e.planes[-1:], e.in_tissue, random)) for e in others)]
                needs = np.array([_streaks_left(*pair) for pair in drawn])
                example, patch = drawn[random.choice(len(drawn), p=needs / needs.sum())]
            sources.append(example)
            patches.append(patch)
        pixel_mm = torch.stack([example.pixel_mm for example in sources])
        return cls(torch.cat(patches).float(), pixel_mm, torch.stack([example.linear_error for example in sources]))

    def to(self, device: torch.device) -> Batch:
        return Batch(self.planes.to(device), self.pixel_mm.to(device), self.linear_error.to(device))


def _patch(planes: Tensor, places: Tensor, random: np.random.Generator) -> Tensor:
    """A patch around one of the places, mirrored or turned at random, and most often upright."""
    corner = places[random.integers(len(places))].numpy() - CROP // 2 + random.uniform(-0.35, 0.35, 2) * CROP
    top, left = corner.clip(0, np.array(planes.shape[2:]) - CROP).astype(int)
    patch = planes[..., top : top + CROP, left : left + CROP]
    patch = patch.flip([axis for axis, chance in ((3, 0.5), (2, 0.25)) if random.random() < chance])
    return patch.transpose(2, 3) if random.random() < 0.2 else patch


def _streaks_left(example: Example, patch: Tensor) -> float:
    """The squared error of the refiner's input in soft tissue, relative to how hard the slice is."""
    *inputs, truth, _, _ = patch[0]
    estimates = Estimates(*inputs)
    counted = ((truth - 1).abs() < BONE - 1) & (estimates.unreadable == 0)
    error = ((estimates.inpainted - truth) * counted).float() / (example.linear_error + EASIEST_ERROR)
    return error.square().mean().item() + 1e-6


def losses(refiner: Refiner, batch: Batch) -> dict[str, Tensor]:
    """Each term of `WEIGHTS`."""
    *inputs, truth, share, field = batch.planes.unbind(1)
    estimates = Estimates(*inputs)
    image, dense = refiner(estimates, batch.pixel_mm)
    tissue = field * (1 - functional.max_pool2d((share > 0).float(), 3, 1, 1))
    # The image inside the implant counts a little, since the rays of a sinogram are filled from it.
    error = (image - truth) * (tissue + 0.3 * (field - tissue))
    difficulty = batch.linear_error + EASIEST_ERROR
    shading, shading_before = (
        functional.avg_pool2d((candidate - truth) * tissue, 6).abs() for candidate in (image, estimates.scan)
    )
    is_dense = (share > IMPLANT_SHARE) | (truth > DENSE)
    doubtful = is_dense | (estimates.scan > BONE + 0.5)
    mistakes = functional.binary_cross_entropy_with_logits(dense, is_dense.float(), reduction="none")
    # Erasing an implant's core is the worst mistake. Its edge is blurred, so a pixel more or less hardly matters.
    is_core = -functional.max_pool2d(-share, 3, 1, 1) > 0
    is_edge = (tissue < field) & ~is_dense
    mistakes = mistakes * torch.where(is_core, 3, torch.where(is_edge, 0.4, torch.where(doubtful, 1, 0.05)))

    lesions, shown = (truth[1] - truth[0]) * tissue[0], (image[1] - image[0]) * tissue[0]
    energy = lesions.square().sum() + 1e-3
    return {
        "error": ((error.square().mean((1, 2)) + 1e-5).sqrt() / difficulty).mean(),
        "absolute": (error.abs().mean((1, 2)) / difficulty).mean(),
        "bone": 1 - _bone_dice(image, truth, tissue).mean(),
        "harm": (shading - shading_before - HARMLESS).relu().mean(),
        "implant": (mistakes.sum((1, 2)) / (doubtful.sum((1, 2)) + 150)).mean(),
        "lesion": ((shown - lesions).square().sum() / energy + 1e-3).sqrt().clamp(max=2),
        "contrast": (1 - ((shown * lesions).sum() + 1e-3) / energy).abs().clamp(max=2),
    }


def _bone_dice(image: Tensor, truth: Tensor, tissue: Tensor) -> Tensor:
    """A soft Dice coefficient for each patch, which is 1 where the two agree or neither has bone."""
    found, true = (torch.sigmoid((candidate - BONE) / BONE_SOFTNESS) * tissue for candidate in (image, truth))
    return (2 * (found * true).sum((1, 2)) + 200) / ((found.square() + true.square()).sum((1, 2)) + 200)
