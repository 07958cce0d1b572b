"""Find the prior's image of slices with metal, on two canvases: one for the body, and a finer one for the implants.

The prior errs differently on each, so their mean fills the trace better than either. Images are `[slice, row, column]`
of attenuation relative to water.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..prior.network import Architecture
from ..prior.prior import TRAINED_RANGE, Encoding, Prior
from ..prior.search import Misfit, SearchBudget, Searcher, ray_misfit
from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, Rays, centred
from ..tomo.resampling import Resampler, blur

BUDGET = SearchBudget(first_steps=0, next_steps=0, regularisation=2e-4, rate=0.05)
"""No search unless it is asked for: a clipped scan's rays mislead it, and with the refiner it gains nothing."""
BODY_ZOOMS = 0.6, 0.78  # of the prior's own pixels; a finer canvas helps beside metal, as long as most of the body fits
IMPLANT_ZOOM = 0.525
IMPLANT_CANVAS_SHARE = 0.75  # of the prior's width: it gains as much as the whole, in half the time
IMPLANT_MARGIN_MM, BODY_MARGIN_MM = 25.0, 10.0


@dataclass(frozen=True)
class Canvas:
    """Where the prior looks at a scan: `centre` is in mm (down, right) of the scan's."""

    grid: Grid
    centre: tuple[float, float]


def body_canvas(architecture: Architecture, grid: Grid, body: np.ndarray, metal: np.ndarray) -> Canvas:
    """A canvas that holds the implants and most of the body."""
    trained_mm = architecture.size * architecture.pixel_mm
    whole = _span_mm(body | metal, grid)
    zoom = np.clip(1.05 * np.diff(whole).max() / trained_mm, *BODY_ZOOMS) if architecture.reads_damage else 1
    return _holding(_span_mm(metal, grid), architecture.size, zoom * trained_mm, whole.mean(1))


def implant_canvas(architecture: Architecture, grid: Grid, body: np.ndarray, metal: np.ndarray, size: int) -> Canvas:
    """A finer canvas of so many pixels a side. It is centred on the implants, as far as that wastes none on air."""
    whole = _span_mm(body | metal, grid)
    implants = _span_mm(metal, grid)
    width_mm = max(IMPLANT_ZOOM * size * architecture.pixel_mm, np.diff(implants).max() + 2 * IMPLANT_MARGIN_MM)
    room_mm = (np.diff(whole)[:, 0] / 2 + BODY_MARGIN_MM - width_mm / 2).clip(0)
    return _holding(implants, size, width_mm, implants.mean(1).clip(whole.mean(1) - room_mm, whole.mean(1) + room_mm))


def _holding(implants_mm: np.ndarray, size: int, width_mm: float, centre_mm: np.ndarray) -> Canvas:
    """The canvas of about this width and centre, widened and moved until it holds the implants with their margin."""
    held = implants_mm + np.array([-1, 1]) * IMPLANT_MARGIN_MM
    width_mm = float(max(width_mm, np.diff(held).max()))
    down, right = centre_mm.clip(held[:, 1] - width_mm / 2, held[:, 0] + width_mm / 2)
    return Canvas(Grid.square(size, width_mm / size), (down, right))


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
        self.searcher = Searcher(prior, settings, BUDGET)
        architecture = prior.architecture
        wide = body_canvas(architecture, grid, body, metal)
        self._wide = Resampler(grid, wide.grid, backend.device, wide.centre, roll)
        close = implant_canvas(architecture, grid, body, metal, architecture.part(IMPLANT_CANVAS_SHARE))
        is_fine = close.grid.pixel_mm[0] <= architecture.pixel_mm  # Implants that lie far apart make it too coarse.
        self._close = None
        # A plain encoder knows only its own pixel size, and a random start is asked for to do without the encoder.
        if is_fine and architecture.reads_damage and settings.start != "random":
            self._close = Resampler(grid, close.grid, backend.device, close.centre, roll)
        if self.searcher.searches:
            size = architecture.size
            rays = Rays.parallel(size, round(1.42 * size), wide.grid.pixel_mm[0])
            self._projector = backend.projector(wide.grid, rays)

    def prior_images(
        self, scan: Tensor, mask: Tensor, linear: Tensor, lost: Tensor, indices: list[int]
    ) -> tuple[Tensor, list[int]]:
        """The images whose rays fit those that miss the mask, and the steps spent on each.

        `linear` agrees with those rays, so its own stand for them. Beyond the canvases it stands in for the prior too.
        """
        wide = self._wide
        shown = shown_to_encoder(scan, linear, lost)

        def misfit() -> Misfit:
            crossed_mm = self._projector.project(blur(wide.to_target(mask), 0.5))
            rays = self._projector.project(wide.to_target(linear))
            return ray_misfit(self._projector, rays, (1 - 2 * crossed_mm).clamp(0, 1))

        found, steps = self.searcher.solve(indices, self._encode(map(wide.to_target, shown)), misfit)
        images = torch.lerp(blur(linear, 1.2), wide.to_source(found), wide.reach)
        if close := self._close:
            # The errors of a mirror image are still less like the first.
            mirrored = self._encode(close.to_target(plane).flip(-1) for plane in shown).images
            images = torch.lerp(images, close.to_source(mirrored.flip(-1)), close.reach / 2)
        return images, steps

    def _encode(self, shown: Iterable[Tensor]) -> Encoding:
        image, lost, raw = shown
        return self.searcher.prior.encode(image, 1 - lost, raw)
