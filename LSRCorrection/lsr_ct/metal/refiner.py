"""The refiner: a small U-Net that finishes the metal correction at the scan's resolution.

The prior sees pixels of over a millimetre, and reprojection cannot remove the streaks that a scanner stored aliased.
For each pixel the refiner mixes the estimates that it is given, adds a remainder, and says whether the scan's own
value is right there, as it is in the implant and not in its glow.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..prior.model_file import load_weights, save_weights
from ..tomo.resampling import blur

BUNDLED = Path(__file__).with_name("refiner.safetensors")
FORMAT = "lsr-ct-refiner"
REFINER_VERSION = 1
WIDTHS = 32, 48, 64, 96
"""Channels at each level. The first has half the scan's resolution, and each further one halves it again."""
WIDEST_PIXEL_MM = 1.2  # a little over the widest of the examples
_INPUTS, _TERMS = 16, 10
_DEEPEST_BLOCKS = 3


class Estimates(NamedTuple):
    """The refiner's inputs, each `[slice, row, column]`. Images are attenuation relative to water.

    Attributes:
        scan: The uncorrected slices.
        linear: With the trace interpolated linearly.
        prior: The generative model's image.
        softened: The scan less its fitted beam hardening, with the prior's values where it cannot be read.
        inpainted: That, with the trace filled from the prior.
        recovered: What the trace's own rays add to it, as far as that can be anatomy.
        lost: The share of each pixel's rays that cross the mask.
        unreadable: 2 in the mask; 1 beside it, at the dark end of the scale and outside the field; else 0.
    """

    scan: Tensor
    linear: Tensor
    prior: Tensor
    softened: Tensor
    inpainted: Tensor
    recovered: Tensor
    lost: Tensor
    unreadable: Tensor


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(features)


