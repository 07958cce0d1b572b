"""What the refiner is trained to get right, on batches of patches `[patch, row, column]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...metal.refiner import Estimates, Refiner
from ...tomo.resampling import dilate
from .examples import CROP, Example

WEIGHTS = {"error": 1.0, "absolute": 0.4, "bone": 0.25, "harm": 30.0, "implant": 0.7, "lesion": 0.08, "contrast": 0.3}
AT_METAL_SHARE = 0.55  # of the patches
TWIN_SHARE = 0.7  # of the batches
TWIN_RIVALS = 4  # most lesions are easy to keep; without rivals, one beside dense metal can lose a third
LESION_CELL = 32  # pixels: wider than a lesion, and narrower than the way to the next
BONE = 1.25  # relative to water, like the next four
BONE_SOFTNESS = 0.04
DENSE = 3.5
EASIEST_ERROR = 0.02  # keeps slices with next to no artifact from outweighing the others
HARMLESS = 0.01
IMPLANT_SHARE = 0.15  # of a pixel


@dataclass(frozen=True)
class Batch:
    """Patches of examples. With `has_twins`, the first two differ only by lesions."""

    planes: Tensor
    pixel_mm: Tensor
    linear_error: Tensor
    has_twins: bool

    @classmethod
    def draw(cls, examples: Sequence[Example], size: int, random: np.random.Generator, rivals: int = 0) -> Batch:
        """Each patch away from the metal is drawn against so many `rivals`, by how much is left to correct in it.

        One at the metal is drawn against one rival, by how much glow it has. Of several twins, those are taken whose
        lesions the refiner's input has dimmed most.
        """
        sources = []
        patches = []
        has_twins = random.random() < TWIN_SHARE
        if has_twins:
            twins = [example for example in examples if len(example.planes) == 2]
            drawn = []
            for _ in range(TWIN_RIVALS):
                pair = twins[random.integers(len(twins))]
                drawn.append((pair, _patch(pair.planes, pair.at_lesions, random)))
            pair, patch = max(drawn, key=lambda candidate: _fading(candidate[1]))
            sources += [pair, pair]
            patches.append(patch)
        while len(sources) < size:
            is_at_metal = random.random() < AT_METAL_SHARE
            drawn = []
            for index in random.integers(len(examples), size=2 if is_at_metal else 1 + rivals):
                example = examples[index]
                places = example.at_metal if is_at_metal else example.in_tissue
                drawn.append((example, _patch(example.planes[-1:], places, random)))
            needs = np.array([_glow(patch) if is_at_metal else _streaks_left(source, patch) for source, patch in drawn])
            example, patch = drawn[random.choice(len(drawn), p=needs / needs.sum())]
            sources.append(example)
            patches.append(patch)
        pixel_mm = torch.stack([example.pixel_mm for example in sources])
        linear_error = torch.stack([example.linear_error for example in sources])
        return cls(torch.cat(patches).float(), pixel_mm, linear_error, has_twins)

    def to(self, device: torch.device) -> Batch:
        return Batch(self.planes.to(device), self.pixel_mm.to(device), self.linear_error.to(device), self.has_twins)


def _patch(planes: Tensor, places: Tensor, random: np.random.Generator) -> Tensor:
    """A patch around one of the places, mirrored or turned at random, and most often upright."""
    corner = places[random.integers(len(places))].numpy() - CROP // 2 + random.uniform(-0.35, 0.35, 2) * CROP
    top, left = corner.clip(0, np.array(planes.shape[2:]) - CROP).astype(int)
    patch = planes[..., top : top + CROP, left : left + CROP]
    patch = patch.flip([axis for axis, chance in ((3, 0.5), (2, 0.25)) if random.random() < chance])
    return patch.transpose(2, 3) if random.random() < 0.2 else patch


def _glow(patch: Tensor) -> float:
    """The root of the number of masked pixels that hold no metal, plus a hundred."""
    *inputs, _, share, _ = patch[0]
    return (((Estimates(*inputs).unreadable > 1) & (share == 0)).sum().item() + 100) ** 0.5


def _fading(twins: Tensor) -> float:
    """The share of the lesions' contrast that the refiner's input has lost."""
    *inputs, lesions, _, _ = twins[1].float() - twins[0].float()
    estimates = Estimates(*inputs)
    lost = lesions - estimates.inpainted - estimates.recovered
    return ((lost * lesions).sum() / (lesions.square().sum() + 0.05)).item()


def _streaks_left(example: Example, patch: Tensor) -> float:
    """The squared error of the refiner's input in soft tissue, relative to how hard the slice is."""
    *inputs, truth, _, _ = patch[0]
    estimates = Estimates(*inputs)
    counted = ((truth - 1).abs() < BONE - 1) & (estimates.unreadable == 0)
    error = ((estimates.inpainted - truth) * counted).float() / (example.linear_error + EASIEST_ERROR)
    return error.square().mean().item() + 1e-6


