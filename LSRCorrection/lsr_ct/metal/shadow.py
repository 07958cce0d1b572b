"""The shadow that metal casts on the panel: its trace, and the rays that replace it."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..record import Advance
from ..tomo.backends import Backend
from ..tomo.cone import ConeProjector, Projection
from ..tomo.inpainting import interpolate_shadow
from ..tomo.measurement import Panel, scratch
from ..tomo.projector import metal_trace
from ..tomo.resampling import dilate
from .baselines import PEDESTAL_MM

_DENSEST_TISSUE = 1.3  # relative to water: anything denser may be the thin metal that is sought
_LEAST_EXCESS = 1.5  # how much more than its surroundings thin metal attenuates, relative to water


def thickened(metal: Tensor) -> Tensor:
    """One slice more to either side, since a threshold misses the voxels that metal fills only in part."""
    thick = metal.clone()
    thick[1:] |= metal[:-1]
    thick[:-1] |= metal[1:]
    return thick


class Shadow:
    """Works on the rows and columns that the metal's shadow can touch.

    Args:
        candidates: What may be metal, in the projector's slices.

    Attributes:
        band: The slices that the rays of those rows cross. The methods take images and masks of these alone.
        crossing: `[row, view, bin]`, true for the rays through the metal that was last traced.
    """

    def __init__(
        self, panel: Panel, projector: ConeProjector, candidates: Tensor, backend: Backend, advance: Advance
    ) -> None:
        self._panel = panel
        self._backend = backend
        self._advance = advance
        grid = projector.grid
        z_mm = projector.z_mm
        rays = projector.rays
        self._pitch_mm = panel.cone.centre_row_mm, rays.centre_bin_mm
        anywhere = dilate(candidates.any(0)[None], 3)
        self._columns = dilate(metal_trace(anywhere.to(backend.device), backend.projector(grid, rays)), 2)[0]
        sides = np.array([-1, 1])
        ends_mm = z_mm[candidates.flatten(1).any(1).numpy()][[0, -1]] + 4 * sides * projector.slice_mm
        far = min(grid.distance_mm()[anywhere[0].numpy()].max() / rays.source_to_centre_mm, 0.9)
        heights_mm = np.outer(ends_mm, 1 / (1 + sides * far))
        self._rows = _around(panel.heights_mm, heights_mm)
        self.band = _around(z_mm, np.outer(heights_mm, 1 + sides * grid.size_mm[0] / 2 / rays.source_to_centre_mm))
        self._projector = dataclasses.replace(projector, z_mm=z_mm[self.band], heights_mm=panel.heights_mm[self._rows])
        self.crossing = scratch(panel.values.shape, bool)

    def trace(self, metal: Tensor) -> None:
        through_metal = self._through(metal)
        for views in self._panel.blocks(self._panel.cone.rays):
            self.crossing[self._rows, views] = self._crosses(through_metal, views).cpu().numpy()
            self._advance(0)

    def fill(self, into: np.ndarray, prior: Tensor | None = None, *, normalised: bool = False) -> None:
        """Interpolate across the trace: the rays, or their difference from those of `prior`, or the quotient."""
        project = None if prior is None else self._projector.projection(prior)
        for views in self._panel.blocks(self._panel.cone.rays):
            given, known = self._read(views)
            trace = self._backend.tensor(self.crossing[self._rows, views])
            trusted = known & ~trace
            expected = project(views, _interpolated_columns(trace, known)) if project else torch.zeros_like(given)
            if normalised:
                expected = expected.clamp_(min=0) + PEDESTAL_MM
                quotient = interpolate_shadow((given + PEDESTAL_MM) / expected, trusted, self._pitch_mm)
                rays = quotient * expected - PEDESTAL_MM
            else:
                rays = expected + interpolate_shadow(given - expected, trusted, self._pitch_mm)
            self._panel.replace(into, (self._rows, views), rays, trace & known)

    def cast_by(self, doubtful: Tensor, solid: Tensor, images: Tensor) -> Tensor:
        """The thin bright parts that the rays beside the solid metal see. Those see a screw's tip, and no streak.

        `images` were reconstructed without the rays through the solid metal.
        """
        if not doubtful.any():
            return doubtful
        rays = self._panel.cone.rays
        through_solid = self._through(solid)
        through_any = self._through(solid | doubtful)
        through_tissue = self._projector.projection(images.clamp(max=_DENSEST_TISSUE))
        through_doubtful = self._projector.projection(doubtful)
        shadow = self._projector.back_projection()
        path = self._projector.back_projection()
        for views in list(self._panel.blocks(rays))[::3]:
            given, known = self._read(views)
            trace = self._crosses(through_any, views)
            excess = given - through_tissue(views, _interpolated_columns(trace, known))
            excess -= interpolate_shadow(excess, known & ~trace, self._pitch_mm)
            beside = known & ~self._crosses(through_solid, views)
            shadow.add(excess * beside, views)
            path.add(through_doubtful(views, self._columns[views]) * beside, views)
        return doubtful & (shadow.finish() > _LEAST_EXCESS * path.finish().clamp_(min=0.05 * np.pi))

    def _read(self, views: slice) -> tuple[Tensor, Tensor]:
        self._advance(0)
        given, known = self._panel.views(views, self._backend.device)
        return given[self._rows], known[self._rows]

    def _through(self, metal: Tensor) -> Projection:
        return self._projector.projection(thickened(metal) | dilate(metal))

    def _crosses(self, through_metal: Projection, views: slice) -> Tensor:
        return through_metal(views, self._columns[views]) > 0.5 * self._projector.grid.pixel_mm[0]


def _around(places: np.ndarray, wanted: np.ndarray) -> slice:
    """The ascending places that enclose all the wanted ones."""
    first, last = np.searchsorted(places, [wanted.min(), wanted.max()]).tolist()
    return slice(max(first - 1, 0), last + 1)


def _interpolated_columns(trace: Tensor, known: Tensor) -> Tensor:
    """`[view, bin]`: the trace and the first trusted ray to either side of it, which may lie beyond dead pixels."""
    columns = trace.any(0)
    dead = ~known.all(0)
    while True:
        wider = functional.max_pool1d(columns[None].float(), 3, 1, 1)[0] > 0
        if not (wider & dead & ~columns).any():
            return wider
        columns = columns | wider & dead
