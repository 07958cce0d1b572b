"""Find the prior's image of slices with metal, on two canvases: one for the body, and a finer one for the implants.

The prior errs differently on each, so their mean fills the trace better than either. Images are `[slice, row, column]`
of attenuation relative to water.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..prior.network import Architecture
from ..prior.prior import TRAINED_RANGE, Prior
from ..prior.search import Misfit, SearchBudget, Searcher, ray_misfit
from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.resampling import Resampler, blur

BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=2e-4, rate=0.05)
"""No search unless it is asked for: a clipped scan's rays mislead it, and with the refiner it gains nothing."""
BODY_ZOOMS = 0.6, 0.78  # of the prior's own pixels; a finer canvas helps beside metal, as long as most of the body fits
IMPLANT_ZOOM = 0.525
IMPLANT_MARGIN_MM, BODY_MARGIN_MM = 25.0, 10.0


@dataclass(frozen=True)
class Canvas:
    """Where the prior looks at a scan: `centre` is in mm (down, right) of the scan's."""

    grid: Grid
    centre: tuple[float, float]


def place_canvases(architecture: Architecture, grid: Grid, body: np.ndarray, metal: np.ndarray) -> list[Canvas]:
    """One canvas on the body and one on the implants. Both hold all of the implants.

    A prior that was never shown damage knows no other pixel size than its own either, and gets the first alone.
    """
    trained_mm = architecture.size * architecture.pixel_mm
    whole = _span_mm(body | metal, grid)
    implants = _span_mm(metal, grid) + np.array([-1, 1]) * IMPLANT_MARGIN_MM

    def canvas(zoom: float, toward_implants: bool) -> Canvas:
        width_mm = float(max(zoom * trained_mm, np.diff(implants).max()))
        room_mm = (np.diff(whole)[:, 0] / 2 + BODY_MARGIN_MM - width_mm / 2).clip(0) * toward_implants
        centre = implants.mean(1).clip(whole.mean(1) - room_mm, whole.mean(1) + room_mm)
        down, right = centre.clip(implants[:, 1] - width_mm / 2, implants[:, 0] + width_mm / 2)
        return Canvas(Grid.square(architecture.size, width_mm / architecture.size), (down, right))

    if not architecture.reads_damage:
        return [canvas(1, False)]
    return [canvas(np.clip(1.05 * np.diff(whole).max() / trained_mm, *BODY_ZOOMS), False), canvas(IMPLANT_ZOOM, True)]


def _span_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """`[axis, end]`: where a mask begins and ends."""
    return np.array([centred(grid.shape[a], grid.pixel_mm[a])[mask.any(1 - a)][[0, -1]] for a in (0, 1)])


def shown_to_encoder(scan: Tensor, linear: Tensor, lost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The image, the share of lost rays and the raw slice, ready to be resampled to a canvas."""
    return blur(linear, 0.6), lost, scan.clamp(*TRAINED_RANGE)


class PriorSearch:
    """Finds the prior's images for the slices of one scan.

    Args:
        body: Where the patient lies on the grid, in any slice. Likewise `metal`.
        roll: See `Stack.roll`.

    Attributes:
        searcher: Gives the order of the slices.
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
        self._searches = [
            _CanvasSearch(
                Searcher(prior, settings, BUDGET),
                Resampler(grid, canvas.grid, backend.device, canvas.centre, roll),
                backend,
                mirrored=place > 0,
            )
            for place, canvas in enumerate(place_canvases(prior.architecture, grid, body, metal))
        ]
        self.searcher = self._searches[0].searcher

    def prior_images(
        self, scan: Tensor, mask: Tensor, linear: Tensor, lost: Tensor, indices: list[int]
    ) -> tuple[Tensor, list[int]]:
        """The images whose rays fit those that miss the mask, and the steps spent on each, on the last canvas.

        `linear` agrees with those rays, so its own stand for them. Beyond the canvases it stands in for the prior too.
        """
        shown = shown_to_encoder(scan, linear, lost)
        mean = blur(linear, 1.2)
        for count, search in enumerate(self._searches, 1):
            images, steps = search.solve(shown, mask, linear, indices)
            mean = torch.lerp(mean, images, search.reach / count)
        return mean, steps


class _CanvasSearch:
    """The search on one canvas. A mirror image makes its errors less like the other's."""

    def __init__(self, searcher: Searcher, resampler: Resampler, backend: Backend, *, mirrored: bool) -> None:
        self.searcher = searcher
        self.reach = resampler.reach
        self._resampler = resampler
        self._flipped_axes = [-1] if mirrored else []
        if searcher.searches:
            grid = resampler.grid
            size = grid.shape[0]
            self._projector = backend.projector(grid, Rays.parallel(size, round(1.42 * size), grid.pixel_mm[0]))

    def solve(
        self, shown: tuple[Tensor, Tensor, Tensor], mask: Tensor, linear: Tensor, indices: list[int]
    ) -> tuple[Tensor, list[int]]:
        image, lost, raw = map(self._to_canvas, shown)

        def misfit() -> Misfit:
            crossed_mm = self._projector.project(blur(self._to_canvas(mask), 0.5))
            rays = self._projector.project(self._to_canvas(linear))
            return ray_misfit(self._projector, rays, (1 - 2 * crossed_mm).clamp(0, 1))

        images, steps = self.searcher.solve(indices, self.searcher.prior.encode(image, 1 - lost, raw), misfit)
        return self._resampler.to_source(images.flip(self._flipped_axes)), steps

    def _to_canvas(self, images: Tensor) -> Tensor:
        return self._resampler.to_target(images).flip(self._flipped_axes)
