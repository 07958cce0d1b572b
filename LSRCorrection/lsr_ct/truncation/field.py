"""Find the field of measurement: from the padding around it, from the header, or from a bright rim. Free of torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from ..errors import LsrError
from ..tomo.geometry import Grid
from ..volume.hounsfield import AIR_HU, DARKEST_AIR_HU
from ..volume.stack import Stack
from .shapes import Arc, Border
from .shapes import Field as Field

SAMPLED_SLICES = 9
SOLID_HU = -500.0
NEARLY_AIR_HU = -900.0
FILL_SHARE = 0.1  # of the image's border, that a value must fill to count as padding
SOLID_SHARE = 0.8  # of a stretch of the edge, for a cut
PADDING_SPREAD_HU = 1.5  # resampling rounds a constant to either neighbour
LEAST_ARC = 0.06  # the share of a circle that must be seen for it to count
FARTHEST_CENTRE = 0.35  # from the middle, in image widths; a flat arc around a point farther out is skin
LEAST_VARIETY_HU = 50.0  # along the edge of a field; a round phantom's edge is more even
BLENDED_PIXELS = 8  # the deepest that resampling mixes the padding into the field
BLENDED = 0.75  # of the density just within; a darker last ring holds padding
UNBLENDED = 0.96  # from this share on a ring holds none
LEAST_CUT_MM = 12.0  # a couch is thinner than this where it leaves the field
RIM_DROP_HU = 700.0  # across an unmasked rim
RIM_RISE_HU = 150.0  # toward it, from 10 pixels within


def find_field(stack: Stack, radius_mm: float | None = None, centre_mm: tuple[float, float] | None = None) -> Field:
    """The field that the scan shows, with what the user gave in place of what was found."""
    if radius_mm is None and centre_mm is None:
        return _FieldFinder(stack).field()
    if radius_mm is None or centre_mm is None:
        found = _FieldFinder(stack).field()
        radius_mm = radius_mm or (found.radius_mm if found.circular else min(found.sides_mm or stack.grid.size_mm) / 2)
    field = Field(radius_mm, found.centre if centre_mm is None else stack.from_patient(centre_mm))
    if field.inside(stack.grid).sum() < 64:
        raise LsrError("The field of measurement holds almost none of the scan. Check its radius and centre, in mm.")
    return field


def cut_slices(stack: Stack, field: Field, among: Iterable[int]) -> list[int]:
    """The slices in which the edge of the field runs through something as solid as a body."""
    cut = []
    last = None
    for index in among:
        if (own := field.at(index)) != last:
            last = own
            (pixels, window) = _edge_band(stack.grid, own)
        solid = stack.scale.hu_of(stack.voxels[index][pixels]) > SOLID_HU
        if solid.size and ndimage.uniform_filter1d(solid.astype(np.float32), window, mode="wrap").max() > SOLID_SHARE:
            cut.append(index)
    return cut


def _edge_band(grid: Grid, field: Field) -> tuple[tuple[np.ndarray, ...], int]:
    """The field's outermost pixels in order around it, and how many of them lie along `LEAST_CUT_MM`."""
    inside = field.inside(grid)
    band = np.argwhere(inside & ~ndimage.minimum_filter(inside, 5, mode="constant"))
    if not len(band):
        return tuple(band.T), 1
    offsets = (band - band.mean(0)) * grid.pixel_mm
    share = min(LEAST_CUT_MM / (2 * np.pi * np.hypot(*offsets.T).mean() + 1e-6), 0.04)
    return tuple(band[np.argsort(np.arctan2(*offsets.T))].T), max(1, round(share * len(band)))