class Refiner(nn.Module):
    """It starts as the identity on `inpainted + recovered`."""

    def __init__(self, widths: tuple[int, ...] = WIDTHS) -> None:
        super().__init__()
        self.widths = widths
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(_INPUTS, widths[0], 2, 2)
        self.encoders = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.descents = nn.ModuleList(nn.Conv2d(upper, lower, 2, 2) for upper, lower in steps)
        self.bottom = nn.Sequential(*(_Residual(widths[-1]) for _ in range(_DEEPEST_BLOCKS)))
        self.ascents = nn.ModuleList(nn.Conv2d(lower, upper, 1) for upper, lower in steps)
        self.decoders = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 4 * (_TERMS + 1), 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, estimates: Estimates, pixel_mm: Tensor) -> tuple[Tensor, Tensor]:
        """The slices without metal and streaks, and the logit of the scan's own value being dense and right.

        Args:
            pixel_mm: `[slice]`.
        """
        scan, linear, prior, softened, inpainted, recovered, lost, unreadable = estimates
        base = inpainted + recovered
        smooth = _binomial(base)
        removed, unfilled, imagined, bridged = (image - base for image in (scan, softened, prior, linear))
        fine, mask = base - smooth, (unreadable - 1).clamp(min=0)
        inputs = [
            base.clamp(-1, 4) - 1,
            _compressed(base - 1, 0.2),
            2 * _compressed(scan - 1, 4.0),
            _compressed(removed, 0.2),
            _compressed(unfilled, 0.1),
            _compressed(recovered, 0.03),
            _compressed(imagined, 0.1),
            _compressed(bridged, 0.1),
            _compressed(fine, 0.05),
            _compressed(lost, 0.2),
            _compressed(blur(fine.abs(), 3.0), 0.03) - 0.7,
            2 * mask,
            3 * blur(mask, 2.5),
            3 * blur(mask, 7.0),
            unreadable.clamp(max=1),
            (pixel_mm.clamp(0.2, WIDEST_PIXEL_MM) / 0.7).log()[:, None, None].expand_as(base),
        ]
        terms = [
            0.3 * removed.clamp(-2, 2),
            0.3 * unfilled.clamp(-1, 1),
            0.5 * _binomial(_binomial(unfilled.clamp(-1, 1))),
            recovered,
            imagined,
            imagined - blur(imagined, 2.5),
            0.3 * bridged.clamp(-1, 1),
            fine,
            smooth - _binomial(_binomial(smooth)),
            torch.full_like(base, 0.1),
        ]
        *weights, dense = self._unet(torch.stack(inputs, 3).permute(0, 3, 1, 2)).unbind(1)
        for weight, term in zip(weights, terms, strict=True):
            base = base.addcmul(weight, term)
        return base, 6 * dense + 6 * (unreadable > 1) - 4

    def refine(self, estimates: Estimates, pixel_mm: float) -> tuple[Tensor, Tensor]:
        """`forward` for any pixel size. Wide pixels are split, or their edges would pass for aliasing."""
        split = math.ceil(pixel_mm / WIDEST_PIXEL_MM)
        sizes_mm = estimates.scan.new_full([len(estimates.scan)], pixel_mm / split)
        if split == 1:
            return self(estimates, sizes_mm)
        *images, lost = functional.interpolate(
            torch.stack(estimates[:-1], 1), scale_factor=split, mode="bicubic"
        ).unbind(1)
        unreadable = functional.interpolate(estimates.unreadable[None], scale_factor=split)[0]
        fine = Estimates._make([*images, lost.clamp(0, 1), unreadable])
        tissue, dense = self(fine, sizes_mm)
        change = functional.avg_pool2d(tissue - fine.inpainted - fine.recovered, split)
        return estimates.inpainted + estimates.recovered + change, functional.avg_pool2d(dense, split)

    def _unet(self, planes: Tensor) -> Tensor:
        rows, columns = planes.shape[2:]
        stride = 2 ** len(self.widths)
        padding = [0, math.ceil(columns / stride) * stride - columns, 0, math.ceil(rows / stride) * stride - rows]
        features = self.stem(functional.pad(planes, padding, "replicate") if any(padding) else planes)
        skips = []
        for encoder, descent in zip(self.encoders, self.descents, strict=True):
            skips.append(encoder(features))
            features = descent(skips[-1])
        features = self.bottom(features)
        for level in reversed(range(len(skips))):
            enlarged = functional.interpolate(self.ascents[level](features), scale_factor=2)
            features = self.decoders[level](enlarged.add_(skips[level]))
        return functional.pixel_shuffle(self.head(features).contiguous(), 2)[..., :rows, :columns]


def _compressed(values: Tensor, knee: float) -> Tensor:
    """Values within -2 to 2, in proportion to the input below the knee."""
    return values.div(values.abs().add_(knee)).mul_(2)


def _binomial(images: Tensor) -> Tensor:
    """A blur by (1, 2, 1) / 4 along both axes."""
    padded = functional.pad(images, (1, 1, 1, 1), "replicate")
    rows = (padded[:, :-2] + padded[:, 2:]).add_(padded[:, 1:-1], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def save_refiner(refiner: Refiner, path: Path, training: Mapping[str, object]) -> None:
    """Write the weights in half precision. `training` is stored with them, to say how they were made."""
    metadata = {
        "format": FORMAT,
        "version": str(REFINER_VERSION),
        "widths": json.dumps(refiner.widths),
        "training": json.dumps(training),
    }
    save_weights(refiner, path, metadata)


def load_refiner(path: str | None, device: torch.device) -> tuple[Refiner, str]:
    """The refiner in a file, or the bundled one, ready to correct; and the file's SHA-256."""
    refiner, sha256 = load_weights(
        Path(path or BUNDLED), "refiner", REFINER_VERSION, lambda stated: Refiner(tuple(json.loads(stated["widths"])))
    )
    return refiner.to(device, memory_format=torch.channels_last).requires_grad_(False), sha256  # type: ignore[call-overload]
