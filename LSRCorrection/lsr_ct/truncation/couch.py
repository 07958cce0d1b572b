"""Continue the couch beyond the field from what the field shows of it.

A couch is a stack of layers, shells and foam, that all follow one curve: a line for a radiotherapy top, and an arc for
a diagnostic cradle. A Hough transform finds that curve. Each layer keeps the density with which it leaves the field,
out to a couch's usual width. Foam that the field cuts goes on down to a couch's usual thickness. Shells that the field
does not show are not invented, except the one that the patient lies on and hides.

Places are complex, right + i down, in mm from the scan's origin, with the patient upright. A layer's *level* is the
height at which it passes below the origin.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from .scan import SOLID

LEVEL_MM = 0.5  # between layers
COLUMN_MM = 2.0  # between samples along a layer
THICKEST_SHELL = 19  # in layers; anything thicker and solid is the patient
SKIN_BLUR = 7  # in layers, around the patient's back
NARROWEST_BACK_MM = 30.0  # what is thick but narrower is a stud or a rail

FAINTEST_SHELL = 0.1  # above the foam around it
HARD_SHELL = 0.5  # carbon fibre is denser, and covers and blankets are fainter; a denser one has no more votes
VOTING_DEPTH_MM = 80.0  # below the back, over which votes fall by e: a flat top lies on a cradle, and counts first
BACK_DENSITY = 0.15  # the patient's back lies along the couch, and votes like a shell this dense
VOTE_BLUR = 1.4  # in layers
CURVATURES = np.linspace(1 / 600, 1 / 280, 13)  # of cradles, per mm
SLOPES = np.linspace(-0.1, 0.1, 21)
USUAL_CURVATURE = 1 / 440  # the cradles of three makers have radii of 300 to 540 mm
SURE_CURVATURE = 0.004  # per mm: the deviation from that which costs a factor of e in votes
SURE_SLOPE = 0.22  # likewise; a cradle slopes where the origin lies off its middle
LEVEL_SLOPE = 0.015  # likewise for a flat top, which is level unless registration turned it
FEWEST_VOTES = 25.0  # mm^2: a faint shell of 60 mm; with fewer, the couch is taken for a usual cradle

LEAST_AREA_MM2 = 200.0  # of couch that the field must show
STRETCH_MM = 30.0  # of each layer, up to the edge, from which its density is taken
SHORTEST_MM = 10.0  # less of a layer may be a stud or a cable
UNSTEADY_SHARE = 0.2  # of its seen length, a shell may be missing
STEADY_EXCESS = 1.2  # by this factor a shell may be denser at the edge than elsewhere
LIGHTEST_FOAM = 0.02  # relative to water; anything lighter is air
DENSEST_FOAM = 0.05  # of foam that is not seen
HIGHEST_MM = 15.0  # a pad bulges this far above the patient's back
HIGHEST_SHELL_MM = 1.5  # above the back; higher ones are covers and fittings
UNDER_BACK_MM = 3.0, 15.0  # between these depths lies what the patient rests on
BARE_TOP = 0.3  # with nothing as dense there, that is a flat top's own foam, and no pad or board
TOP_SHELL, TOP_SHELL_MM = 0.45, 1.3  # the peak and the sigma of a carbon skin that equals 1.5 mm of water
LAST_LAYERS = 12  # whose foam goes on below what is seen
FARTHEST_MIDDLE_MM = 60.0  # of a cradle, from the origin
SIDES_MEET_MM = 60.0  # the width over which the layers of the left blend into those of the right

Reader = Callable[[np.ndarray], np.ndarray]
"""From places to a slice's density there, which is NaN outside the field."""


@dataclass(frozen=True)
class Profile:
    """The cross-section of a kind of couch. Depths count from the patient's back.

    Attributes:
        full_mm, deepest_mm: Down to the first depth it has its full width, and at the second it has none.
        foam_mm: Down to this depth it is filled with foam.
        gap_mm: What lies below so much air is another part, with a curve of its own.
    """

    half_width_mm: float
    full_mm: float
    deepest_mm: float
    foam_mm: float
    gap_mm: float

    def holds(self, right_mm: np.ndarray, depth_mm: np.ndarray) -> np.ndarray:
        narrowing = ((self.deepest_mm - depth_mm) / (self.deepest_mm - self.full_mm)).clip(0, 1)
        return (abs(right_mm) < self.half_width_mm * np.sqrt(narrowing)) & (depth_mm > -HIGHEST_MM)


FLAT_TOP = Profile(half_width_mm=250, full_mm=50, deepest_mm=130, foam_mm=35, gap_mm=20)
CRADLE = Profile(half_width_mm=210, full_mm=35, deepest_mm=80, foam_mm=80, gap_mm=80)


def sag_mm(right_mm: np.ndarray, curvature: np.ndarray | float, slope: np.ndarray | float) -> np.ndarray:
    """How far below its level a layer lies: s x - (1 - sqrt(1 - k^2 x^2)) / k, for the curvature k and the slope s."""
    return slope * right_mm - curvature * right_mm**2 / (1 + np.sqrt((1 - (curvature * right_mm) ** 2).clip(0)))