class _FieldFinder:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._grid = stack.grid
        self._pixel_mm = max(stack.grid.pixel_mm)
        # A registered scan may fill only some of its new grid's slices.
        probes = stack.voxels[:, :: max(1, stack.grid.shape[0] // 32), :: max(1, stack.grid.shape[1] // 32)]
        self._filled = np.flatnonzero(probes.max((1, 2)) > probes.min((1, 2)))
        places = ((np.arange(SAMPLED_SLICES) + 0.5) * len(self._filled) / SAMPLED_SLICES).astype(int)
        self._sample = np.unique(self._filled[places]).tolist() if len(self._filled) else [0]
        self._hu = stack.scale.hu_of(stack.voxels[self._sample])
        border = np.concatenate([self._hu[:, [0, -1]].ravel(), self._hu[:, :, [0, -1]].ravel()])
        values, counts = np.unique(border.round(), return_counts=True)
        # Resampling pads with air, or with zero.
        self._fills = values[(counts > FILL_SHARE * border.size) & ((values < NEARLY_AIR_HU) | (values == 0))]

    def field(self) -> Field:
        scanned = Border(np.max(self._scanned(self._hu), 0), self._grid)
        if field := self._padded_circle() or self._stated_circle() or self._rim_circle():
            return field
        inscribed = Field(min(self._grid.size_mm) / 2, source="image")
        if (rectangle := scanned.rectangle()) and np.prod(rectangle[1]) < np.prod(
            np.subtract(self._grid.size_mm, 2 * self._pixel_mm)
        ):
            centre, sides, turn = rectangle
            field = Field(float(np.hypot(*sides)) / 2, centre, False, "padding", sides, turn)
            blended_mm = 2 * self._blended_mm(field)
            return dataclasses.replace(field, sides_mm=(sides[0] - blended_mm, sides[1] - blended_mm))
        if scanned.arc_around((0, 0)).radius_mm <= inscribed.radius_mm + 2 * self._pixel_mm:
            return inscribed
        return Field(float(np.hypot(*self._grid.size_mm)) / 2, circular=False, source="image")

    def _scanned(self, hu: np.ndarray, darkest_hu: float = DARKEST_AIR_HU) -> np.ndarray:
        scanned = hu > darkest_hu
        for fill in self._fills:
            scanned &= abs(hu - fill) > PADDING_SPREAD_HU
        return scanned

    def _border(self, indices: list[int], darkest_hu: float) -> Border:
        hu = self._stack.scale.hu_of(self._stack.voxels[indices])
        return Border(np.max(self._scanned(hu, darkest_hu), 0), self._grid)

    def _padded_circle(self) -> Field | None:
        """The circle in which the scanned pixels end. Where air looks like padding, that in which the solid ones do."""
        if not len(self._fills) and self._stack.scale.padding is None:
            return None
        for darkest_hu in (DARKEST_AIR_HU, SOLID_HU):
            borders = {index: self._border([index], darkest_hu) for index in self._sample}
            arcs = {index: arc for index, border in borders.items() if (arc := border.best_arc())}
            if any(map(self._is_edge, arcs.values())) and (field := self._through(arcs, borders, darkest_hu)):
                return field
        return None

    def _is_edge(self, arc: Arc) -> bool:
        if arc.share < LEAST_ARC:
            return False
        # Air that is clipped to the padding's value frays the outline, but no body follows half a circle exactly.
        is_cut = arc.exact and (arc.abrupt or arc.share > 0.5)
        is_cut &= bool((np.abs(arc.centre) < FARTHEST_CENTRE * np.array(self._grid.size_mm)).all())
        return is_cut or self._is_inscribed(arc) or (arc.abrupt and self._stack.scale.padding is not None)

    def _is_inscribed(self, arc: Arc) -> bool:
        return not any(arc.centre) and abs(arc.radius_mm - min(self._grid.size_mm) / 2) < 2.5 * self._pixel_mm

    def _through(self, arcs: dict[int, Arc], borders: dict[int, Border], darkest_hu: float) -> Field | None:
        """The field that some slices' circles show."""
        best = max(filter(self._is_edge, arcs.values()), key=lambda arc: arc.share * arc.radius_mm)
        centres = self._centres(arcs, best)
        around = [border.arc_around(centres[index]) for index, border in borders.items()]
        radius_mm = max(arc.radius_mm for arc in around)
        if not any(self._is_edge(arc) and arc.radius_mm > radius_mm - 2 * self._pixel_mm for arc in around):
            return None  # other slices reach past the circle, so it was the patient's own shape
        radii_mm = self._narrowed(centres, radius_mm, darkest_hu)
        middle = centres[self._sample[len(self._sample) // 2]]
        field = Field(
            radius_mm, (float(middle[0]), float(middle[1])), source="padding", slices=_each(radii_mm, centres)
        )
        if self._stack.scale.padding is None and not self._is_inscribed(best) and self._is_round_object(field):
            return None
        blended_mm = self._blended_mm(field)
        if blended_mm:  # resampling mixes a slice with its narrower neighbour, too
            radii_mm = ndimage.minimum_filter1d(radii_mm, 3)
        varies = np.ptp(radii_mm) > 0 or np.ptp(centres, axis=0).any()
        slices = _each((radii_mm - blended_mm).clip(0), centres) if varies else ()
        return dataclasses.replace(field, radius_mm=radius_mm - blended_mm, slices=slices)

    def _centres(self, arcs: dict[int, Arc], best: Arc) -> np.ndarray:
        """Each slice's centre: on a line, if the well-seen circles drift along one."""
        seen = {index: arc.centre for index, arc in arcs.items() if arc.share > 0.6 * best.share}
        if len(seen) > 2:
            found = np.array(list(seen.values()))
            slope, start = np.polyfit(list(seen), found, 1)
            line = start + slope * np.arange(self._stack.count)[:, None]
            scatter_mm = abs(line[list(seen)] - found).max()
            if np.ptp(line[list(seen)], axis=0).max() > max(4 * scatter_mm, self._pixel_mm / 2):
                return line
        return np.tile(best.centre, (self._stack.count, 1))

    def _narrowed(self, centres: np.ndarray, radius_mm: float, darkest_hu: float) -> np.ndarray:
        """Each slice's radius: from both ends inward, up to the last slice that ends in a smaller circle."""
        radii_mm = np.full(self._stack.count, radius_mm)
        for order in (self._filled, self._filled[::-1]):
            pending: dict[int, float] = {}
            for index in order:
                arc = self._border([index], darkest_hu).arc_around(centres[index])
                if arc.radius_mm > radius_mm - self._pixel_mm or len(pending) > 2 * SAMPLED_SLICES:
                    break
                pending[index] = arc.radius_mm
                if arc.abrupt and arc.exact and arc.share > LEAST_ARC:
                    radii_mm[list(pending)] = list(pending.values())
                    pending.clear()
        return radii_mm

    def _is_round_object(self, field: Field) -> bool:
        """Whether all that lies just inside the circle is alike, as in a phantom in noise-free air."""
        radii_mm = field.radius_mm - self._pixel_mm * np.array([4, 10])
        sectors = self._polar(field.centre, radii_mm).reshape(len(self._hu), 2, 24, -1).mean(3)
        return not np.nan_to_num(np.ptp(sectors, axis=(1, 2)), nan=np.inf).max() > LEAST_VARIETY_HU

    def _blended_mm(self, field: Field) -> float:
        """How deep the padding darkens the field: resampling blends the two, and some scanners add a ring of air."""
        count = 2 * BLENDED_PIXELS + 4
        rings = []
        densities = []
        for index, hu in zip(self._sample, self._hu, strict=True):
            ring = np.floor(2 * field.at(index).depth_mm(self._grid) / self._pixel_mm + 1e-3)
            near = (ring >= 0) & (ring < count)
            rings.append(ring[near].astype(int))
            densities.append(hu[near] - AIR_HU)
        ring = np.concatenate(rings)
        density = np.concatenate(densities)
        solid = density > SOLID_HU - AIR_HU
        shares = np.bincount(ring, solid, count) / np.bincount(ring, minlength=count).clip(1)
        if shares.max() < 0.01:
            return 0.0
        # The same share of every ring is compared, so that air along the edge does not count.
        level = np.array(
            [np.quantile(density[ring == k], 1 - shares.max() / 2) if shares[k] else 0 for k in range(count)]
        )
        first = int((shares > 0.1 * shares.max()).argmax())
        if shares[min(first + 4, count - 1)] < 0.7 * shares.max():
            return 0.0  # solid pixels fade in ring by ring: that is skin near the edge
        if not first and level[0] > BLENDED * min(level[:5].max(), -AIR_HU):
            return 0.0
        full = [k for k in range(first, count - 4) if level[k] >= UNBLENDED * level[k : k + 5].max()]
        return (full[0] + 1) * self._pixel_mm / 2 if full else 0.0

    def _stated_circle(self) -> Field | None:
        """The header's reconstruction circle, if it lies in the image and nothing solid lies outside it."""
        stated = self._stack.volume.fields
        if not stated or not stated.reconstruction_diameter_mm:
            return None
        centre = self._stated_centre(stated.reconstruction_centre_mm)
        field = Field(stated.reconstruction_diameter_mm / 2, centre, source="header")
        beyond = field.depth_mm(self._grid) < -2 * self._pixel_mm
        if not 0 < beyond.mean() < 0.99 or self._scanned(self._hu[:, beyond], NEARLY_AIR_HU).mean() > 1e-4:
            return None
        return dataclasses.replace(field, radius_mm=field.radius_mm - self._blended_mm(field))

    def _stated_centre(self, centre_mm: tuple[float, float] | None) -> tuple[float, float]:
        return self._stack.from_patient(centre_mm) if centre_mm else (0.0, 0.0)

    def _rim_circle(self) -> Field | None:
        """A scan without padding may show the bright rim itself, in its corners or whole, and drops steeply past it."""
        stated = self._stack.volume.fields
        centre = self._stated_centre(stated.data_collection_centre_mm if stated else None)
        radii_mm = np.arange(min(self._grid.size_mm) / 8, np.hypot(*self._grid.size_mm) / 2, self._pixel_mm)
        polar = self._polar(centre, radii_mm)
        deep = polar[:, :-29]
        within = polar[:, 15:-14]
        rim = polar[:, 25:-4]
        beyond = polar[:, 29:]
        seen = np.isfinite(beyond) & (within > SOLID_HU)
        rises = (rim - within > RIM_RISE_HU) & (within - deep > RIM_RISE_HU / 3)
        hits = (seen & rises & (rim - beyond > RIM_DROP_HU)).sum((0, 2))
        found = (hits > 0.6 * seen.sum((0, 2))) & (hits > LEAST_ARC * polar.shape[0] * polar.shape[2])
        if not found.any():
            return None
        return Field(float(radii_mm[25:-4][found].mean() + self._pixel_mm), centre, source="rim")

    def _polar(self, centre: tuple[float, float], radii_mm: np.ndarray) -> np.ndarray:
        """The sampled slices as `[slice, radius, angle]`, with NaN beyond the image."""
        angles = np.linspace(0, 2 * np.pi, 192, endpoint=False)
        places = [
            (at + radii_mm[:, None] * wave(angles)) / mm + (n - 1) / 2
            for at, wave, mm, n in zip(centre, (np.sin, np.cos), self._grid.pixel_mm, self._grid.shape, strict=True)
        ]
        return np.stack([ndimage.map_coordinates(hu, places, order=1, cval=np.nan) for hu in self._hu])


def _each(radii_mm: np.ndarray, centres: np.ndarray) -> tuple[tuple[float, tuple[float, float]], ...]:
    return tuple(
        (radius, (down, right)) for radius, (down, right) in zip(radii_mm.tolist(), centres.tolist(), strict=True)
    )
