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
from ...metal.reconstruction import body_outline, place_canvas, shown_to_encoder
from ...metal.trace import Trace
from ...prior.network import Architecture, Network
from ...prior.prior import TRAINED_RANGE, encoder_input
from ...tomo.backends import make_projector
from ...tomo.fbp import EXACT
from ...tomo.geometry import Grid, Rays
from ...tomo.inpainting import Gaps
from ...tomo.projector import Projector
from ...tomo.resampling import Resampler, blur
from .losses import EASIEST_ERROR, bone_dice, harm
from .scans import SimulatedScan

RANK = 32
KEPT_SHARE = 0.5
"""Of the learned changes (Wortsman et al., CVPR 2022). On unseen patients half gains as much as all, and errs less."""
BATCH = 2
WEIGHTS = {"fill": 1.0, "absolute": 0.5, "image": 0.4, "bone": 0.12, "harm": 15.0}
MARGIN = 24  # pixels around the canvas, so that it can be moved and turned
TURN, STRETCH, SHIFT = 0.08, 0.05, 0.08  # in radians, as a share, and as a share of half the canvas
OUTSIDE_FIELD, OUTSIDE_TISSUE = 0.3, 0.15  # how much an error counts there
NEAR_METAL = 0.08  # the share of its rays that a pixel there has lost


@dataclass(frozen=True, kw_only=True)
class CanvasExample:
    """A simulated scan on the prior's canvas, with a margin.

    Attributes:
        planes: `[plane, row, column]`: what the encoder is shown, and the mask, field, truth and tissue.
        linear_error: See `SimulatedScan.error_of`.
    """

    planes: Tensor
    linear_error: Tensor

    @classmethod
    def of(cls, scan: SimulatedScan, projector: Projector, architecture: Architecture) -> CanvasExample:
        slices = scan.slices
        trace = Trace(projector, slices.mask)
        linear = trace.inpaint(slices.scan)
        canvas, centre = place_canvas(architecture, scan.grid, body_outline(slices.scan), slices.mask[0].numpy())
        wider = Grid.square(architecture.size + 2 * MARGIN, canvas.pixel_mm[0])
        resampler = Resampler(scan.grid, wider, projector.device, centre)
        known = [slices.mask, slices.field, scan.truth.clamp(*TRAINED_RANGE), scan.tissue()[None]]
        planes = [*shown_to_encoder(resampler, slices.scan, linear, trace.lost()), *map(resampler.to_target, known)]
        return cls(planes=torch.cat(planes).half(), linear_error=scan.error_of(linear))


class Adaptation:
    """The losses of a network on random views of the examples."""

    def __init__(self, network: Network, examples: Sequence[CanvasExample], device: torch.device) -> None:
        self._network = network
        self._examples = examples
        self._size = size = network.architecture.size
        rays = Rays.parallel(round(1.125 * size), round(1.43 * size), 1.0)
        self._projector = make_projector(Grid.square(size, 1.0), rays, device=device)

    def losses(self, random: np.random.Generator) -> dict[str, Tensor]:
        """Each term of `WEIGHTS`."""
        drawn = [self._examples[index] for index in random.integers(len(self._examples), size=BATCH)]
        planes = torch.cat([self._view(example, random) for example in drawn]).to(self._projector.device)
        difficulty = torch.stack([example.linear_error for example in drawn]).to(planes.device) + EASIEST_ERROR
        image, coverage, raw, mask, field, truth, tissue = planes.unbind(1)
        tissue = tissue.clamp(0, 1)
        area = tissue.sum((1, 2)) + 50

        def rms(errors: Tensor) -> Tensor:
            return ((errors.square().sum((1, 2)) / area + 1e-6).sqrt() / difficulty).mean()

        def absolute(errors: Tensor) -> Tensor:
            return (errors.abs().sum((1, 2)) / area / difficulty).mean()

        shown = (plane[:, None] for plane in encoder_input(image, coverage, raw))
        with mixed_precision(planes.device):
            estimate, _, _ = self._network.encode(*shown)
        error = (estimate[:, 0] - truth) * (OUTSIDE_FIELD + (1 - OUTSIDE_FIELD) * field.clamp(0, 1))
        fill = self._fill(error, mask) * tissue
        error = error * (OUTSIDE_TISSUE + (1 - OUTSIDE_TISSUE) * tissue)
        return {
            "fill": rms(fill),
            "absolute": absolute(fill),
            "image": (rms(error) + absolute(error)) / 2,
            "bone": 1 - bone_dice(truth + fill, truth, tissue * (1 - coverage > NEAR_METAL)).mean(),
            "harm": (harm(fill, (raw - truth) * tissue, 4).mean((1, 2)) * self._size**2 / area).mean(),
        }

    def _view(self, example: CanvasExample, random: np.random.Generator) -> Tensor:
        """The canvas after a random affine map, which keeps rays straight."""
        turn = random.normal(0, TURN)
        scale = np.exp(random.normal(0, STRETCH, 2)) * self._size / example.planes.shape[-1]
        scale[0] *= random.choice([-1, 1])
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        matrix = torch.tensor(np.c_[rotation * scale, random.uniform(-SHIFT, SHIFT, 2)], dtype=torch.float32)
        places = functional.affine_grid(matrix[None], [1, 1, self._size, self._size], align_corners=False)
        return functional.grid_sample(example.planes[None].float(), places, "bicubic", "border", align_corners=False)

    def _fill(self, error: Tensor, mask: Tensor) -> Tensor:
        # The trace is as narrow as on the scan's finer grid, which that of `Trace` would not be.
        gaps = Gaps(self._projector.project(blur(mask, 0.5)) < 0.3)
        rays = self._projector.project(error)
        return self._projector.fbp(rays - gaps.interpolate(rays), EXACT)
