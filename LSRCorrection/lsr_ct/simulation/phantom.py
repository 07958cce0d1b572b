"""A generated torso, from the lower abdomen (z = 0) to the upper chest. It shows no real person. Free of torch.

Points are (right, down) in millimetres from the middle of the image, so the patient's left and back are positive.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..tomo.geometry import Grid, centred

LENGTH_MM = 360.0
VERTEBRA_MM = 32.0
"""The distance between vertebrae. Their pedicles lie around every multiple of it."""
SPINE_MM = 30.0
"""How far the centre of a vertebral body lies behind the middle of the image."""

FAT, MUSCLE, BLOOD, LUNG, GAS, CORTEX, MARROW = -102.0, 48.0, 165.0, -840.0, -985.0, 720.0, 170.0
SIDES = (-1, 1)

Point = tuple[float, float]
Window = tuple[slice, slice]
WHOLE: Window = (slice(None), slice(None))
WOBBLE_MM = 1.1
MARGIN_MM = 8.0  # around a shape's window, for the wobble and the soft edge


class Drawing:
    """A slice in HU whose coordinates wobble smoothly in three dimensions, so that no outline is a perfect curve.

    A shape is given by its *depth*: millimetres inside its outline, negative outside.
    """

    def __init__(self, grid: Grid, z_mm: float, seed: int) -> None:
        self.z_mm, self.seed = z_mm, seed
        self.down, self.right = (centred(n, mm) for n, mm in zip(grid.shape, grid.pixel_mm, strict=True))
        self.edge_mm = 1.4 * max(grid.pixel_mm)
        self.hu = np.full(grid.shape, -1000, np.float32)
        self.x = self.right.astype(np.float32) + WOBBLE_MM * (self.texture(1, 110) + 0.4 * self.texture(2, 35))
        self.y = self.down.astype(np.float32)[:, None] + WOBBLE_MM * (self.texture(3, 110) + 0.4 * self.texture(4, 35))

    def texture(self, name: int, wavelength_mm: float) -> np.ndarray:
        """A smooth random field of unit variance: a sum of plane waves, and so the same on every grid."""
        waves = 48
        random = np.random.default_rng([self.seed, name])
        kx, ky, kz = random.normal(0, 4 / wavelength_mm, (3, waves))
        phase = random.uniform(0, 2 * math.pi, waves) + 0.6 * kz * self.z_mm
        rows, columns = self.down[:, None] * ky + phase, kx[:, None] * self.right
        field = np.cos(rows) @ np.cos(columns) - np.sin(rows) @ np.sin(columns)
        return (field * math.sqrt(2 / waves)).astype(np.float32)

    def paint(self, depth: np.ndarray, hu: float | np.ndarray, window: Window = WHOLE) -> None:
        value = hu[window] if isinstance(hu, np.ndarray) else hu
        self.hu[window] += np.clip(depth / self.edge_mm + 0.5, 0, 1) * (value - self.hu[window])

    def depth(self, at: Point, radii: Point, turn: float = 0, power: float = 2, window: Window = WHOLE) -> np.ndarray:
        """Depth inside a superellipse that is turned clockwise by `turn` degrees."""
        cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
        x, y = self.x[window] - at[0], self.y[window] - at[1]
        u, v = abs(x * cos + y * sin) / radii[0] + 1e-3, abs(y * cos - x * sin) / radii[1] + 1e-3
        level = (u**power + v**power) ** (1 / power)
        slope = np.hypot((u / level) ** (power - 1) / radii[0], (v / level) ** (power - 1) / radii[1])
        return (1 - level) / slope

    def oval(
        self,
        at: Point,
        radii: Point,
        hu: float | np.ndarray,
        turn: float = 0,
        *,
        power: float = 2,
        rim: tuple[float, float] | None = None,
        within: np.ndarray | None = None,
    ) -> None:
        """Paint a superellipse, with a rim of (mm, HU), and cut to the depth `within`."""
        if min(radii) < 0.3:
            return
        reach = max(radii) * 2 ** max(0.5 - 1 / power, 0) + MARGIN_MM
        window = (
            slice(*np.searchsorted(self.down, [at[1] - reach, at[1] + reach])),
            slice(*np.searchsorted(self.right, [at[0] - reach, at[0] + reach])),
        )
        depth = self.depth(at, radii, turn, power, window)
        if within is not None:
            depth = np.minimum(depth, within[window])
        if rim:
            self.paint(depth, rim[1], window)
        self.paint(depth - (rim[0] if rim else 0), hu, window)

    def section(self, low_mm: float, high_mm: float, power: float = 2) -> float:
        """The relative width, in this slice, of a rounded organ that lies between two heights."""
        along = abs(2 * (self.z_mm - low_mm) / (high_mm - low_mm) - 1)
        return max(1 - along**power, 0) ** 0.5


def torso(grid: Grid, z_mm: Sequence[float] | np.ndarray, *, seed: int = 0, noise_hu: float = 10.0) -> np.ndarray:
    """Axial slices `[slice, row, column]` in HU (float32), with the patient's front in row 0.

    The body is about 330 mm wide. The seed chooses the person: their build, their bowel and every outline's wobble.
    """
    return np.stack([_slice(grid, float(z), seed, noise_hu) for z in z_mm])


def _slice(grid: Grid, z_mm: float, seed: int, noise_hu: float) -> np.ndarray:
    drawing = Drawing(grid, z_mm, seed)
    _couch(drawing)
    wall, cavity = _body_wall(drawing)
    _abdomen(drawing, cavity)
    _chest(drawing, cavity)
    _ribs(drawing, wall)
    _spine(drawing)
    grain = np.random.default_rng([seed, round(abs(z_mm) * 100)]).standard_normal(grid.shape, np.float32)
    grain = ndimage.gaussian_filter(grain, 0.6)
    noise = noise_hu / grain.std() * grain * np.where(drawing.hu > -950, 1, 0.3)
    return np.maximum(drawing.hu + noise, -1000).astype(np.float32)


def _back_mm(right_mm: np.ndarray) -> np.ndarray:
    """The curve of the mattress on which the patient lies."""
    return 112 - right_mm**2 / 1300


def _couch(drawing: Drawing) -> None:
    x = drawing.right
    below = drawing.down[:, None] - _back_mm(x)
    depth = np.minimum(np.minimum(below - 12, 40 - x**2 / 1900 - below), 195 - abs(x))
    drawing.paint(depth, -150)
    drawing.paint(depth - 2, -950)


def _body_wall(drawing: Drawing) -> tuple[tuple[float, float], np.ndarray]:
    """Skin, fat and muscle. Returns the radii of the muscular wall and the depth inside the cavity that it encloses."""
    build, fat = np.random.default_rng(drawing.seed).uniform((0.95, 0.8), (1.04, 1.3))
    heights = (0, 120, 240, LENGTH_MM)
    wide, deep = (
        build * float(np.interp(drawing.z_mm, heights, r)) for r in ((140, 145, 146, 138), (97, 103, 105, 96))
    )
    layer = fat * float(np.interp(drawing.z_mm, heights, (22, 16, 13, 20)))
    skin = drawing.depth((0, 0), (wide + layer, deep + 0.85 * layer), power=2.35)
    skin = np.minimum(skin, _back_mm(drawing.right) - drawing.down[:, None])
    drawing.paint(skin, 15)
    drawing.paint(skin - 1.8, FAT + 5 * drawing.texture(5, 16))

    muscle = MUSCLE + 5 * drawing.texture(6, 14) - 45 * np.clip(drawing.texture(7, 11) - 1.4, 0, 1)
    wall = np.minimum(drawing.depth((0, -2), (wide, deep - 2), power=2.3), skin - 6)
    drawing.paint(wall, muscle)
    cavity = wall - 9 - 7 * (drawing.x / wide) ** 2
    cavity = np.minimum(cavity, -drawing.depth((0, 84), (62, 34)))
    drawing.paint(cavity, FAT + 8 + 60 * np.clip(drawing.texture(8, 12) - 1.5, 0, 2))
    psoas = drawing.section(-170, 150)
    for side in SIDES:
        drawing.oval((side * 33, 78), (31, 22), muscle, -side * 8, power=2.4, rim=(1.5, -50), within=skin - 6)
        drawing.oval((side * 35, SPINE_MM + 7), (15 * psoas, 19 * psoas), muscle, -side * 20)
    return (wide, deep), cavity


def _abdomen(drawing: Drawing, cavity: np.ndarray) -> None:
    z, inside = drawing.z_mm, cavity - 1.5
    random = np.random.default_rng([drawing.seed, 1])
    contents = 25 + 22 * drawing.texture(9, 14)
    for _ in range(60):  # loops of bowel, a few of them with gas above their contents
        x, y, middle, radius, turn, gas = random.uniform((-105, -78, -30, 9, 0, 0), (115, -8, 135, 15, 180, 1))
        size = drawing.section(middle - 34, middle + 34, 4) * radius
        at = x + 0.3 * (z - middle) * math.cos(turn), y + 0.2 * (z - middle) * math.sin(turn)
        drawing.oval(at, (1.4 * size, size), contents, turn, rim=(2.8, 85), within=inside)
        if gas > 0.72:
            drawing.oval((at[0], at[1] - 0.25 * size), (0.8 * size, 0.5 * size), GAS, within=inside - 3)

    liver = drawing.section(55, 245, 3)
    parenchyma = 108 + 55 * np.clip(2 * (drawing.texture(10, 26) - 1.9), 0, 1)
    drawing.oval((-112 + 42 * liver, -8), (62 * liver, 88 * liver), parenchyma, 18, within=inside)
    lobe = drawing.section(115, 225)
    drawing.oval((-18, -56), (72 * lobe, 32 * lobe), parenchyma, -8, within=inside)
    stomach = drawing.section(120, 222)
    drawing.oval((58, -26), (38 * stomach, 30 * stomach), 15, -35, rim=(4.5, 75), within=inside)
    drawing.oval((62, -38), (22 * stomach, 11 * stomach), GAS, -12, within=inside - 5)
    spleen = drawing.section(105, 215)
    drawing.oval((103, 38), (46 * spleen, 24 * spleen), 118, -52, within=inside)

    for side, low in zip(SIDES, (25, 38), strict=True):
        kidney = drawing.section(low, low + 112, 2.6)
        drawing.oval((side * 68, 34), (28 * kidney + 3 * bool(kidney), 33 * kidney), FAT, -side * 40, within=inside)
        medulla = 135 + 25 * np.tanh(2 * drawing.texture(11, 18))
        drawing.oval((side * 68, 34), (23 * kidney, 29 * kidney), medulla, -side * 40, rim=(5, 185), within=inside)
        hilum = drawing.section(low + 28, low + 84)
        drawing.oval((side * 60, 27), (15 * hilum, 6 * hilum), -55, side * 42)
    vein = drawing.section(-200, 215, 8)
    drawing.oval((-21, -2), (13 * vein, 9 * vein), 125, -20)


def _chest(drawing: Drawing, cavity: np.ndarray) -> None:
    z = drawing.z_mm
    if z > 170:
        peaks = np.clip(drawing.texture(12, 9) + 0.5 * drawing.texture(13, 30) - 1.9, 0, 1)
        vessels = peaks * np.clip(cavity / 35, 0, 1)
        lung = LUNG + 0.35 * drawing.y + 14 * drawing.texture(14, 8) + 900 * vessels
        middle = -drawing.depth((4, -10), (27, 130), power=3)
        for side, top in zip(SIDES, (236, 224), strict=True):
            fall = math.sqrt(max(top - z, 0) / 48)  # the dome of the diaphragm widens below its top
            dome = -drawing.depth((side * 55, -18), (80 * fall, 92 * fall)) if fall else np.inf
            side_depth = np.minimum(np.minimum(cavity, middle), side * drawing.x)
            drawing.paint(np.minimum(side_depth, dome), lung)
        heart = drawing.section(196, 318, 2.6)
        drawing.oval((18, -36), (66 * heart, 50 * heart), 75, -32, rim=(3.5, FAT), within=cavity)
        drawing.oval((42, -40), (25 * heart, 18 * heart), BLOOD, -40)
        drawing.oval((4, -58), (27 * heart, 13 * heart), 140, -22)
        drawing.oval((-18, -26), (17 * heart, 21 * heart), 140)
        drawing.oval((12, -10), (23 * heart, 12 * heart), BLOOD, -10)
        great = drawing.section(290, 420, 6)
        drawing.oval((-3, -46), (16 * great, 16 * great), BLOOD)
        drawing.oval((-3, -10), (9 * great, 8 * great), GAS, rim=(1.8, 40))
    chest = float(np.interp(z, (120, 260), (0, 1)))
    drawing.oval((9 + 15 * chest, -1 + 14 * chest), (10 + 2 * chest, 10 + 2 * chest), BLOOD, rim=(1.2, 70))


def _ribs(drawing: Drawing, wall: tuple[float, float]) -> None:
    """Ribs fall toward the front, so that each crosses a slice further round than the one below it."""
    z = drawing.z_mm

    def on_wall(angle: float) -> np.ndarray:
        direction = np.array([math.sin(angle), math.cos(angle)])
        return direction / np.sum(abs(direction) ** 2.3) ** (1 / 2.3) * (np.array(wall) - (10, 9)) - (0, 2)

    for root in np.arange(4, 16) * VERTEBRA_MM:
        angle = 0.45 + (root - z) / 62
        if not 0.45 <= angle <= min(0.9 + (root - 4 * VERTEBRA_MM) / 70, 2.65):
            continue
        (x, y), (dx, dy) = on_wall(angle), on_wall(angle + 0.05) - on_wall(angle - 0.05)
        for side in SIDES:
            turn = side * math.degrees(math.atan2(dy, dx))
            drawing.oval((side * x, y), (14 - 2 * angle, 4.4), 260, turn, rim=(1.6, CORTEX))
    sternum = drawing.section(215, 400, 6)
    drawing.oval((0, 4 - wall[1]), (15 * sternum, 5 * sternum), MARROW, power=3, rim=(1.3, 480))


def _spine(drawing: Drawing) -> None:
    from_pedicle = (drawing.z_mm + VERTEBRA_MM / 2) % VERTEBRA_MM - VERTEBRA_MM / 2
    size = float(np.interp(drawing.z_mm, (100, LENGTH_MM), (1, 0.75)))
    marrow = MARROW + 35 * drawing.texture(15, 6)
    body, canal = (22 * size, 17 * size), SPINE_MM + 17 * size + 8
    pedicle = max(1 - (from_pedicle / 9) ** 4, 0) ** 0.5
    parts = [((0.0, canal + 24.0), (3.6, 14 - 0.3 * abs(from_pedicle + 6)), 0.0)]
    for side in SIDES:
        parts.append(((side * 14.0, canal - 5), (5.5 * pedicle, 13 * pedicle), -side * 14))
        parts.append(((side * 9.0, canal + 10), (12.0, 4.8), -side * 35))
        parts.append(((side * 28.0, canal + 4), (14 * pedicle, 3.6 * pedicle), side * 14))
    for at, radii, turn in parts:
        drawing.oval(at, radii, CORTEX, turn)
    if from_pedicle > 9:
        drawing.oval((0, SPINE_MM), body, 85, power=2.3)  # a disc
    else:
        drawing.oval((0, SPINE_MM), body, marrow, power=2.3, rim=(1.6, 520))
    for at, radii, turn in parts:
        drawing.oval(at, (radii[0] - 2, radii[1] - 2), marrow + 110, turn)
    drawing.oval((0, canal - 1), (9, 7.5), 25)
