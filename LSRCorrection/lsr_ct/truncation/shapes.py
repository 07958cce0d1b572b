"""The shapes of fields, and how to recognise them in a mask. Places are in mm (down, right) of the slice's middle."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, spatial

from ..tomo.geometry import Grid, centred
from ..volume.stack import Stack

ON_CIRCLE_PIXELS = 1.5  # the pixels along a circle lie up to 1.4 inside it
NEAR_CIRCLE_PIXELS = 6.0
ABRUPT = 0.72  # skin that only touches a circle gives 0.5, and a cut of 5 mm or deeper gives over 0.75
EXACT_PIXELS = 0.35  # how far the outline of a mask that a circle made wanders from it
RUN = 20  # points over which the steps of the pixels average out
FEWEST_POINTS = 12
TRIALS = 150
NARROWER = 0.98  # of the full radius; stray pixels make slices differ by less
FILLED_RECTANGLE = 0.97  # no body fills its bounding rectangle so well


@dataclass(frozen=True)
class Field:
    """The part of each slice that the scanner reconstructed from measured rays.

    Attributes:
        centre: In mm (down, right) of the slice's middle.
        circular: False for a rectangle; the radius then reaches its corners.
        source: What shows the edge. With `image` nothing does, and the field ends where the image does.
        sides_mm: A rectangle's height and width, if padding surrounds it.
        turn: That rectangle's clockwise turn in radians.
        slices: Each slice's radius and centre, where they vary: a cone-beam volume narrows toward its ends, and
            registration tilts it. `radius_mm` is then the full radius.
    """

    radius_mm: float
    centre: tuple[float, float] = (0.0, 0.0)
    circular: bool = True
    source: Literal["given", "padding", "header", "rim", "image"] = "given"
    sides_mm: tuple[float, float] | None = None
    turn: float = 0.0
    slices: tuple[tuple[float, tuple[float, float]], ...] = dataclasses.field(default=(), repr=False)

    def at(self, index: int) -> Field:
        """The field of one slice."""
        if not self.slices:
            return self
        radius_mm, centre = self.slices[index]
        return dataclasses.replace(self, radius_mm=radius_mm, centre=centre, slices=())

    def depth_mm(self, grid: Grid) -> np.ndarray:
        """How far inside the edge each pixel's centre lies; negative outside."""
        if self.sides_mm is None:
            return self.radius_mm - grid.distance_mm(self.centre)
        down, right = (centred(n, mm) - at for n, mm, at in zip(grid.shape, grid.pixel_mm, self.centre, strict=True))
        upright = (right + 1j * down[:, None]) * np.exp(-1j * self.turn)
        return np.minimum(self.sides_mm[0] / 2 - abs(upright.imag), self.sides_mm[1] / 2 - abs(upright.real))

    def inside(self, grid: Grid) -> np.ndarray:
        return self.depth_mm(grid) >= -1e-3

    def describe(self, stack: Stack) -> str:
        """A sentence that names the field."""
        if self.source == "image":
            return "No edge of a field was found, so the field is taken to end where the image does."
        left, posterior = (round(mm) for mm in stack.to_patient(self.centre))
        shape = f"a circle {2 * self.radius_mm:.0f} mm wide"
        if self.sides_mm:
            shape = f"a rectangle of {self.sides_mm[1]:.0f} x {self.sides_mm[0]:.0f} mm"
        source = {"given": "as given", "header": "from the header"}.get(self.source, f"found from its {self.source}")
        narrows = any(0 < radius_mm < NARROWER * self.radius_mm for radius_mm, _ in self.slices)
        return (
            f"The field, {source}, is {shape} around ({left}, {posterior}) mm{' that narrows at the ends' * narrows}."
        )


@dataclass(frozen=True)
class Arc:
    """The circle around a mask, and how the mask's outline follows it.

    Attributes:
        share: The part of the whole circle along which the outline runs.
        abrupt: Whether the outline leaves the circle at corners, as a cut does, and not gradually, as skin does.
        exact: Whether it follows the circle more closely than anatomy does.
    """

    centre: tuple[float, float]
    radius_mm: float
    share: float
    abrupt: bool
    exact: bool


