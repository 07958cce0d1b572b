"""Continue the couch beyond the field from what the field shows of it.

A couch is a few thin sheets, straight or evenly curved, that are the same in every slice. Each sheet that runs out of
the field is fitted with a circle or a line, and continued to the usual width of a couch. What is not seen stays air.
Places are complex, right + i down, in mm from the scan's origin, with the patient upright.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..tomo.geometry import Grid

THICKEST_MM = 9.0
FAINTEST = 0.12  # of a sheet, above what surrounds it
SEED_BAND_MM, SHORTEST_SEED_MM = 30.0, 12.0  # a sheet is picked up this near the edge, from a piece this long
SHORTEST_MM = 60.0  # less than this of a sheet does not tell where it goes
ON_SHEET_MM = 1.2
STEEPEST = 0.8
TIGHTEST_MM, STRAIGHT_MM = 200.0, 3000.0  # radii of curvature
FLAT_HALF_WIDTH_MM, CURVED_HALF_WIDTH_MM = 250.0, 200.0  # radiotherapy tops, and diagnostic cradles


@dataclass(frozen=True)
class Sheet:
    """The curve y = a + b x + c (x^2 + y^2), and where it leaves the field.

    Attributes:
        leaves: The last place seen.
        heading: +1 if it leaves toward the right, -1 toward the left.
        seen_mm: How much of it the field shows. It is continued no farther than that.
        pixels: Rows and columns of its last stretch in the scan.
        profile: Its density at `offsets_mm` below its middle.
    """

    curve: np.ndarray
    leaves: complex
    heading: int
    seen_mm: float
    pixels: tuple[np.ndarray, np.ndarray]
    offsets_mm: np.ndarray
    profile: np.ndarray

    @property
    def is_flat(self) -> bool:
        return bool(abs(self.curve[2]) < 1 / (2 * STRAIGHT_MM))


def _below_mm(curve: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The signed distance of places from a curve."""
    a, b, c = curve
    return (at.imag - a - b * at.real - c * abs(at) ** 2) / np.hypot(b + 2 * c * at.real, 1 - 2 * c * at.imag)


def _fit(at: np.ndarray) -> np.ndarray:
    terms = np.stack([np.ones(len(at)), at.real, abs(at) ** 2 * (np.ptp(at.real) > SHORTEST_MM / 2)], 1)
    return np.linalg.lstsq(terms, at.imag, rcond=None)[0]