@dataclass(frozen=True)
class Couch:
    """The layers of a typical slice.

    Attributes:
        curvature, slope: Of `sag_mm`.
        back_mm: The level of the patient's back.
        exits: `[side, level, sample]`: places at which the layers leave the field, at the left and the right.
        densities: `[side, level]`.
    """

    curvature: float
    slope: float
    back_mm: float
    exits: np.ndarray
    densities: np.ndarray

    def densities_in(self, read: Reader) -> np.ndarray:
        """The densities in one slice. Boards and rests end along the patient, so it may lack some layers."""
        own = np.sort(np.nan_to_num(read(self.exits), nan=np.inf))[..., self.exits.shape[-1] // 2]
        own = ndimage.maximum_filter1d(own, SKIN_BLUR)  # a couch sags, so its shells drift a little
        return np.where(own < self.densities / 2 - LIGHTEST_FOAM, own * (own > LIGHTEST_FOAM), self.densities)

    def locate(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of some places lie in the couch; and for those, their layer and the share that the right side has."""
        level_mm = at.imag - sag_mm(at.real, self.curvature, self.slope)
        middle_mm = (
            np.clip(self.slope / self.curvature, -FARTHEST_MIDDLE_MM, FARTHEST_MIDDLE_MM) if self.curvature else 0
        )
        within = _profile(self.curvature).holds(at.real - middle_mm, level_mm - self.back_mm) & (level_mm > 0)
        layer = np.rint(level_mm[within] / LEVEL_MM).astype(int)
        return within, layer, (0.5 + at.real[within] / SIDES_MEET_MM).clip(0, 1)


def _profile(curvature: float) -> Profile:
    return CRADLE if curvature else FLAT_TOP


def find_couch(read: Reader, reach_mm: float) -> Couch | None:
    """The couch below the patient, in a slice whose field reaches so far from the origin, if enough of it is seen."""
    rights_mm = np.arange(-reach_mm, reach_mm, COLUMN_MM)
    levels_mm = np.arange(0, reach_mm + 2 * FLAT_TOP.deepest_mm, LEVEL_MM)
    level = rights_mm + 1j * levels_mm[:, None]
    curvature, slope = _best_curve(read(level), level)
    at = level + 1j * sag_mm(rights_mm, curvature, slope)
    table = read(at)
    _, patient = _split(table)
    is_wide = ndimage.minimum_filter1d(patient, round(NARROWEST_BACK_MM / COLUMN_MM), 1).any(1)
    back_mm = levels_mm[is_wide].max(initial=0)
    seen = np.isfinite(table)
    clear = seen & ~ndimage.maximum_filter1d(patient, SKIN_BLUR, 0)
    if not back_mm or clear[levels_mm > back_mm - HIGHEST_MM].sum() * COLUMN_MM * LEVEL_MM < LEAST_AREA_MM2:
        return None

    steady = _quantiles(table, UNSTEADY_SHARE)
    table = np.where(clear, table, np.nan)
    usual = _quantiles(table, 0.5)
    exits = []
    densities = []
    for inward in (slice(None), slice(None, None, -1)):
        first = seen[:, inward].argmax(1)[:, None]
        columns = (first + np.arange(round(STRETCH_MM / COLUMN_MM))).clip(max=len(rights_mm) - 1)
        exits.append(np.take_along_axis(at[:, inward], columns, 1))
        stretch = np.take_along_axis(table[:, inward], columns, 1)
        densities.append(_layers(stretch, steady, usual, levels_mm - back_mm, _profile(curvature)))
    return Couch(curvature, slope, float(back_mm), np.stack(exits), np.stack(densities))


def _split(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The thin shells in `[level, column]`, and where the patient lies, with all that is above them."""
    table = np.nan_to_num(table).clip(0)
    thick = ndimage.grey_opening(table, (THICKEST_SHELL, 1))
    return table - thick, np.maximum.accumulate(thick[::-1] > SOLID)[::-1]


def _best_curve(table: np.ndarray, at: np.ndarray) -> tuple[float, float]:
    """The curvature and the slope of the couch in a table of densities at these places.

    The upper faces of shells vote. The field's edge cuts into a shell from below, so its middle seems to bend with it.
    """
    shells, patient = _split(table)
    shells[ndimage.maximum_filter1d(patient, SKIN_BLUR, 0) | (shells < FAINTEST_SHELL)] = 0
    faces = np.diff(shells.clip(max=HARD_SHELL), axis=0, prepend=0).clip(0)
    is_back = patient & ~np.roll(patient, -1, 0) & np.isfinite(np.roll(table, -SKIN_BLUR, 0))
    depth_mm = (at.imag - at.imag[patient].max(initial=0)).clip(0)
    weights = (faces + BACK_DENSITY * is_back) * np.exp(-depth_mm / VOTING_DEPTH_MM)
    curve = _hough(at, weights, [0, *CURVATURES]) or (USUAL_CURVATURE, 0.0)
    if not curve[0]:
        return curve
    # A pad gives under the patient, so a cradle's own shell has the last word.
    is_hard = ndimage.maximum_filter1d(shells, SKIN_BLUR, 0) > HARD_SHELL
    return _hough(at, faces * is_hard, list(CURVATURES)) or curve


def _hough(at: np.ndarray, weights: np.ndarray, curvatures: list[float]) -> tuple[float, float] | None:
    """The curvature and the slope for which weighted places gather in the fewest levels, if enough of them do."""
    at = at[weights > 0]
    weights = COLUMN_MM * weights[weights > 0]

    def votes(curve: tuple[float, float]) -> float:
        levels = (at.imag - sag_mm(at.real, *curve)) / LEVEL_MM
        gathered = np.bincount(np.rint(levels - levels.min()).astype(int), weights)
        return (ndimage.gaussian_filter1d(gathered, VOTE_BLUR, mode="constant") ** 2).sum() * _odds(*curve)

    if not len(at):
        return None
    curvature, slope = max(product(curvatures, SLOPES), key=votes)
    nearby = np.linspace(-0.8, 0.8, 9)  # in steps of the coarse search
    finer = curvature + nearby * np.diff(CURVATURES)[0] if curvature else [0]
    curvature, slope = max(product(finer, slope + nearby * np.diff(SLOPES)[0]), key=votes)
    return (float(curvature), float(slope)) if votes((curvature, slope)) > FEWEST_VOTES else None


def _odds(curvature: float, slope: float) -> float:
    """How usual a curve is, up to 1."""
    if not curvature:
        return 0.5 + 0.5 * np.exp(-((slope / LEVEL_SLOPE) ** 2))
    return np.exp(-(((curvature - USUAL_CURVATURE) / SURE_CURVATURE) ** 2) - (slope / SURE_SLOPE) ** 2)


def _quantiles(table: np.ndarray, share: float) -> np.ndarray:
    """That quantile of each level in `[level, column]`, in which NaN is unseen. NumPy's own loops over the levels."""
    counts = np.isfinite(table).sum(1)
    return np.sort(table)[np.arange(len(table)), (share * counts).astype(int)]


def _layers(
    stretch: np.ndarray, steady: np.ndarray, usual: np.ndarray, depths_mm: np.ndarray, profile: Profile
) -> np.ndarray:
    """The density with which each level goes on. Below the last that is seen, its foam does.

    Args:
        stretch: `[level, column]`: the densities up to the edge, in which NaN is unseen.
        steady: What each level keeps along most of the field. The folds of a blanket keep nothing.
        usual: Each level's median in the field. One that is mostly air only crosses another part of the couch.
        depths_mm: Below the patient's back.
    """
    seen = np.flatnonzero(np.isfinite(stretch).sum(1) * COLUMN_MM >= SHORTEST_MM)
    if not len(seen):
        return np.zeros(len(stretch), np.float32)
    leaving = _quantiles(stretch[seen], 0.5) * (usual[seen] > LIGHTEST_FOAM)
    foams = ndimage.grey_opening(leaving, THICKEST_SHELL)
    shells = STEADY_EXCESS * steady[seen] * (depths_mm[seen] > -HIGHEST_SHELL_MM)
    levels = np.arange(len(stretch))
    densities = np.interp(levels, seen, leaving.clip(max=np.maximum(foams, shells)), left=0)
    densities = _with_top(densities, np.isin(levels, seen), depths_mm, profile)
    below = levels > seen[-1]
    densities[below] = min(np.median(foams[-LAST_LAYERS:]), DENSEST_FOAM) * (depths_mm[below] < profile.foam_mm)
    is_air = densities < LIGHTEST_FOAM
    is_gap = ndimage.minimum_filter1d(is_air & (depths_mm > 0), round(profile.gap_mm / LEVEL_MM))
    return np.where(is_air | np.maximum.accumulate(is_gap), 0, densities).astype(np.float32)


def _with_top(densities: np.ndarray, is_seen: np.ndarray, depths_mm: np.ndarray, profile: Profile) -> np.ndarray:
    """The layers with those mended that the patient hides: a cradle's pad, or the upper shell of a flat top."""
    under = densities[(depths_mm > UNDER_BACK_MM[0]) & (depths_mm < UNDER_BACK_MM[1])]
    foam = np.quantile(under, 0.3)
    densities = np.where(depths_mm < -HIGHEST_SHELL_MM, densities.clip(max=foam), densities)
    if profile is CRADLE:
        return np.where(np.maximum.accumulate(is_seen), densities, min(foam, DENSEST_FOAM))
    # The back is found where the density falls through a half, which is a layer below the shell's middle.
    shell = np.exp(-(((depths_mm + LEVEL_MM) / TOP_SHELL_MM) ** 2) / 2)
    at_shell = abs(depths_mm + LEVEL_MM) <= LEVEL_MM
    if is_seen[at_shell].all():
        return np.where(depths_mm < -LEVEL_MM, shell * densities[at_shell].max(), densities)
    if foam > LIGHTEST_FOAM and under.max() < BARE_TOP:
        return np.maximum(TOP_SHELL * shell, densities * (depths_mm > 0))
    return densities
