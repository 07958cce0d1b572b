"""The wider grid that a truncated volume is put into. Free of torch."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from scipy import ndimage

from ..errors import LsrError
from ..record import Result
from ..tomo.geometry import Grid
from ..volume.hounsfield import AIR_HU
from ..volume.stack import Margins, Stack
from ..volume.volume import WHOLLY_GENERATED, Volume, check_memory
from .field import Field

WIDEST_PIXELS = 8192
CLEARANCE_MM = 25.0  # of air around the patient, so that there is room to edit an outline that fell short
ROUND_MM = 10.0  # a chosen width is a multiple of this


def width_to_hold(reach_mm: float) -> float:
    """The width of a field that holds a patient who reaches this far from its centre."""
    return ROUND_MM * math.ceil(2 * (reach_mm + CLEARANCE_MM) / ROUND_MM)


class Extension:
    """The scan in a grid that reaches `fov_mm` across the field. It never crops, and the voxels stay where they are.

    Attributes:
        corrected: Starts as the scan with padding around it.
        generated: Starts as zeros.
        margins: The voxels added around each slice.
        window: Where the scan lies in `grid`.
        shift: Where the middle of `grid` lies, as right + i down in mm from the scan's middle.
    """

    def __init__(self, stack: Stack, field: Field, fov_mm: float) -> None:
        self._stack = stack
        self._field = field
        self.fov_mm = fov_mm
        self.margins = _margins(stack.grid, field, fov_mm)
        rows, columns = (n + sum(margin) for n, margin in zip(stack.grid.shape, self.margins, strict=True))
        if max(rows, columns) > WIDEST_PIXELS:
            raise LsrError(f"A field of {fov_mm:g} mm would be {max(rows, columns)} pixels wide. Choose a smaller one.")
        check_memory(stack.count * rows * columns * stack.voxels.itemsize)
        self.grid = Grid((rows, columns), stack.grid.pixel_mm)
        self.window = tuple(
            slice(first, first + n) for n, (first, _) in zip(stack.grid.shape, self.margins, strict=True)
        )
        down, right = -np.subtract(*zip(*self.margins, strict=True)) / 2 * stack.grid.pixel_mm
        self.shift = complex(right, down)
        self.disc = self.grid.distance_mm((field.centre[0] - down, field.centre[1] - right)) <= fov_mm / 2
        self.corrected = stack.widened(stack.volume, self.margins, _padding(stack))
        self.generated = stack.blank(np.uint8, self.margins)
        self._new_for: tuple[Field, np.ndarray] | None = None

    def new(self, index: int) -> np.ndarray:
        """The pixels of `grid` that lie within the extended field, but outside a slice's own."""
        field = self._field.at(index)
        if self._new_for is None or self._new_for[0] != field:
            self._new_for = field, self.disc & ~np.pad(field.inside(self._stack.grid), self.margins)
        return self._new_for[1]

    def write_inside(self, index: int, hu: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Take a slice's new values in the known pixels of the scan's grid. Returns the change in its tissue, in HU."""
        scale = self._stack.scale
        stored = self._stack.voxels[index]
        known = known & ~scale.is_padding(stored)
        self._stack.upright(self.corrected.voxels)[index][self.window][known] = scale.from_hu(hu[known])
        tissue = known & (hu > AIR_HU / 2)
        return hu[tissue] - scale.hu_of(stored[tissue])

    def write_outside(self, index: int, hu: np.ndarray, marks: np.ndarray | int) -> None:
        """Take the values of a slice's `new` pixels, and what the map of generated voxels says of them."""
        new = self.new(index)
        self._stack.upright(self.corrected.voxels)[index][new] = self._stack.scale.from_hu(hu)
        self._stack.upright(self.generated.voxels)[index][new] = marks

    def result(self, before: Result) -> Result:
        """The result on the wider grid. It keeps the implant and the marks of one on the scan's grid."""
        marks = self._stack.upright(self.generated.voxels)[(slice(None), *self.window)]
        keep_marks(marks, self._stack.upright(before.generated.voxels))
        implant = before.metal and self._stack.widened(before.metal, self.margins)
        return dataclasses.replace(before, volume=self.corrected, generated=self.generated, metal=implant)


def padded(result: Result, stack: Stack, field: Field, fov_mm: float) -> Result:
    """A result with nothing to extend, in a grid that reaches `fov_mm`. If its own does, it is not copied."""
    if not np.any(_margins(stack.grid, field, fov_mm)):
        return result
    return Extension(stack.holding(result.volume), field, fov_mm).result(result)


def keep_marks(marks: np.ndarray, earlier: np.ndarray) -> None:
    """Add an earlier map of generated voxels to a later one, except where that made the whole voxel anew."""
    for new, old in zip(marks, earlier, strict=True):
        if old.any():
            np.copyto(new, old, where=(old > new) & (new < WHOLLY_GENERATED))


def _margins(grid: Grid, field: Field, fov_mm: float) -> Margins:
    axes = zip(grid.shape, grid.pixel_mm, field.centre, strict=True)
    return tuple((_lacking(fov_mm / 2 - at, n, mm), _lacking(fov_mm / 2 + at, n, mm)) for n, mm, at in axes)


def _lacking(reach_mm: float, pixels: int, pixel_mm: float) -> int:
    """How many pixels an axis needs at one end to reach this far from its middle."""
    return max(0, math.ceil(reach_mm / pixel_mm - pixels / 2 - 0.01))


def _padding(stack: Stack) -> float:
    scale = stack.scale
    return scale.padding if scale.padding is not None else scale.from_hu(np.array(AIR_HU)).item()


def squared(result: Result, stack: Stack, size: int) -> Result:
    """A result on a square matrix: padded if it fits, and resampled to wider pixels if not.

    Args:
        stack: The scan from which it was made.
    """
    wide = stack.holding(result.volume)
    check_memory(wide.count * size**2 * wide.voxels.itemsize)
    fits = max(wide.grid.shape) <= size
    margins: Margins = tuple(((size - n) // 2, (size - n + 1) // 2) for n in wide.grid.shape)
    grid = Grid.square(size, max(wide.grid.size_mm) / size)

    def square(volume: Volume, fill: float, *, is_map: bool) -> Volume:
        if fits:
            return wide.widened(volume, margins, fill)
        out = wide.blank_on(volume.voxels.dtype, grid)
        steps = np.divide(grid.pixel_mm, wide.grid.pixel_mm)
        first = (np.array(wide.grid.shape) - 1) / 2 - steps * (size - 1) / 2
        for into, one in zip(wide.upright(out.voxels), wide.upright(volume.voxels), strict=True):
            if is_map:
                into[:] = ndimage.affine_transform(one, steps, first, grid.shape, order=0, mode="grid-constant")
            else:
                hu = ndimage.gaussian_filter(wide.scale.to_hu(one), 0.3 * np.sqrt((steps**2 - 1).clip(0)))
                hu = ndimage.affine_transform(hu, steps, first, grid.shape, order=1, mode="grid-constant", cval=AIR_HU)
                into[:] = wide.scale.from_hu(hu)
        return out

    if not fits:
        result.record.notes.append(
            f"To fit {size} x {size} pixels, the result was resampled to {grid.pixel_mm[0]:.2f} mm."
        )
    return dataclasses.replace(
        result,
        volume=square(result.volume, _padding(stack), is_map=False),
        generated=square(result.generated, 0, is_map=True),
        metal=result.metal and square(result.metal, 0, is_map=True),
    )
