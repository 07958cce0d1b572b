"""Latent space reconstruction of slices with metal: encode, search, and fill the trace from the prior's image.

Images are `[slice, row, column]` of attenuation relative to water.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..prior.network import Architecture
from ..prior.prior import TRAINED_RANGE, Prior
from ..prior.search import Misfit, SearchBudget, Searcher, ray_misfit
from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.projector import Projector
from ..tomo.resampling import Resampler, blur, dilate
from .hardening import Hardening, anatomy_in
from .refiner import Estimates
from .trace import Trace

BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=2e-4, rate=0.05)
"""No search unless it is asked for: a clipped scan's rays mislead it, and with the refiner it gains nothing."""
ZOOMS = 0.6, 0.78  # a finer canvas helps beside metal, as long as most of the body fits
CANVAS_MARGIN_MM = 25.0  # around the implants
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
    """

    scan: Tensor
    mask: Tensor
    field: Tensor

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
        linear = trace.inpaint(scan)
        lost = trace.lost()
        prior, steps = search.prior_images(slices, linear, lost, indices)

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
        self._prior = prior
        self.searcher = Searcher(prior, settings, BUDGET)
        canvas, centre = place_canvas(prior.architecture, grid, body, metal)
        self._canvas = Resampler(grid, canvas, backend.device, centre, roll)
        if self.searcher.searches:
            size = canvas.shape[0]
            self._projector = backend.projector(canvas, Rays.parallel(size, round(1.42 * size), canvas.pixel_mm[0]))

    def prior_images(
        self, slices: Slices, linear: Tensor, lost: Tensor, indices: list[int]
    ) -> tuple[Tensor, list[int]]:
        """The images whose rays fit those that miss the metal, and the steps spent on each.

        `linear` agrees with those rays, so its own stand for them. Beyond the canvas it stands in for the prior too.
        """
        canvas = self._canvas
        start = self._prior.encode(*shown_to_encoder(canvas, slices.scan, linear, lost))

        def misfit() -> Misfit:
            crossed_mm = self._projector.project(blur(canvas.to_target(slices.mask), 0.5))
            rays = self._projector.project(canvas.to_target(linear))
            return ray_misfit(self._projector, rays, (1 - 2 * crossed_mm).clamp(0, 1))

        images, steps = self.searcher.solve(indices, start, misfit)
        return torch.lerp(blur(linear, 1.2), canvas.to_source(images), canvas.reach), steps


def place_canvas(
    architecture: Architecture, grid: Grid, body: np.ndarray, metal: np.ndarray
) -> tuple[Grid, tuple[float, float]]:
    """A canvas that holds the implants and most of the body, and its centre in mm (down, right) of the grid's."""
    trained_mm = architecture.size * architecture.pixel_mm
    whole = _span_mm(body | metal, grid)
    implants = _span_mm(metal, grid) + np.array([-1, 1]) * CANVAS_MARGIN_MM
    zoom = np.clip(1.05 * np.diff(whole).max() / trained_mm, *ZOOMS) if architecture.reads_damage else 1
    width_mm = float(max(zoom * trained_mm, np.diff(implants).max()))
    down, right = whole.mean(1).clip(implants[:, 1] - width_mm / 2, implants[:, 0] + width_mm / 2)
    return Grid.square(architecture.size, width_mm / architecture.size), (down, right)


def shown_to_encoder(canvas: Resampler, scan: Tensor, linear: Tensor, lost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The image, the coverage and the raw slice that `Prior.encode` takes."""
    image = canvas.to_target(blur(linear, 0.6))
    return image, 1 - canvas.to_target(lost), canvas.to_target(scan.clamp(*TRAINED_RANGE))


def _span_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """`[axis, end]`: where a mask begins and ends."""
    return np.array([centred(grid.shape[a], grid.pixel_mm[a])[mask.any(1 - a)][[0, -1]] for a in (0, 1)])
