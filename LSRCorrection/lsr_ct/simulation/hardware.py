"""Implants shaped like real ones, and placed where a surgeon or a dentist would put them.

A point is a complex number in millimetres from the slice's middle: right + 1j * down.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy import ndimage

from ..tomo.geometry import centred

Choice = TypeVar("Choice")

BONE_HU = 220.0
TOOTH_HU = 1000.0
SKIN_HU = -400.0
_CIRCLE = np.exp(2j * np.pi * np.arange(32) / 32)


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of an implant, cut by the slice.

    Attributes:
        outline: The corners of a polygon, `[corner]`; or `[slice, corner]` for a batch of slices.
        material: A key of `ATTENUATION_PER_MM`.
        density: The share of the slice's thickness that it fills. A negative one cuts a hole.
            For a batch, `[slice, 1, 1]`.
    """

    outline: np.ndarray
    material: str
    density: float | np.ndarray = 1.0


def rod(points: np.ndarray | list[complex], width_mm: float | np.ndarray) -> np.ndarray:
    """The outline of a line through two or more points `[..., point]`, with round ends."""
    line = np.asarray(points)
    side = 0.5j * width_mm * np.exp(1j * np.angle(np.gradient(line, axis=-1)))
    cap = np.exp(1j * np.pi * np.arange(1, 10) / 10)
    last_cap = line[..., -1:] - side[..., -1:] * cap
    first_cap = line[..., :1] + side[..., :1] * cap
    return np.concatenate([line - side, last_cap, (line + side)[..., ::-1], first_cap], -1)


def arc(centre: complex, radius_mm: float, middle: float, span: float) -> np.ndarray:
    """Points on a circle, over `span` radians around the angle `middle`."""
    return centre + radius_mm * np.exp(1j * (middle + span * np.linspace(-0.5, 0.5, 14)))


