"""The one settings object that the panel, the console, the command and the worker share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import LsrError

SETTINGS_VERSION = 1
METAL_METHODS = ("lsr", "nmar", "linear")
TRUNCATION_METHODS = ("lsr", "water-cylinder", "adt")
CHOICES = {
    "method": tuple(dict.fromkeys(METAL_METHODS + TRUNCATION_METHODS)),
    "inside": ("auto", "keep", "correct"),
    "recipe": ("default", "paper"),
    "start": ("previous", "encoder", "random"),
    "device": ("auto", "cpu", "cuda"),
    "projector": ("torch", "astra"),
    "filter": ("shepp-logan", "ram-lak", "cosine", "hamming", "hann"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to correct and how. `None` leaves the choice to the engine.

    Attributes:
        metal: Remove metal artifacts.
        truncation: Remove truncation artifacts and extend the field.
        threshold_hu: Every voxel at or above this is metal.
        fom_radius_mm: Radius of the field of measurement.
        fom_centre_mm: Its centre in the patient's coordinates, (left, posterior) as in DICOM.
        fov_mm: Width of the extended field.
        size: Pixels along each side of an extended volume, for planning systems that need a square matrix.
        inside: Whether cupping is removed inside the field. `auto` does so only on evidence of it.
        slices: First and last slice to correct, counted from 0 along the scan axis in storage order.
        air: The grey value of air, for a volume that is not in HU.
        water: The grey value of water, likewise.
        method: `lsr`, or a classical method that uses nothing learned.
        recipe: `paper` runs the method as Kabelac et al. published it.
        start: Where each slice's search begins.
        steps: The most search steps for a slice.
        seed: Seed of the random start.
        device: `auto` takes CUDA if it works.
        projector: The back end that projects.
        filter: The reconstruction filter for sinograms.
        model: A model file to use in place of the bundled one.
    """

    metal: bool = False
    truncation: bool = False
    threshold_hu: float | None = None
    fom_radius_mm: float | None = None
    fom_centre_mm: tuple[float, float] | None = None
    fov_mm: float = 500.0
    size: int | None = None
    inside: str = "auto"
    slices: tuple[int, int] | None = None
    air: float | None = None
    water: float | None = None
    method: str = "lsr"
    recipe: str = "default"
    start: str = "previous"
    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    projector: str = "torch"
    filter: str = "shepp-logan"
    model: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise LsrError(f"There is no {name} {getattr(self, name)!r}. Choose one of {', '.join(allowed)}.")
        numbers = (
            self.threshold_hu,
            self.fom_radius_mm,
            self.fov_mm,
            self.air,
            self.water,
            *(self.fom_centre_mm or ()),
        )
        if not all(math.isfinite(number) for number in numbers if number is not None):
            raise LsrError("A setting is infinite or not a number. Give a finite value.")
        if self.fov_mm <= 0 or (self.fom_radius_mm is not None and self.fom_radius_mm <= 0):
            raise LsrError("The field's width and radius must be above zero. Give them in millimetres.")
        if self.steps is not None and self.steps < 0:
            raise LsrError(f"The number of steps is {self.steps}. Give 0 or more.")
        if self.slices is not None and not 0 <= self.slices[0] <= self.slices[1]:
            raise LsrError(f"The slice range {self.slices} is empty. Give the first and the last slice, from 0.")
        if (self.air is None) != (self.water is None):
            raise LsrError("Only one of the air and water grey values is given. Give both, or neither.")
        if self.air is not None and self.water is not None and self.air >= self.water:
            raise LsrError(f"Air ({self.air:g}) is not darker than water ({self.water:g}). Measure both again.")

    def method_for(self, methods: tuple[str, ...]) -> str:
        """The method for the task that has these. Where both tasks run, a classical choice is classical for both."""
        if self.method in methods:
            return self.method
        if self.metal and self.truncation:
            return methods[1]
        raise LsrError(
            f"The method {self.method} is for the other kind of artifact. Choose one of {', '.join(methods)}."
        )

    def to_dict(self) -> dict[str, Any]:
        """The stored form, fit for JSON."""
        return {"version": SETTINGS_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Settings:
        """Read the stored form. A missing key takes its default."""
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        if values.pop("version", SETTINGS_VERSION) > SETTINGS_VERSION:
            raise LsrError("These settings were saved by a newer release. Update LSR to open them.")
        if unknown := values.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise LsrError(f"Unknown setting {min(unknown)!r}. Remove it or correct its name.")
        return cls(**values)
