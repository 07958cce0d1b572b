"""The wider grid that a truncated volume is put into."""

from __future__ import annotations

import math

import numpy as np
from scipy import ndimage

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
        self._known_wide = np.pad(self.known, margins)
        self._new = (self.grid.distance_mm(self.centre) <= fov_mm / 2) & ~self._known_wide
        depth_mm = ndimage.distance_transform_edt(np.pad(self.known, 1), stack.grid.pixel_mm)[1:-1, 1:-1]
        rim = np.argwhere((depth_mm > 0) & (depth_mm < min(4, depth_mm.max() / 10) + 1.01 * max(stack.grid.pixel_mm)))
        offsets = (rim - rim.mean(0)) * stack.grid.pixel_mm
        self._rim = tuple(rim[np.argsort(np.arctan2(*offsets.T))].T)
        self._rim_window = max(
            1, min(round(len(rim) * min(_LEAST_CUT_MM / (2 * np.pi * np.hypot(*offsets.T).mean()), 0.04)), len(rim))
        )

    def is_cut(self, index: int) -> bool:
        """Whether the edge of the field runs through something as solid as a body."""
        solid = self._stack.scale.hu_of(self._stack.voxels[index][self._rim]) > -400
        return bool(ndimage.uniform_filter1d(solid.astype(np.float32), self._rim_window, mode="wrap").max() > 0.8)

    @property
    def adds_room(self) -> bool:
        return bool(self._new.sum() > 0.02 * self.known.sum())

    def write(self, indices: list[int], hu: np.ndarray, *, inside: bool, outside: bool) -> None:
        """Take these slices' new values on `grid`: inside the field, outside it, or both."""
        voxels = self._stack.upright(self.corrected.voxels)
        changed = self._new & outside | self._known_wide & inside
        voxels[indices] = np.where(changed, self._stack.scale.from_hu(hu), voxels[indices])
        self._stack.upright(self.generated.voxels)[indices] = (self._new & outside) * np.uint8(100)

    def add_generated(self, earlier: Volume) -> None:
        """Count what an earlier correction of the scan generated, too."""
        shares = self._stack.upright(self.generated.voxels)[(slice(None), *self.window)]
        np.maximum(shares, self._stack.upright(earlier.voxels), out=shares)
