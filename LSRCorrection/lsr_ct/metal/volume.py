"""Remove metal artifacts from a finished volume, by reprojecting it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..settings import Settings
from ..tomo.backends import Backend
from ..tomo.units import hounsfield, percent
from ..truncation.field import Field
from ..truncation.scan import FieldEdge
from ..volume.hounsfield import AIR_HU
from ..volume.stack import Stack
from .correction import Corrected, MetalCorrector, Networks
from .reconstruction import Slices, body_outline
from .segmentation import MetalFinder

NEIGHBOURS_MM = 5.0  # a slice this near a streaked one is corrected with it
SAMPLED_SLICES = 4  # show the body's outline, and whether the scan has a rim


class StoredSlices(NamedTuple):
    """Corrected slices as the result stores them, `[slice, row, column]` and upright. See `Result`."""

    voxels: np.ndarray
    generated: np.ndarray
    implant: np.ndarray


class MetalInVolume:
    """Corrects the slices `indices`, those with metal, a batch at a time."""

    def __init__(
        self,
        stack: Stack,
        field: Field,
        finder: MetalFinder,
        indices: list[int],
        settings: Settings,
        backend: Backend,
        networks: Networks | None,
    ) -> None:
        self._stack = stack
        self._field = field
        self._finder = finder
        self._backend = backend
        sample = backend.images(stack.hu(indices[:: max(1, len(indices) // SAMPLED_SLICES)]))
        body = body_outline(sample)
        metal = finder.anywhere(indices)
        self.corrector = MetalCorrector(
            settings, backend, networks, stack.grid, body, metal, obey=not finder.automatic, roll=stack.roll
        )
        self._edge = FieldEdge(stack.grid, field, backend.tensor(field.inside(stack.grid)))
        self._has_rim = self._edge.has_rim(sample)

    def correct(self, batch: list[int]) -> tuple[StoredSlices, Corrected]:
        """The metal, the padding and the rim keep their stored values, and no value leaves its slice's range."""
        stack = self._stack
        stored = stack.voxels[batch]
        hu = stack.hu(batch)
        scanned = np.stack([self._field.at(index).inside(stack.grid) for index in batch])
        scanned &= ~stack.scale.is_padding(stored)
        original = self._backend.images(hu)
        inside = self._backend.tensor(scanned)
        # A truncated scan's cupping is set aside while the streaks are removed, or the prior would remove it too.
        scan = (self._edge.flattened(original) if self._has_rim else original) * inside
        corrected = self.corrector(Slices(scan, self.corrector.masks(self._finder, scan, batch), inside), batch)

        floor_hu = hu.min((1, 2), keepdims=True).clip(max=AIR_HU)
        peak_hu = hu.max((1, 2), keepdims=True)
        new_hu = hounsfield(corrected.tissue + original - scan).cpu().numpy().clip(floor_hu, peak_hu)
        is_rim = scan < original - 1
        changed = (corrected.changed & inside & ~corrected.kept & ~is_rim).cpu().numpy()
        voxels = np.where(changed, stack.scale.from_hu(new_hu), stored)
        return StoredSlices(voxels, percent(corrected.lost) * changed, corrected.implant.cpu().numpy()), corrected


def apart_from(streaked: list[int], others: list[int], positions_mm: np.ndarray) -> list[int]:
    """The others that have no streaked neighbour. Leaving single slices among corrected ones would flicker.

    >>> apart_from([0], [1, 2, 3], np.array([0.0, 2.0, 4.0, 6.0]))
    [3]
    """
    rows = np.array(others, int)[:, None]
    columns = np.array(streaked, int)
    near = (abs(rows - columns) <= 1) | (abs(positions_mm[rows] - positions_mm[columns]) <= NEIGHBOURS_MM)
    return rows[~near.any(1), 0].tolist()
