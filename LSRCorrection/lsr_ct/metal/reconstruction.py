"""Latent space reconstruction of slices with metal: encode, search, and fill the trace from the prior's image.

Images are `[slice, row, column]` of attenuation relative to water.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..prior.prior import TRAINED_RANGE, Prior
from ..prior.search import Misfit, SearchBudget, Searcher, ray_misfit
from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.projector import Projector
from ..tomo.resampling import Resampler, blur, dilate
from .hardening import Hardening, anatomy_in
from .refiner import Estimates
from .trace import Trace, virtual_rays

BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=2e-4, rate=0.05)
"""No search unless it is asked for: a clipped scan's rays mislead it, and with the refiner it gains nothing."""
ZOOMS = 0.6, 0.78  # a finer canvas helps beside metal, as long as most of the body fits
CANVAS_MARGIN_MM = 25.0  # around the implants
FLOOR = 0.05, 0.008  # relative to water: a scale's end lies below the first, and is blurred by the second
RELAXATION = 1.5  # the trace holds only a part of each clipped pixel's rays, so one plain step falls short


@dataclass(frozen=True)
class Slices:
    """Slices with metal.

    Attributes:
        scan: As reconstructed, with air outside the field.
        mask: The metal with its glow, whose rays are not trusted.
        field: The pixels that the scanner reconstructed.
    """

    scan: Tensor
    mask: Tensor
    field: Tensor


def body_outline(images: Tensor) -> np.ndarray:
    """Where any of these slices holds something thicker than a couch or a streak."""
    return (blur(images.clamp(max=1.2), 4.0) > 0.7).any(0).cpu().numpy()


class Reconstructor:
    """Makes the refiner's inputs, for training and for correction alike.

    Attributes:
        projector: Reprojects the slices.
    """

    def __init__(self, backend: Backend, grid: Grid) -> None:
        self._backend = backend
        self.projector = backend.projector(grid, virtual_rays(grid))

    @cached_property
    def _hardening(self) -> Hardening:
        return Hardening(self.projector, self._backend.projector)

    def estimates(self, slices: Slices, search: PriorSearch, indices: list[int]) -> tuple[Estimates, list[int]]:
        """What each method makes of the slices, and the search steps spent on each."""
        scan, trace = slices.scan, Trace(self.projector, slices.mask)
        linear, lost = trace.inpaint(scan), trace.lost()
        prior, steps = search.prior_images(slices, linear, lost, indices)

        floor = torch.where(slices.field, scan, 1).amin((1, 2), keepdim=True)
        too_dark = (scan <= floor + FLOOR[1]) & (floor < FLOOR[0]) & slices.field
        hidden = dilate(slices.mask) | ~slices.field
        unreadable = hidden | too_dark
        softened = scan - self._hardening.artifacts(trace, scan, prior, ~(dilate(hidden) | too_dark), lost)
        softened = torch.where(hidden, prior, torch.where(too_dark, softened.minimum(prior), softened))

        # A streak that is clipped or hidden in places no longer cancels in the rays beside the metal. So those places
        # are moved until they come out as the prior has them.
        restored = softened + RELAXATION * (prior - trace.inpaint(softened, prior)) * unreadable
        excess = trace.excess(restored - prior)
        estimates = Estimates(
            scan=scan,
            linear=linear,
            prior=prior,
            softened=softened,
            inpainted=restored - trace.reconstruct(excess),
            recovered=trace.reconstruct(anatomy_in(excess, trace)),
            lost=lost,
            unreadable=unreadable.float() + slices.mask,
        )
        return estimates, steps


class PriorSearch:
    """Finds the prior's images for the slices of one scan, on a canvas that holds its implants.

    Args:
        body: Where the patient lies on the grid, in any slice. Likewise `metal`.
        roll: See `Stack.roll`.
    """

    def __init__(
        self,
        prior: Prior,
        settings: Settings,
        backend: Backend,
        grid: Grid,
        body: np.ndarray,
        metal: np.ndarray,
        roll: float = 0,
    ) -> None:
        self._prior, self._backend, self.searcher = prior, backend, Searcher(prior, settings, BUDGET)
        native_mm = prior.canvas().size_mm[0]
        whole = _span_mm(body | metal, grid)
        implants = _span_mm(metal, grid) + np.array([-1, 1]) * CANVAS_MARGIN_MM
        zoom = max(np.clip(1.05 * np.diff(whole).max() / native_mm, *ZOOMS), np.diff(implants).max() / native_mm)
        if not prior.architecture.reads_damage:
            zoom = max(zoom, 1)
        half_mm = zoom * native_mm / 2
        down, right = whole.mean(1).clip(implants[:, 1] - half_mm, implants[:, 0] + half_mm)
        self._canvas = Resampler(grid, prior.canvas(float(zoom)), backend.device, (down, right), roll)

    @cached_property
    def _projector(self) -> Projector:
        grid = self._canvas.grid
        return self._backend.projector(
            grid, Rays.parallel(grid.shape[0], round(1.42 * grid.shape[0]), grid.pixel_mm[0])
        )

    def prior_images(
        self, slices: Slices, linear: Tensor, lost: Tensor, indices: list[int]
    ) -> tuple[Tensor, list[int]]:
        """The images whose rays fit those that miss the metal, and the steps spent on each.

        `linear` agrees with those rays, so its own stand for them. Beyond the canvas it stands in for the prior too.
        """
        canvas = self._canvas
        raw = canvas.to_target(slices.scan.clamp(*TRAINED_RANGE))
        start = self._prior.encode(canvas.to_target(blur(linear, 0.6)), 1 - canvas.to_target(lost), raw)

        def misfit() -> Misfit:
            crossed_mm = self._projector.project(blur(canvas.to_target(slices.mask), 0.5))
            rays = self._projector.project(canvas.to_target(linear))
            return ray_misfit(self._projector, rays, (1 - 2 * crossed_mm).clamp(0, 1))

        images, steps = self.searcher.solve(indices, start, misfit)
        return torch.lerp(blur(linear, 1.2), canvas.to_source(images), canvas.reach), steps


def _span_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """`[axis, end]`: where a mask begins and ends."""
    return np.array([centred(grid.shape[a], grid.pixel_mm[a])[mask.any(1 - a)][[0, -1]] for a in (0, 1)])
