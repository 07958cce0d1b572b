"""The refiner: a small U-Net that finishes the metal correction at the scan's resolution.

The prior sees pixels of over a millimetre, and reprojection cannot remove the streaks that a scanner stored aliased.
For each pixel the refiner mixes the estimates that it is given, adds a remainder, and says whether the scan's own
value is right there, as it is in the implant and not in its glow.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..device import mixed_precision
from ..errors import LsrError
from ..prior.adapter import Adapter
from ..prior.model_file import load_weights, save_weights
from ..tomo.resampling import blur

BUNDLED = Path(__file__).with_name("refiner.safetensors")
FORMAT = "lsr-ct-refiner"
REFINER_VERSION = 2
WIDTHS = 32, 48, 64, 96
"""Channels at each level. The first has half the scan's resolution, and each further one halves it again."""
WIDEST_PIXEL_MM = 1.2  # a little over the widest of the examples
_CELL = 4  # pixels: the resolution of the second level
_FINE_INPUTS, _FINE_TERMS = 12, 10
_CELL_INPUTS, _CELL_TERMS = 12, 7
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
    """f = b + sum_k w_k t_k, for the base b = inpainted + recovered, terms t_k made of the estimates, and weights w_k.

    The U-Net gives the weights, which start at zero. Fine terms get one for each pixel, and shading terms one for each
    cell of 4 x 4 pixels: under strong fine streaks, only the mean of many pixels still tells the true shading.

    Attributes:
        adapter: The changes to the prior that gave the estimates which this refiner was trained on.
    """

    def __init__(self, widths: tuple[int, ...] = WIDTHS, adapter: Adapter | None = None) -> None:
        super().__init__()
        self.widths = widths
        self.adapter = adapter or Adapter()
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(_FINE_INPUTS, widths[0], 2, 2)
        self.cell_stem = nn.Conv2d(_CELL_INPUTS, widths[1], 1)
        self.encoders = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.descents = nn.ModuleList(nn.Conv2d(upper, lower, 2, 2) for upper, lower in steps)
        self.bottom = nn.Sequential(*(_Residual(widths[-1]) for _ in range(_DEEPEST_BLOCKS)))
        self.ascents = nn.ModuleList(nn.Conv2d(lower, upper, 1) for upper, lower in steps)
        self.decoders = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.head = nn.ModuleList(
            [nn.Conv2d(widths[0], 4 * (_FINE_TERMS + 1), 1), nn.Conv2d(widths[1], _CELL_TERMS, 1)]
        )
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, estimates: Estimates, pixel_mm: Tensor) -> tuple[Tensor, Tensor]:
        """The slices without metal and streaks, and the logit of the scan's own value being dense and right.

        The factors and knees only bring each plane to a like size. Changing one takes a new training.

        Args:
            pixel_mm: `[slice]`.
        """
        rows, columns = estimates.scan.shape[1:]
        stride = 2 ** len(self.widths)
        padding = [0, -columns % stride, 0, -rows % stride]
        planes = [functional.pad(plane, padding, "replicate") if any(padding) else plane for plane in estimates]
        scan, linear, prior, softened, inpainted, recovered, lost, unreadable = planes

        base = inpainted + recovered
        smooth = _binomial(base)
        fine = base - smooth
        to_scan = (scan - base).clamp_(-2, 2)
        to_softened = (softened - base).clamp_(-1, 1)
        to_linear = (linear - base).clamp_(-1, 1)
        to_prior = prior - base
        mask = (unreadable - 1).clamp_(min=0)
        hidden = unreadable.clamp(max=1)

        scan_cells = _cells(to_scan.clamp(-0.7, 0.7).mul_(1 - hidden))
        softened_cells = _cells(to_softened)
        prior_cells = _cells(to_prior)
        mask_cells = _cells(mask)
        shadings = [
            blur(scan_cells, 1.0),
            blur(scan_cells, 2.5),
            blur(softened_cells, 0.8),
            blur(softened_cells, 2.5),
            _binomial(_cells(to_linear)),
            _binomial(prior_cells),
        ]
        cell_inputs = [
            *(_compressed(shading, 0.04) for shading in shadings),
            _compressed(_cells(base) - 1, 0.08),
            _compressed(_binomial(_cells(fine.abs())), 0.03) - 0.7,
            _compressed(_binomial(_cells(to_softened.abs())), 0.08) - 0.7,
            3 * blur(mask_cells, 1.7),
            _compressed(blur(mask_cells, 4.0), 0.1),
            (pixel_mm.clamp(0.2, WIDEST_PIXEL_MM) / 0.7).log()[:, None, None].expand_as(mask_cells),
        ]
        inputs = [
            base.clamp(-1, 4).sub_(1),
            _compressed(base - 1, 0.2),
            _compressed(scan - 1, 4.0).mul_(2),
            _compressed(to_scan, 0.2),
            _compressed(to_softened, 0.1),
            _compressed(recovered, 0.03),
            _compressed(to_prior, 0.1),
            _compressed(to_linear, 0.1),
            _compressed(fine, 0.05),
            _compressed(lost, 0.2),
            2 * mask,
            hidden,
        ]
        terms = [
            (0.3, to_scan),
            (0.3, to_softened),
            (0.5, _binomial(_binomial(to_softened))),
            (1.0, recovered),
            (1.0, to_prior),
            (1.0, to_prior - _pixels(prior_cells)),
            (0.3, to_linear),
            (1.0, fine),
            (1.0, smooth - _binomial(_binomial(smooth))),
        ]

        with mixed_precision(scan.device) if self.training else nullcontext():
            (*weights, remainder, dense), (*cell_weights, cell_remainder) = self._unet(inputs, cell_inputs)
        shading = 0.05 * cell_remainder
        for weight, term in zip(cell_weights, shadings, strict=True):
            shading = shading.addcmul(weight, term, value=0.4)
        image = _pixels(shading).add_(base).add_(remainder, alpha=0.1)
        for weight, (factor, term) in zip(weights, terms, strict=True):
            image.addcmul_(weight, term, value=factor)
        return image[:, :rows, :columns], (6 * (dense + mask) - 4)[:, :rows, :columns]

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

    def _unet(self, inputs: list[Tensor], cell_inputs: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """From planes of pixels and of cells, the weights for each."""
        features = self.stem(_as_channels(inputs))
        skips = []
        for level, (encoder, descent) in enumerate(zip(self.encoders, self.descents, strict=True)):
            if level == 1:
                features = features + self.cell_stem(_as_channels(cell_inputs))
            skips.append(encoder(features))
            features = descent(skips[-1])
        features = self.bottom(features)
        for level in reversed(range(len(skips))):
            enlarged = functional.interpolate(self.ascents[level](features), scale_factor=2)
            features = skips[level] = self.decoders[level](enlarged.add_(skips[level]))
        weights = functional.pixel_shuffle(self.head[0](skips[0]).contiguous(), 2)
        return weights.float().unbind(1), self.head[1](skips[1]).float().unbind(1)


def _as_channels(planes: list[Tensor]) -> Tensor:
    return torch.stack(planes, 1).contiguous(memory_format=torch.channels_last)


def _cells(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, _CELL)


def _pixels(cells: Tensor) -> Tensor:
    return functional.interpolate(cells[None], scale_factor=_CELL, mode="bilinear")[0]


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
        "adapter": json.dumps({"model_sha256": refiner.adapter.model_sha256, "shapes": refiner.adapter.shapes}),
        "training": json.dumps(training),
    }
    save_weights(refiner, path, metadata)


def load_refiner(path: str | None, device: torch.device) -> tuple[Refiner, str]:
    """The refiner in a file, or the bundled one, ready to correct; and the file's SHA-256."""

    def build(stated: Mapping[str, str]) -> Refiner:
        if int(stated["version"]) < REFINER_VERSION:
            raise LsrError(f"The refiner {path} was trained on other inputs than LSR now makes. Train it again.")
        return Refiner(tuple(json.loads(stated["widths"])), Adapter(**json.loads(stated["adapter"])))

    refiner, sha256 = load_weights(Path(path or BUNDLED), "refiner", REFINER_VERSION, build)
    return refiner.to(device, memory_format=torch.channels_last).eval().requires_grad_(False), sha256  # type: ignore[call-overload]
