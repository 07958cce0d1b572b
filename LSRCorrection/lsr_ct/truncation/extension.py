"""The wider grid that a truncated volume is put into."""

from __future__ import annotations

import math

import numpy as np

from ..errors import LsrError
from ..tomo.geometry import Grid
from ..volume.checks import check_memory
from ..volume.stack import Stack
from ..volume.volume import Volume
from .field import Field

_WIDEST_PIXELS = 8192
_LEAST_CUT_MM = 12.0  # a couch is thinner than this where it leaves the field


class Extension:
    """The scan in a grid that reaches `fov_mm` across the field. It never crops, and the voxels stay where they are.

    Attributes:
        corrected: Starts as the scan with padding around it.
        generated: Starts as zeros.
        known: The scan's pixels that lie inside the field.
        window: Where the scan lies in `grid`.
        centre: The field's centre, from the middle of `grid`.
    """

    def __init__(self, stack: Stack, field: Field, fov_mm: float) -> None:
        self._stack = stack
        axes = list(zip(stack.grid.shape, stack.grid.pixel_mm, field.centre, strict=True))
        margins = tuple(
            (
                max(0, math.ceil((fov_mm / 2 - at) / mm - n / 2 - 0.01)),
                max(0, math.ceil((fov_mm / 2 + at) / mm - n / 2 - 0.01)),
            )
            for n, mm, at in axes
        )
        rows, columns = (n + sum(margin) for n, margin in zip(stack.grid.shape, margins, strict=True))
        if max(rows, columns) > _WIDEST_PIXELS:
            raise LsrError(f"A field of {fov_mm:g} mm would be {max(rows, columns)} pixels wide. Choose a smaller one.")
        check_memory(stack.count * rows * columns * stack.voxels.itemsize)
        self.grid = Grid((rows, columns), stack.grid.pixel_mm)
        self.window = tuple(slice(before, before + n) for n, (before, _) in zip(stack.grid.shape, margins, strict=True))
        down, right = (
            at + (before - after) / 2 * mm for (_, mm, at), (before, after) in zip(axes, margins, strict=True)
        )
        self.centre = down, right

        fill = stack.scale.padding if stack.scale.padding is not None else stack.scale.from_hu(np.array(-1000.0))
        self.corrected, self.generated = stack.blank(stack.voxels.dtype, margins), stack.blank(np.uint8, margins)
        self.corrected.voxels[:] = fill
        stack.upright(self.corrected.voxels)[(slice(None), *self.window)] = stack.voxels

        self.known = field.inside(stack.grid) & ~stack.scale.is_padding(stack.voxels[:: max(1, stack.count // 4)]).all(
            0
        )
        self._margins = margins
        self._known_wide = np.pad(self.known, margins)
        self._new = (self.grid.distance_mm(self.centre) <= fov_mm / 2) & ~self._known_wide

    @property
    def adds_room(self) -> bool:
        return bool(self._new.sum() > 0.02 * self.known.sum())

    def write(self, indices: list[int], hu: np.ndarray, *, inside: bool, outside: bool) -> None:
        """Take these slices' new values on `grid`: inside the field, outside it, or both."""
        voxels = self._stack.upright(self.corrected.voxels)
        changed = self._new & outside | self._known_wide & inside
        voxels[indices] = np.where(changed, self._stack.scale.from_hu(hu), voxels[indices])
        self._stack.upright(self.generated.voxels)[indices] = (self._new & outside) * np.uint8(100)

    def widened(self, labels: Volume) -> Volume:
        """A map that lies on the scan's grid, with zeros around it."""
        wide = self._stack.blank(labels.voxels.dtype, self._margins)
        self._stack.upright(wide.voxels)[(slice(None), *self.window)] = self._stack.upright(labels.voxels)
        return wide
