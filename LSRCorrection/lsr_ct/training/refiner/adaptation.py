"""Adapt the prior to metal: to real implants' streaks, to heads and limbs, and to the finer canvas that it gets.

What counts is not the prior's image but the fill, FBP(p - LI(p)) for the rays p of its error. That is all of the error
that reaches a corrected slice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...device import mixed_precision
from ...metal.reconstruction import body_outline
from ...metal.search import body_canvas, implant_canvas, shown_to_encoder
from ...metal.trace import Trace
from ...prior.network import Architecture, Network
from ...prior.prior import TRAINED_RANGE, encoder_input
from ...tomo.backends import make_projector
from ...tomo.fbp import EXACT
from ...tomo.geometry import Grid, Rays
from ...tomo.inpainting import Gaps
from ...tomo.projector import Projector
from ...tomo.resampling import Resampler, blur, dilate
from .losses import EASIEST_ERROR, bone_dice, contrast_error, harm
from .scans import SimulatedScan

RANK = 32
KEPT_SHARE = 0.75
"""Of the learned changes (Wortsman et al., CVPR 2022). On unseen patients this gains a little more than all."""
BATCH = 2
TWIN_SHARE = 0.25  # of the batches
WEIGHTS = {"fill": 1.0, "absolute": 0.5, "image": 0.4, "bone": 0.12, "harm": 15.0, "contrast": 0.15}
MARGIN = 24  # pixels around the canvas, so that it can be moved and turned
TURN, STRETCH, SHIFT = 0.08, 0.05, 0.08  # in radians, as a share, and as a share of half the canvas
OUTSIDE_FIELD, OUTSIDE_TISSUE = 0.3, 0.15  # how much an error counts there
NEAR_METAL = 0.08  # the share of its rays that a pixel there has lost


@dataclass(frozen=True, kw_only=True)
class CanvasExample:
    """A simulated scan on one of the prior's canvases, with a margin.

    Attributes:
        planes: `[twin, plane, row, column]`: what the encoder is shown, and the mask, field, truth and tissue.
        linear_error: See `SimulatedScan.error_of`.
    """

    planes: Tensor
    linear_error: Tensor

    @classmethod
    def of(
        cls, scan: SimulatedScan, projector: Projector, architecture: Architecture, random: np.random.Generator
    ) -> CanvasExample:
        slices = scan.slices
        trace = Trace(projector, slices.mask)
        linear = trace.inpaint(slices.scan)
        placing = architecture, scan.grid, body_outline(slices.scan), slices.mask[0].numpy()
        canvas = implant_canvas(*placing, architecture.size) if random.integers(2) else body_canvas(*placing)
        wider = Grid.square(architecture.size + 2 * MARGIN, canvas.grid.pixel_mm[0])
        # The rays of light parts such as aluminium are trusted, so the prior must show those parts.
        unmasked = dilate(scan.share > 0) & ~dilate(slices.mask, 2)
        truth = torch.where(unmasked, linear, scan.truth).clamp(*TRAINED_RANGE)
        shown = shown_to_encoder(slices.scan, linear, trace.lost())
        planes = [*shown, slices.mask, slices.field, truth, scan.tissue().expand_as(truth)]
        to_canvas = Resampler(scan.grid, wider, projector.device, canvas.centre).to_target
        on_canvas = torch.stack([to_canvas(plane) for plane in planes], 1)
        return cls(planes=on_canvas.half(), linear_error=scan.error_of(linear))


class Adaptation:
    """The losses of a network on random views of the examples."""

    def __init__(self, network: Network, examples: Sequence[CanvasExample], device: torch.device) -> None:
        self._network = network
        self._examples = examples
        self._twins = [example for example in examples if len(example.planes) == 2]
        self._size = size = network.architecture.size
        rays = Rays.parallel(round(1.125 * size), round(1.43 * size), 1.0)
        self._projector = make_projector(Grid.square(size, 1.0), rays, device=device)

    def losses(self, random: np.random.Generator) -> dict[str, Tensor]:
        """The terms of `WEIGHTS`. The last needs twins."""
        has_twins = random.random() < TWIN_SHARE and len(self._twins) > 0
        if has_twins:
            drawn = [self._twins[random.integers(len(self._twins))]]
        else:
            drawn = [self._examples[index] for index in random.integers(len(self._examples), size=BATCH)]
        views = [self._view(example.planes if has_twins else example.planes[-1:], random) for example in drawn]
        planes = torch.cat(views).to(self._projector.device)
        difficulty = torch.stack([example.linear_error for example in drawn]).to(planes.device) + EASIEST_ERROR
        image, lost, raw, mask, field, truth, tissue = planes.unbind(1)
        tissue = tissue.clamp(0, 1)
        area = tissue.sum((1, 2)) + 50

        def rms(errors: Tensor) -> Tensor:
            return ((errors.square().sum((1, 2)) / area + 1e-6).sqrt() / difficulty).mean()

        def absolute(errors: Tensor) -> Tensor:
            return (errors.abs().sum((1, 2)) / area / difficulty).mean()

        shown = (plane[:, None] for plane in encoder_input(image, 1 - lost, raw))
        with mixed_precision(planes.device):
            estimate, _, _ = self._network.encode(*shown)
        error = (estimate[:, 0] - truth) * (OUTSIDE_FIELD + (1 - OUTSIDE_FIELD) * field.clamp(0, 1))
        fill = self._fill(error, mask) * tissue
        error = error * (OUTSIDE_TISSUE + (1 - OUTSIDE_TISSUE) * tissue)
        terms = {
            "fill": rms(fill),
            "absolute": absolute(fill),
            "image": (rms(error) + absolute(error)) / 2,
            "bone": 1 - bone_dice(truth + fill, truth, tissue * (lost > NEAR_METAL)).mean(),
            "harm": (harm(fill, (raw - truth) * tissue, 4).mean((1, 2)) * self._size**2 / area).mean(),
        }
        if has_twins:
            terms["contrast"] = contrast_error(estimate[1, 0] - estimate[0, 0], (truth[1] - truth[0]) * tissue[0])
        return terms

    def _view(self, planes: Tensor, random: np.random.Generator) -> Tensor:
        """The canvas after a random affine map, which keeps rays straight."""
        turn = random.normal(0, TURN)
        scale = np.exp(random.normal(0, STRETCH, 2)) * self._size / planes.shape[-1]
        scale[0] *= random.choice([-1, 1])
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        matrix = torch.tensor(np.c_[rotation * scale, random.uniform(-SHIFT, SHIFT, 2)], dtype=torch.float32)
        shape = [len(planes), 1, self._size, self._size]
        places = functional.affine_grid(matrix.expand(len(planes), 2, 3), shape, align_corners=False)
        return functional.grid_sample(planes.float(), places, "bicubic", "border", align_corners=False)

    def _fill(self, error: Tensor, mask: Tensor) -> Tensor:
        # The trace is as narrow as on the scan's finer grid, which that of `Trace` would not be.
        gaps = Gaps(self._projector.project(blur(mask, 0.5)) < 0.3)
        rays = self._projector.project(error)
        return self._projector.fbp(rays - gaps.interpolate(rays), EXACT)