class Surgeon:
    """Draws implants for one slice in HU, with square pixels and the patient's front in row 0."""

    def __init__(self, hu: np.ndarray, pixel_mm: float, random: np.random.Generator) -> None:
        step = max(1, round(1.5 / pixel_mm))
        self._random, self._pixel_mm = random, step * pixel_mm
        self._hu = ndimage.gaussian_filter(hu, step / 2)[::step, ::step]
        down, right = (centred(count, pixel_mm)[::step] for count in hu.shape)
        self._points = right + 1j * down[:, None]
        self._body = ndimage.binary_fill_holes(ndimage.binary_opening(self._hu > SKIN_HU, iterations=3))
        bone = ndimage.binary_closing(self._hu > BONE_HU, iterations=2) & self._body
        self._bone = ndimage.binary_fill_holes(bone) & (self._hu > -200) if bone.any() else self._body
        self._bone_depth_mm = ndimage.distance_transform_edt(self._bone) * self._pixel_mm
        self._middle = self._points[self._body].mean()

    def implant(self, region: str) -> list[Part]:
        """One of the implants that are usual in a region of `USUAL_IMPLANTS`, or for any other name in a trunk."""
        chances = USUAL_IMPLANTS.get(region, USUAL_IMPLANTS["abdomen"])
        weights = np.array(list(chances.values()))
        return list(chances)[self._random.choice(len(weights), p=weights / weights.sum())](self)

    def dental_work(self) -> list[Part]:
        """Fillings, crowns, bridges and root implants, in the teeth or else the front of the jaw."""
        front = (self._points.imag < np.median(self._points[self._bone].imag)) * self._bone
        teeth = front * (self._hu.clip(0, 2 * TOOTH_HU) / TOOTH_HU) ** 3
        usual = self._one_of("amalgam", "amalgam", "gold", "cobalt-chrome", "zirconia", "titanium")
        parts = []
        for _ in range(self._one_of(1, 2, 2, 3, 3, 4, 5, 7)):
            at = self._spot(teeth)
            teeth = teeth * (abs(self._points - at) > 7)
            material = self._one_of(usual, usual, usual, "amalgam", "titanium")
            if material == "titanium":
                parts.append(Part(self._blob(at, self._between(3, 5.5), 0.03), material))
            elif material == "amalgam" or self._chance(0.3):
                parts.append(Part(self._blob(at, self._between(2.5, 8), 0.3), material, self._thin(0.35)))
            else:
                crown = self._blob(at, self._between(6.5, 11), 0.12)
                parts += self._hollow(crown, self._between(0.4, 0.85), material, self._thin(0.2))
        return parts

    def spinal_hardware(self) -> list[Part]:
        """Pedicle screws, the rods behind them, or both."""
        offset = self._points - self._middle
        mass = ndimage.gaussian_filter((self._hu - 100).clip(0, 300) * self._body, 10 / self._pixel_mm)
        spine = mass * np.exp(-((offset.real / 30) ** 2)) * (offset.imag > -15)
        vertebra = self._points.flat[spine.argmax()] + self._jitter(3)
        metal = self._one_of("titanium", "titanium", "titanium", "steel", "cobalt-chrome")
        rod_metal = self._one_of(metal, metal, "cobalt-chrome", "steel")
        width, spread, has_screws = self._between(4, 7.5), self._between(11, 21), self._chance(0.75)
        has_rods, parts = not has_screws or self._chance(0.5), []
        for side in (-1, 1) if self._chance(0.85) else (self._one_of(-1, 1),):
            head = vertebra + side * spread + 1j * self._between(16, 28) + self._jitter(2)
            heading = -1j * np.exp(-1j * side * self._between(0, 0.4))
            if has_screws:
                start, end = self._one_of(0, 0, 0, self._between(0, 20)), self._between(28, 48)
                screw = rod([head + start * heading, head + end * heading], width * self._between(0.8, 1))
                parts.append(Part(screw, metal, self._thin(0.25)))
            if has_rods:
                parts.append(Part(self._blob(head - 5.5 * heading, self._between(4.5, 6.5), 0), rod_metal))
            if has_rods and self._chance(0.3):
                tulip = arc(head - 5.5 * heading, 5, np.angle(heading), 4.5)
                parts.append(Part(rod(tulip, 3), metal))
        return parts

    def joint(self) -> list[Part]:
        """A prosthesis's ball, with or without its cup, or its stem; on one side or both."""
        lateral = abs((self._points - self._middle).real).clip(max=70) ** 2
        first = self._spot(self._bone_depth_mm**4 * lateral)
        mirrored = self._middle - np.conj(first - self._middle) + self._jitter(3)
        metal = self._one_of("cobalt-chrome", "cobalt-chrome", "cobalt-chrome", "steel", "titanium", "zirconia")
        is_stem, parts = self._chance(0.3), []
        for at in (first, mirrored) if abs(first - mirrored) > 90 and self._chance(0.35) else (first,):
            if is_stem:
                stem = rod([at, at + self._between(1, 18) * self._heading()], self._between(9, 18))
                parts.append(Part(stem, self._one_of(metal, "titanium")))
                continue
            width = self._between(18, 42)
            parts.append(Part(self._blob(at, width, 0.01), metal))
            if self._chance(0.5):
                inward = np.angle(self._middle - at) + self._between(-0.7, 0.7)
                cup = arc(at, max(width / 2 + 4, self._between(20, 28)), inward, self._between(2.8, 5))
                parts.append(Part(rod(cup, self._between(3, 6)), self._one_of("titanium", "titanium", metal)))
        return parts

    def resurfacing(self) -> list[Part]:
        """The thick curved shells of a knee prosthesis, around a bone."""
        at, metal = self._spot(self._bone_depth_mm**4), self._one_of("cobalt-chrome", "cobalt-chrome", "titanium")
        radius_mm, first = self._between(20, 38), self._between(0, 2 * np.pi)
        angles = first + np.array([0, 2.4, 3.9])[: self._one_of(1, 2, 3, 3)]
        shells = [arc(at + self._jitter(3), radius_mm, angle, self._between(0.3, 1.3)) for angle in angles]
        return [Part(rod(shell, self._between(4, 10)), metal) for shell in shells]

    def nail(self) -> list[Part]:
        """A nail in a bone's canal, perhaps with its locking screw."""
        at, metal = self._spot(self._bone_depth_mm**4), self._one_of("titanium", "steel")
        parts = self._hollow(self._blob(at, self._between(7, 14), 0.02), self._between(0, 0.55), metal)
        if self._chance(0.5):
            half = self._between(12, 30) * self._heading()
            parts.append(Part(rod([at - half, at + half], self._between(3.5, 6)), metal, self._thin(0.3)))
        return parts

    def plates(self) -> list[Part]:
        """Plates that follow a bone's surface, with screws into it."""
        metal, density, parts = self._one_of("titanium", "titanium", "steel"), self._thin(0.35), []
        for _ in range(self._one_of(1, 1, 2)):
            at, inward = self._on_surface(self._bone)
            radius_mm, width = self._between(12, 80), self._between(1.5, 5)
            span = min(self._between(6, 45) / radius_mm, 2)
            shell = arc(at + radius_mm * inward, radius_mm + width / 2, np.angle(-inward), span)
            parts.append(Part(rod(shell, width), metal, density))
            for head in self._random.choice(shell, self._one_of(0, 1, 1, 2, 3)):
                tip = head + self._between(10, 40) * inward * np.exp(1j * self._between(-0.4, 0.4))
                parts.append(Part(rod([head + width * inward, tip], self._between(2, 4.5)), metal, density))
        return parts

    def screws(self) -> list[Part]:
        """Loose screws and pins through bone."""
        at, heading = self._spot(self._bone_depth_mm), self._heading()
        metal, parts = self._one_of("titanium", "titanium", "steel", "cobalt-chrome"), []
        for _ in range(self._one_of(1, 1, 2, 3)):
            half = self._one_of(0.2, self._between(5, 45), self._between(5, 25)) * heading
            parts.append(Part(rod([at - half, at + half], self._between(2, 8)), metal, self._thin(0.3)))
            at, heading = at + 1j * heading * self._between(10, 25), heading * np.exp(1j * self._between(-0.3, 0.3))
        return parts

    def fixator(self) -> list[Part]:
        """A pin from a bone out through the skin, and the frame that holds it."""
        at = self._spot(self._bone_depth_mm**2)
        outside = self._points[~self._body]
        skin = outside[abs(outside - at - self._jitter(15)).argmin()]
        heading = np.exp(1j * np.angle(skin - at))
        clamp = skin + self._between(10, 35) * heading
        across = 1j * heading * self._between(5, 18)
        return [
            Part(rod([at - 12 * heading, clamp], self._between(2, 6)), self._one_of("steel", "steel", "titanium")),
            Part(rod([clamp - across, clamp + across], self._between(8, 18)), "aluminium"),
            Part(self._blob(clamp + across, self._between(6, 12), 0), "steel"),
        ]

    def small_metal(self) -> list[Part]:
        """Seeds, clips, coils, leads and shot in soft tissue."""
        at = self._spot(self._body * (self._hu > -150))
        metal = self._one_of("gold", "gold", "amalgam", "steel", "steel", "titanium")
        parts = []
        for _ in range(self._one_of(1, 2, 2, 3, 3, 5)):
            start = at + self._jitter(self._one_of(12, 12, 35))
            end = start + self._one_of(0.1, self._between(1, 8)) * self._heading()
            parts.append(Part(rod([start, end], self._between(0.8, 3.2)), metal, self._thin(0.45)))
        return parts

    def wires(self) -> list[Part]:
        """Cerclage or sternal wire around a bone."""
        at, metal = self._spot(self._bone), self._one_of("steel", "steel", "titanium")
        loops = [
            arc(at + self._jitter(4), self._between(7, 25), self._between(0, 2 * np.pi), self._between(0.4, 3))
            for _ in range(self._one_of(1, 2, 3))
        ]
        return [Part(rod(loop, self._between(0.8, 2)), metal, self._thin(0.8)) for loop in loops]

    def metal_at_the_skin(self) -> list[Part]:
        """A pacemaker under the skin, or buttons, electrodes and cables on and beside it."""
        parts, metal = [], self._one_of("steel", "steel", "titanium", "amalgam")
        for _ in range(self._one_of(1, 1, 2, 3)):
            at, inward = self._on_surface(self._body)
            depth_mm = self._one_of(12, -2, -4, -self._between(5, 40))
            half = 1j * inward * self._one_of(0.2, self._between(2, 18))
            middle, width = at + depth_mm * inward, self._between(1.5, 10 if depth_mm > 0 else 5)
            parts.append(Part(rod([middle - half, middle + half], width), metal, self._thin(0.5)))
        return parts

    def contrast_agent(self) -> list[Part]:
        """A vein full of undiluted contrast agent."""
        at = self._spot(self._body * (abs(self._hu) < 100))
        return [Part(self._blob(at, self._between(6, 16), 0.5), "contrast", self._between(0.45, 1))]

    def _spot(self, weights: np.ndarray) -> complex:
        chances = weights.ravel() + 1e-9 * self._body.ravel()
        return self._random.choice(self._points.ravel(), p=chances / chances.sum()) + self._jitter(0.5)

    def _on_surface(self, solid: np.ndarray) -> tuple[complex, complex]:
        """A point on a solid's surface, and the direction into it."""
        down, right = np.gradient(ndimage.gaussian_filter(solid.astype(float), 3))
        slope = right + 1j * down
        at = self._spot((solid & ~ndimage.binary_erosion(solid)) * abs(slope) ** 2)
        return at, np.exp(1j * np.angle(slope.flat[abs(self._points - at).argmin()]))

    def _blob(self, at: complex, width_mm: float, roughness: float) -> np.ndarray:
        waves = sum((self._jitter(roughness / order) * _CIRCLE**order).real for order in range(2, 6))
        return at + width_mm / 2 * np.exp(waves) * _CIRCLE * self._heading()

    def _hollow(self, outline: np.ndarray, bore: float, material: str, density: float = 1) -> list[Part]:
        hole = outline.mean() + bore * (outline - outline.mean())
        return [Part(outline, material, density), *[Part(hole, material, -density)] * (bore > 0.2)]

    def _thin(self, chance: float) -> float:
        return self._between(0.2, 0.9) if self._chance(chance) else 1.0

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance

    def _between(self, low: float, high: float) -> float:
        return self._random.uniform(low, high)

    def _heading(self) -> complex:
        return np.exp(2j * np.pi * self._random.random())

    def _jitter(self, sigma_mm: float) -> complex:
        return complex(*self._random.normal(0, sigma_mm, 2))

    def _one_of(self, *choices: Choice) -> Choice:
        return choices[self._random.integers(len(choices))]