class Border:
    """The outermost marked pixels of each row and column of a mask."""

    def __init__(self, mask: np.ndarray, grid: Grid) -> None:
        found = []
        steps = []
        for view, order in ((mask, [0, 1]), (mask.T, [1, 0])):
            lines = np.flatnonzero(view.any(1))
            for ends, step in ((view[lines].argmax(1), -1), (view.shape[1] - 1 - view[lines, ::-1].argmax(1), 1)):
                found.append(np.stack([lines, ends], 1)[:, order])
                steps.append(np.stack([lines, ends + step], 1)[:, order])
        index = np.unique(np.concatenate(found), axis=0)
        self._points = np.stack([centred(grid.shape[k], grid.pixel_mm[k])[index[:, k]] for k in (0, 1)], 1)
        # Where the image's own edge ends the mask, its outline says nothing of a circle.
        self._free = self._points[((index > 0) & (index < np.array(grid.shape) - 1)).all(1)]
        beside = np.concatenate(steps)
        beside = beside[((beside >= 0) & (beside < grid.shape)).all(1)]
        self._beside = (beside - (np.array(grid.shape) - 1) / 2) * grid.pixel_mm  # the first pixels off the mask
        self._grid = grid
        self._pixel_mm = max(grid.pixel_mm)

    def arc_around(self, centre: tuple[float, float] | np.ndarray) -> Arc:
        """The smallest circle with this centre that holds the mask."""
        radius_mm = float(np.linalg.norm(self._points - centre, axis=1).max(initial=0))
        depths = (radius_mm - np.linalg.norm(self._free - centre, axis=1)) / self._pixel_mm
        on = (depths < ON_CIRCLE_PIXELS).sum()
        near = (depths < NEAR_CIRCLE_PIXELS).sum()
        # A whole circle has 4 sqrt(2) R outermost pixels.
        share = on * self._pixel_mm / max(4 * np.sqrt(2) * radius_mm, self._pixel_mm)
        abrupt = on >= max(ABRUPT * near, FEWEST_POINTS)
        along = depths[np.argsort(np.arctan2(*(self._free - centre).T))]
        runs = np.array_split(along[along < ON_CIRCLE_PIXELS], max(1, on // RUN))
        exact = on > 0 and np.ptp(np.percentile([run.min() for run in runs], [15, 85])) < EXACT_PIXELS
        return Arc((float(centre[0]), float(centre[1])), radius_mm, float(share), bool(abrupt), bool(exact))

    def best_arc(self) -> Arc | None:
        """The circle around the mask that most of the outline lies on, by random samples of three points."""
        free = self._free
        if len(free) < FEWEST_POINTS:
            return None
        centres = _fitted_centres(free[np.random.default_rng(0).integers(len(free), size=(TRIALS, 3))])
        centres = np.concatenate([[[0, 0]], centres[(abs(centres) < self._grid.size_mm).all(1)]])
        centre = centres[[self._on_circle(centres, ON_CIRCLE_PIXELS).sum(1).argmax()]]
        for _ in range(3):
            rim = free[self._on_circle(centre, ON_CIRCLE_PIXELS)[0]]
            if len(rim) < FEWEST_POINTS:
                return None
            centre = _fitted_centres(rim[None])
        in_middle, fitted = self._on_circle(np.concatenate([[[0, 0]], centre]), 1.0).sum(1)
        # Most fields are centred exactly.
        arc = self.arc_around(self._tightest(centre[0]) if fitted > 1.05 * in_middle else (0, 0))
        return arc if arc.radius_mm < np.hypot(*self._grid.size_mm) else None

    def _tightest(self, centre: np.ndarray) -> np.ndarray:
        """The centre nearby whose circle around the mask takes in the least of the padding."""

        def overlap(shift: np.ndarray) -> float:
            radius_mm = np.linalg.norm(self._points - centre - shift, axis=1).max()
            depths = (radius_mm - np.linalg.norm(self._beside - centre - shift, axis=1)) / self._pixel_mm
            return float((depths + 0.01).clip(0, 0.5).sum())

        start = 0.2 * self._pixel_mm * np.array([[-1, -1], [1, 0], [0, 1]])
        options = {"initial_simplex": start, "xatol": 0.003 * self._pixel_mm, "fatol": 1, "maxfev": 80}
        return centre + optimize.minimize(overlap, start[0], method="Nelder-Mead", options=options).x

    def _on_circle(self, centres: np.ndarray, pixels: float) -> np.ndarray:
        """`[centre, point]`: the free points within so many pixels of the circle that holds the mask."""
        radii = spatial.distance.cdist(centres, self._points).max(1, keepdims=True)
        return spatial.distance.cdist(centres, self._free) > radii - pixels * self._pixel_mm

    def rectangle(self) -> tuple[tuple[float, float], tuple[float, float], float] | None:
        """The centre, the sides and the turn in radians of the rectangle that the mask fills, if there is one."""
        if len(self._points) < FEWEST_POINTS or np.linalg.matrix_rank(self._points - self._points[0]) < 2:
            return None
        hull = spatial.ConvexHull(self._points)
        corners = self._points[hull.vertices] @ [1j, 1]
        # The smallest rectangle has a side along one of the hull's.
        turns = (np.angle(corners - np.roll(corners, 1)) + np.pi / 4) % (np.pi / 2) - np.pi / 4
        upright = corners * np.exp(-1j * turns)[:, None]
        parts = np.stack([upright.imag, upright.real], -1)
        sides = np.ptp(parts, axis=1)
        best = sides.prod(1).argmin()
        if hull.volume < FILLED_RECTANGLE * sides[best].prod():
            return None
        middle = (parts[best].min(0) + sides[best] / 2) @ [1j, 1] * np.exp(1j * turns[best])
        return (float(middle.imag), float(middle.real)), (sides[best, 0], sides[best, 1]), float(turns[best])


def _fitted_centres(points: np.ndarray) -> np.ndarray:
    """Least-squares centres of the circles through groups of points `[group, point, 2]`."""
    matrix = np.concatenate([2 * points, np.ones_like(points[..., :1])], -1)
    return (np.linalg.pinv(matrix) @ (points**2).sum(-1, keepdims=True))[:, :2, 0]