def losses(refiner: Refiner, batch: Batch) -> dict[str, Tensor]:
    """The terms of `WEIGHTS`. The last two need twins."""
    *inputs, truth, share, field = batch.planes.unbind(1)
    estimates = Estimates(*inputs)
    image, dense = refiner(estimates, batch.pixel_mm)
    touched = dilate(share > 0)
    tissue = field * ~touched
    # The image inside the implant counts a little, since the rays of a sinogram are filled from it.
    error = (image - truth) * (tissue + 0.3 * (field - tissue))
    difficulty = batch.linear_error + EASIEST_ERROR
    is_dense = (share > IMPLANT_SHARE) | (truth > DENSE)
    doubtful = is_dense | (estimates.scan > BONE + 0.5)
    mistakes = functional.binary_cross_entropy_with_logits(dense, is_dense.float(), reduction="none")
    # An implant's edge is blurred, so a pixel more or less hardly matters. Erasing its core does, and keeping glow.
    costs = torch.where(doubtful, 1, 0.05)
    costs[touched] = 0.4
    costs[~dilate(share == 0)] = 3.5
    costs[(estimates.scan > DENSE) & ~is_dense & ~dilate(touched)] = 2
    terms = {
        "error": ((error.square().mean((1, 2)) + 1e-5).sqrt() / difficulty).mean(),
        "absolute": (error.abs().mean((1, 2)) / difficulty).mean(),
        "bone": 1 - bone_dice(image, truth, tissue).mean(),
        "harm": harm((image - truth) * tissue, (estimates.scan - truth) * tissue, 6).mean(),
        "implant": ((costs * mistakes).sum((1, 2)) / (doubtful.sum((1, 2)) + 150)).mean(),
    }
    if batch.has_twins:
        lesions = (truth[1] - truth[0]) * tissue[0]
        shown = (image[1] - image[0]) * tissue[0]
        energy = lesions.square().sum() + 1e-3
        terms["lesion"] = ((shown - lesions).square().sum() / energy + 1e-3).sqrt().clamp(max=2)
        terms["contrast"] = contrast_error(shown, lesions)
    return terms


def contrast_error(shown: Tensor, lesions: Tensor) -> Tensor:
    """The share of their contrast that lesions `[row, column]` lose or gain.

    It is summed in cells, since over a whole patch a lesion that gains contrast would hide one that loses it.
    """
    missed = functional.avg_pool2d(((shown - lesions) * lesions)[None], LESION_CELL, divisor_override=1)
    return (missed.abs().sum() / (lesions.square().sum() + 1e-3)).clamp(max=2)


def harm(error: Tensor, error_before: Tensor, cell: int) -> Tensor:
    """For cells of so many pixels a side, how much further from the truth their shading is than it was."""
    shading, shading_before = (functional.avg_pool2d(errors, cell).abs() for errors in (error, error_before))
    return (shading - shading_before - HARMLESS).relu()


def bone_dice(image: Tensor, truth: Tensor, tissue: Tensor) -> Tensor:
    """A soft Dice coefficient for each patch, which is 1 where the two agree or neither has bone."""
    found, true = (torch.sigmoid((candidate - BONE) / BONE_SOFTNESS) * tissue for candidate in (image, truth))
    return (2 * (found * true).sum((1, 2)) + 200) / ((found.square() + true.square()).sum((1, 2)) + 200)