Chances = dict[Callable[[Surgeon], list[Part]], float]

_ANYWHERE: Chances = {
    Surgeon.small_metal: 1.2,
    Surgeon.metal_at_the_skin: 0.8,
    Surgeon.screws: 0.7,
    Surgeon.plates: 1.0,
}
_LIMB: Chances = _ANYWHERE | {Surgeon.nail: 2.5, Surgeon.plates: 2.0, Surgeon.fixator: 1.2, Surgeon.wires: 0.4}
_CHEST: Chances = _ANYWHERE | {Surgeon.spinal_hardware: 3.0, Surgeon.wires: 1.0, Surgeon.contrast_agent: 0.6}
USUAL_IMPLANTS: dict[str, Chances] = {
    "head": _ANYWHERE | {Surgeon.dental_work: 1.5},
    "jaw": _ANYWHERE | {Surgeon.dental_work: 18.0, Surgeon.spinal_hardware: 1.0},
    "neck": _ANYWHERE | {Surgeon.spinal_hardware: 3.0},
    "shoulder": _CHEST | {Surgeon.joint: 1.5, Surgeon.nail: 0.5},
    "chest": _CHEST,
    "abdomen": _ANYWHERE | {Surgeon.spinal_hardware: 7.0},
    "pelvis": _ANYWHERE | {Surgeon.spinal_hardware: 1.5, Surgeon.joint: 1.0, Surgeon.screws: 2.0},
    "hip": _ANYWHERE | {Surgeon.joint: 6.0, Surgeon.plates: 1.5},
    "thigh": _LIMB | {Surgeon.joint: 1.0},
    "knee": _LIMB | {Surgeon.resurfacing: 8.0},
    "lower-leg": _LIMB,
    "ankle-foot": _LIMB | {Surgeon.screws: 2.5},
}
"""For each region, how often each kind of implant is drawn. The weights are model-chosen, not a survey's."""
