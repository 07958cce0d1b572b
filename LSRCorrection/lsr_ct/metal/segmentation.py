"""Find the metal of a scan in three dimensions, from evidence. Free of torch.

A bright part is metal if it stands out from the slice's bone, if it casts streaks, or if it continues a part that
does. Brightness alone is not enough: a sharp kernel, enamel and a short grey scale bring bone to the same values.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np
from scipy import ndimage

from ..errors import LsrError
from ..record import Record
from ..settings import Settings
from ..tomo.geometry import Grid, bounding_box
from ..truncation.field import Field, find_field
from ..volume.stack import Stack
from ..volume.volume import Volume
from .masks import METAL_HU, NEIGHBOURS, implant_ends, with_partial_volume, without_glow, without_streaks
from .streaks import PLAIN_STREAKS, casts_streaks, largest_parts, streak_alignment

ENAMEL_HU = 3000.0  # enamel stays under this, so metal must reach it or the end of the scale
LOWEST_CEILING_HU = 1900.0  # a scan that stays under this has no metal, rather than a short scale
CEILING_MARGIN_HU = 150.0  # smoothing rounds off the end of a scale
STRAY_VOXELS = 2  # so many may lie above the end of the scale
BONE_HU = 400.0  # above contrast agent in vessels and organs
DIM_BONE_SHARE, BRIGHT_BONE_SHARE = 0.535, 0.625
"""Bone's 98th percentile over the threshold. Above the first, specks of bone may reach it; above the second, pieces."""
SPECKLED_BONE_SHARE = 0.7  # likewise: above it, specks lie everywhere
SOLID_SHARE = 0.7  # of the threshold, after a blur of 1 mm; the specks of a sharp kernel fall below it
BEYOND_BONE_HU = 3500.0  # after that blur; only an extended scale shows it
THICKEST_ENAMEL_MM = 3.0  # half its width
LONGEST_END_MM = 2.5  # how far an implant may go on below the threshold
RIM_PIXELS = 5  # the depth to which a truncated scan's rim can be as bright as metal
RIM_SHARE = 0.3  # of a part's pixels
_BOX_MARGIN = 8  # pixels, for the blurs

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class MetalFinder:
    """The pixels whose rays are not trusted: metal with its glow.

    Attributes:
        given_hu: A threshold, which takes every voxel at or above it.
        drawn: A mask, stored like the voxels, which is taken as it is.
        given_field: Saves finding the field again.
    """

    stack: Stack
    given_hu: float | None = None
    drawn: np.ndarray | None = None
    given_field: Field | None = None

    def __post_init__(self) -> None:
        shape = self.stack.volume.voxels.shape
        if self.drawn is not None and self.drawn.shape != shape:
            raise LsrError(f"The mask has the shape {self.drawn.shape} and the scan {shape}. Draw it on this scan.")

    @property
    def automatic(self) -> bool:
        """Neither a threshold nor a mask was given."""
        return self.given_hu is None and self.drawn is None

    @cached_property
    def _field(self) -> Field:
        return self.given_field or find_field(self.stack)

    @cached_property
    def _peaks_hu(self) -> np.ndarray:
        return self.stack.scale.hu_of(self.stack.voxels.max((1, 2)))

    @cached_property
    def _top_hu(self) -> float:
        """The scan's highest value, without a few stray voxels."""
        brightest = self.stack.hu(np.argsort(-self._peaks_hu)[: STRAY_VOXELS + 1])
        return float(np.partition(brightest, -STRAY_VOXELS - 1, axis=None)[-STRAY_VOXELS - 1])

    @property
    def threshold_hu(self) -> float:
        """The given one, or `METAL_HU`, or just under the end of a shorter scale."""
        if self.given_hu is not None:
            return self.given_hu
        return round(self._top_hu - CEILING_MARGIN_HU) if LOWEST_CEILING_HU <= self._top_hu < METAL_HU else METAL_HU

    def mask(self, index: int) -> np.ndarray:
        """`[row, column]`, upright."""
        if self.drawn is not None:
            return self.stack.upright(self.drawn)[index] != 0
        if self.given_hu is not None:
            return self.stack.hu([index])[0] >= self.given_hu
        return self._unpacked(self._found.get(index))

    def with_spurs(self, index: int) -> np.ndarray:
        """A slice's mask with the thin bright spurs that touch it, which are streaks or thin metal."""
        mask = self.mask(index)
        if not (self.automatic and mask.any()):
            return mask
        labels, _ = ndimage.label(mask | (self.stack.hu([index])[0] >= self.threshold_hu), NEIGHBOURS)
        return np.isin(labels, labels[mask], kind="table")

    def slices(self, among: Iterable[int]) -> list[int]:
        """Those that hold metal."""
        if self.drawn is not None:
            return [index for index in among if self.mask(index).any()]
        if self.given_hu is not None:
            return [index for index in among if self._peaks_hu[index] >= self.given_hu]
        return [index for index in among if index in self._found]

    def anywhere(self, indices: Iterable[int]) -> np.ndarray:
        """`[row, column]`: the union of these slices' masks."""
        return reduce(np.logical_or, map(self.mask, indices))

    def report(self, record: Record, slices: list[int]) -> None:
        """Record the threshold, and say why if `slices`, those with metal, is empty."""
        if self.drawn is None:
            record.found["threshold_hu"] = self.threshold_hu
        if slices:
            return
        outcome = "." if record.settings.truncation else ", so the volume is unchanged."
        chosen = self.stack.chosen(record.settings.slices)
        if self.drawn is not None:
            record.notes.append(f"No metal was found in the mask{outcome}")
        elif self._peaks_hu[chosen].max() < self.threshold_hu:
            record.notes.append(f"No metal was found at or above {self.threshold_hu:.0f} HU{outcome}")
        else:
            record.notes.append(
                f"No metal was found{outcome} What reaches {self.threshold_hu:.0f} HU looks like bone or the field's "
                "rim, and casts no streaks. If it is metal, give a threshold."
            )

    @cached_property
    def _found(self) -> dict[int, np.ndarray]:
        """The masks of the slices that have any, as the flat indices of their pixels."""
        found = {}
        doubtful = {}
        for index in np.flatnonzero(self._peaks_hu >= self.threshold_hu).tolist():
            metal, others = self._judged(index)
            found[index] = np.flatnonzero(metal)
            doubtful[index] = np.flatnonzero(others)
        unsure = [index for index, pixels in doubtful.items() if len(pixels)]
        for step in (1, -1):
            for index in unsure[::step]:
                if len(found.get(index - step, ())):
                    labels, _ = ndimage.label(self._unpacked(doubtful[index]), NEIGHBOURS)
                    continued = np.isin(labels.flat[doubtful[index]], labels.flat[found[index - step]])
                    found[index] = np.union1d(found[index], doubtful[index][continued])
        found = {index: pixels for index, pixels in found.items() if len(pixels)}
        return found | self._with_ends(found)

    def _judged(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The bright parts of one slice that are metal by its own evidence, and the others."""
        hu = self.stack.hu([index])[0]
        grid = self.stack.grid
        pixel_mm = min(grid.pixel_mm)
        bright = hu >= self.threshold_hu
        metal = np.zeros_like(bright)
        others = np.zeros_like(bright)
        if not bright.any():
            return metal, others
        box = bounding_box(bright, _BOX_MARGIN)
        labels, count = ndimage.label(without_glow(hu[box], without_streaks(bright[box])), NEIGHBOURS)

        def holding(pixels: np.ndarray, share: float = 0) -> np.ndarray:
            """For each label, whether more than this share of its pixels are among these."""
            return np.bincount(labels[pixels], minlength=count + 1) > share * np.bincount(labels.ravel())

        # The rim of a truncated scan can be as bright as metal.
        is_candidate = holding(labels > 0) & ~holding(_rim(self._field.at(index), grid)[box], RIM_SHARE)
        blurred_hu = ndimage.gaussian_filter(hu[box], max(1.0, 1 / pixel_mm))
        is_solid = holding(blurred_hu >= SOLID_SHARE * self.threshold_hu)
        bone_hu = _bone_away_from(hu, bright, box, pixel_mm)
        bone_share = np.percentile(bone_hu, 98) / self.threshold_hu if bone_hu.size else 0
        stands_out = bone_share < np.where(is_solid, BRIGHT_BONE_SHARE, DIM_BONE_SHARE)
        if self.threshold_hu < METAL_HU:
            stands_out &= bone_hu.size > bright.sum()  # a short scale can cut off all of a long bone
        elif not stands_out[is_candidate].all():
            depths_mm = ndimage.distance_transform_edt(labels, grid.pixel_mm)
            stands_out |= holding(depths_mm > THICKEST_ENAMEL_MM + pixel_mm / 2)
        reaches_top = holding(hu[box] >= min(ENAMEL_HU, self._top_hu - CEILING_MARGIN_HU / 3))
        is_metal = stands_out & reaches_top | holding(blurred_hu >= BEYOND_BONE_HU)

        # Where bone throws up specks everywhere, some of them line up with a rib or a vessel by chance.
        is_tested = is_candidate & ~is_metal & (is_solid | (bone_share < SPECKLED_BONE_SHARE))
        corner = np.array([box[0].start, box[1].start])
        for part in largest_parts(is_tested[labels]):
            is_metal[labels[tuple(part[0])]] = streak_alignment(hu, part + corner, grid.pixel_mm) >= PLAIN_STREAKS
        if (is_candidate & is_metal).any():
            is_metal |= is_tested & reaches_top
        metal[box] = with_partial_volume(hu[box], (is_candidate & is_metal)[labels], self.threshold_hu)
        others[box] = (is_candidate & ~is_metal)[labels]
        return metal, others

    def _with_ends(self, found: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """New masks for the slices in which an implant ends, too faint for the threshold, and still casts streaks."""
        extended: dict[int, np.ndarray] = {}
        positions_mm = self.stack.positions_mm
        for last, step in ((index, step) for index in found for step in (1, -1) if index + step not in found):
            index = last + step
            beside = self._unpacked(found[last])
            while 0 <= index < self.stack.count and index not in found:
                hu = self.stack.hu([index])[0]
                ends = implant_ends(hu, self._unpacked(extended.get(index)), beside)
                if not casts_streaks(hu, ends, self.stack.grid.pixel_mm):
                    break
                # The streaks come from all of the metal that the slice grazes, and not only from its brightest spot.
                ends = ndimage.binary_propagation(ends, NEIGHBOURS, ends | beside)
                extended[index] = np.flatnonzero(ends | self._unpacked(extended.get(index)))
                if abs(positions_mm[index] - positions_mm[last]) >= LONGEST_END_MM:
                    break
                index += step
        return extended

    def _unpacked(self, pixels: np.ndarray | None) -> np.ndarray:
        mask = np.zeros(self.stack.grid.shape, bool)
        if pixels is not None:
            mask.flat[pixels] = True
        return mask


def finder_in(hu: np.ndarray, grid: Grid, slice_mm: float, record: Record) -> MetalFinder:
    """The finder for slices that LSR reconstructed itself, without their rim. Its threshold goes into the record."""
    stack = Stack(Volume.from_array(hu, (*grid.pixel_mm[::-1], slice_mm)), Settings(air=-1000, water=0))
    whole = Field(float(np.hypot(*grid.size_mm)), circular=False, source="image")
    finder = MetalFinder(stack, record.settings.threshold_hu, given_field=whole)
    record.found["threshold_hu"] = finder.threshold_hu
    return finder


@lru_cache(1)
def _rim(field: Field, grid: Grid) -> np.ndarray:
    """Where the image merely ends, nothing says that the rays did."""
    return (field.depth_mm(grid) < RIM_PIXELS * max(grid.pixel_mm)) & (field.source != "image")


def _bone_away_from(hu: np.ndarray, bright: np.ndarray, box: Box, pixel_mm: float) -> np.ndarray:
    """The values of the slice's bone, without the bright parts and their blurred edges."""
    bone = hu > BONE_HU
    bone[box] &= ~ndimage.maximum_filter(bright[box], 2 * int(np.clip(round(2 / pixel_mm), 2, _BOX_MARGIN)) + 1)
    return hu[bone]
