"""Latent space reconstruction of slices with metal: encode, search, and fill the trace from the prior's image.

Images are `[slice, row, column]` of attenuation relative to water.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..prior.prior import TRAINED_RANGE
from ..tomo.backends import Backend
from ..tomo.projector import Projector
from ..tomo.resampling import blur, dilate
from .hardening import Hardening, anatomy_in
from .refiner import Estimates
from .search import PriorSearch
from .trace import Trace

HIGHEST_FLOOR = 0.05  # relative to water: the dark end of a scale lies below this
FLOOR_BLUR = 0.008  # likewise: how far smoothing lifts a pixel off that end
RELAXATION = 1.5  # the trace holds only a part of each clipped pixel's rays, so one plain step falls short


@dataclass(frozen=True)
class Slices:
    """Slices with metal.

    Attributes:
        scan: As reconstructed, with air outside the field.
        mask: The metal with its glow, whose rays are not trusted.
        field: The pixels that the scanner reconstructed.
        linear: The reconstruction of the measured rays with the mask's trace interpolated, if those rays are at hand.
            Reprojecting `scan` only approximates them, and poorly where strong streaks were clipped.
    """

    scan: Tensor
    mask: Tensor
    field: Tensor
    linear: Tensor | None = None

    def on_usual_scale(self) -> Slices:
        """With an extended scale cut back to the usual one, or its extremes would ring in every projection."""
        floored = self.scan.clamp(min=TRAINED_RANGE[0])
        return replace(self, scan=torch.where(self.mask, floored.clamp(max=TRAINED_RANGE[1]), floored))


def body_outline(images: Tensor) -> np.ndarray:
    """Where any of these slices holds something thicker than a couch or a streak."""
    return (blur(images.clamp(max=1.2), 4.0) > 0.7).any(0).cpu().numpy()


class Reconstructor:
    """Makes the refiner's inputs, for training and for correction alike.

    Args:
        projector: Reprojects the slices, along `virtual_rays`.
    """

    def __init__(self, backend: Backend, projector: Projector) -> None:
        self._projector = projector
        self._hardening = Hardening(projector, backend.projector)

    def estimates(self, slices: Slices, search: PriorSearch, indices: list[int]) -> tuple[Estimates, list[int]]:
        """What each method makes of the slices, and the search steps spent on each."""
        scan = slices.scan
        trace = Trace(self._projector, slices.mask)
        linear = trace.inpaint(scan) if slices.linear is None else slices.linear
        lost = trace.lost()
        prior, steps = search.prior_images(scan, slices.mask, linear, lost, indices)

        floor = torch.where(slices.field, scan, 1).amin((1, 2), keepdim=True)
        too_dark = (scan <= floor + FLOOR_BLUR) & (floor < HIGHEST_FLOOR) & slices.field
        hidden = dilate(slices.mask) | ~slices.field
        unreadable = hidden | too_dark
        softened = scan - self._hardening.artifacts(trace, scan, prior, ~(dilate(hidden) | too_dark), lost)
        softened = torch.where(hidden, prior, torch.where(too_dark, softened.minimum(prior), softened))

        # A streak that is clipped or hidden in places no longer cancels in the rays beside the metal. So those places
        # are moved until they come out as the prior has them.
        restored = softened + RELAXATION * (prior - trace.inpaint(softened, prior)) * unreadable
        excess = trace.excess(restored - prior)
        inpainted = restored - trace.reconstruct(excess) if slices.linear is None else trace.inpaint(linear, prior)
        estimates = Estimates(
            scan=scan,
            linear=linear,
            prior=prior,
            softened=softened,
            inpainted=inpainted,
            recovered=trace.reconstruct(anatomy_in(excess, trace)),
            lost=lost,
            unreadable=unreadable.float() + slices.mask,
        )
        return estimates, steps