class Couch:
    """The sheets in a typical slice.

    Args:
        image: That slice, `[row, column]`, relative to water.
        at: Its pixels' places.
        depth_mm: How far inside the edge of the field, or of the image, each lies.
    """

    def __init__(self, image: np.ndarray, grid: Grid, at: np.ndarray, depth_mm: np.ndarray) -> None:
        self._at, self._depth_mm, self._pixel_mm = at, depth_mm, grid.pixel_mm
        self._image = image = ndimage.gaussian_filter1d(image.clip(0) * (depth_mm > 0), 1, axis=1)
        around = ndimage.grey_opening(image, (2 * round(THICKEST_MM / grid.pixel_mm[0] / 2) + 1, 1))
        self._thin = image - around
        crest = (image >= np.roll(image, 1, 0)) & (image > np.roll(image, -1, 0))
        # A couch lies in air with nothing of the patient below it, which tells it from ribs and vessels.
        solid_below = np.maximum.accumulate(around[::-1] > 0.6)[::-1]
        crest &= (self._thin > FAINTEST) & (around < 0.15) & ~solid_below & (depth_mm > THICKEST_MM / 2)
        self._crest = crest & (at.imag > 0)
        seeds, _ = ndimage.label(self._crest & (depth_mm < SEED_BAND_MM), np.ones((3, 3)))
        long = np.flatnonzero(np.bincount(seeds.ravel())[1:] * grid.pixel_mm[1] > SHORTEST_SEED_MM) + 1
        sheets = [sheet for label in long for sheet in self._follow(at[seeds == label])]
        self.sheets = sorted(sheets, key=lambda sheet: sheet.curve[0])

    def _follow(self, seed: np.ndarray) -> list[Sheet]:
        """The sheet that a piece belongs to, once for each end at which the piece runs out of the field."""
        crest, on = self._at[self._crest], seed
        for _ in range(10):
            reach_mm = np.ptp(on.real) / 2 + SHORTEST_SEED_MM
            near = (crest.real > on.real.min() - reach_mm) & (crest.real < on.real.max() + reach_mm)
            on = crest[near & (abs(_below_mm(_fit(on), crest)) < max(ON_SHEET_MM, 0.7 * self._pixel_mm[0]))]
            if len(on) < 3:
                return []
        curve = _fit(on)
        # Seen from above, a couch is flat or hollow.
        if len(on) * self._pixel_mm[1] < SHORTEST_MM or not -1 / (2 * STRAIGHT_MM) < -curve[2] / (
            1 - 2 * curve[2] * on.imag.mean()
        ) < 1 / (2 * TIGHTEST_MM):
            return []
        below_mm = _below_mm(curve, self._at)
        along = (abs(below_mm) < self._pixel_mm[0] / 2 + 1e-3) & (self._depth_mm > 0) & (self._at.imag > 0)
        # The profile comes from columns in which the field holds the sheet's whole thickness.
        whole = (along & (self._depth_mm > THICKEST_MM / 2)).any(0)
        sheets = []
        for heading, end in ((-1, seed[seed.real.argmin()]), (1, seed[seed.real.argmax()])):
            ahead_mm = heading * (self._at.real - end.real)
            last = along & (ahead_mm <= 0) & (ahead_mm > -SEED_BAND_MM)
            runs_on = (along & (ahead_mm > SEED_BAND_MM / 2) & (ahead_mm < SEED_BAND_MM) & whole).any()
            slope = (curve[1] + 2 * curve[2] * end.real) / (1 - 2 * curve[2] * end.imag)
            if runs_on or abs(slope) > STEEPEST or (self._thin[last] > FAINTEST / 2).mean() < 0.8:
                continue
            offsets_mm = np.arange(-THICKEST_MM / 2, THICKEST_MM / 2 + 1e-3, self._pixel_mm[0] / 2)
            stretch = (
                (ahead_mm <= 0)
                & (ahead_mm > -2 * SEED_BAND_MM)
                & (abs(below_mm) < THICKEST_MM)
                & whole
                & (self._depth_mm > 0)
            )
            weights = np.exp(-(((below_mm[stretch] - offsets_mm[:, None]) / (0.4 * self._pixel_mm[0])) ** 2))
            profile = weights @ self._thin[stretch] / (weights.sum(1) + 1e-6)
            rows, columns = np.nonzero(last)
            sheets.append(Sheet(curve, end, heading, float(np.ptp(on.real)), (rows, columns), offsets_mm, profile))
        return sheets

    def present(self, image: np.ndarray) -> list[bool]:
        """Which sheets a slice shows. Boards and rests end along the patient."""
        return [image[sheet.pixels].mean() > 0.5 * self._image[sheet.pixels].mean() for sheet in self.sheets]

    def draw(self, at: np.ndarray) -> list[np.ndarray]:
        """Each sheet's density at some places outside the field."""
        middles = [-sheet.curve[1] / (2 * sheet.curve[2]) for sheet in self.sheets if not sheet.is_flat]
        middle_mm = float(np.clip(np.median(middles or [0]), -80, 80))
        drawn = []
        for number, sheet in enumerate(self.sheets):
            half_mm = FLAT_HALF_WIDTH_MM if sheet.is_flat else CURVED_HALF_WIDTH_MM
            # A sheet that dips out of the field toward the couch's middle meets its other half there.
            outward = sheet.heading * (sheet.leaves.real - middle_mm) > 0
            end_mm = middle_mm + sheet.heading * half_mm * outward
            where = (sheet.heading * (at.real - sheet.leaves.real) > 0) & (sheet.heading * (end_mm - at.real) > 0)
            where &= at.imag > sheet.leaves.imag - STEEPEST * abs(at.real - sheet.leaves.real) - THICKEST_MM
            where &= at.imag < sheet.leaves.imag + STEEPEST * abs(at.real - sheet.leaves.real) + THICKEST_MM
            where &= abs(at.real - sheet.leaves.real) < sheet.seen_mm
            for upper in self.sheets[:number]:  # a shell ends where it meets the one above it
                where &= _below_mm(upper.curve, at) > -THICKEST_MM / 2
            drawn.append(np.interp(_below_mm(sheet.curve, at), sheet.offsets_mm, sheet.profile, 0, 0) * where)
        return drawn
