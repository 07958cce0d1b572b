"""The one settings object that the panel, the console, the command and the worker share."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

import numpy as np

from .errors import LsrError

MetalMethod = Literal["lsr", "nmar", "linear"]
TruncationMethod = Literal["lsr", "water-cylinder", "adt"]
Method = Literal[MetalMethod, TruncationMethod]
DeviceName = Literal["auto", "cpu", "cuda"]
ProjectorName = Literal["torch", "astra"]
FilterName = Literal["shepp-logan", "ram-lak", "cosine", "hamming", "hann"]

SETTINGS_VERSION = 1
METAL_METHODS: tuple[MetalMethod, ...] = get_args(MetalMethod)
TRUNCATION_METHODS: tuple[TruncationMethod, ...] = get_args(TruncationMethod)
SIZES = 8, 4096  # pixels along a side of a result
SINOGRAM_SIZE = 512
SINOGRAM_FOV_MM = 500.0  # the field of most scanners


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to correct and how. `None` leaves the choice to the engine.

    Attributes:
        metal: Remove metal artifacts.
        truncation: Remove truncation artifacts and extend the field.
        threshold_hu: Every voxel at or above this is metal.
        fom_radius_mm: Radius of the field of measurement.
        fom_centre_mm: Its centre in the patient's coordinates, (left, posterior) as in DICOM.
        fov_mm: Width of the extended field. Without it a volume grows to hold the patient, and a sinogram gets 500.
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
        refiner: A refiner file to use in place of the bundled one.

    >>> Settings(method="magic")
    Traceback (most recent call last):
    lsr_ct.errors.LsrError: There is no method 'magic'. Choose one of lsr, nmar, linear, water-cylinder, adt.
    """

    metal: bool = False
    truncation: bool = False
    threshold_hu: float | None = None
    fom_radius_mm: float | None = None
    fom_centre_mm: tuple[float, float] | None = None
    fov_mm: float | None = None
    size: int | None = None
    inside: Literal["auto", "keep", "correct"] = "auto"
    slices: tuple[int, int] | None = None
    air: float | None = None
    water: float | None = None
    method: Method = "lsr"
    recipe: Literal["default", "paper"] = "default"
    start: Literal["previous", "encoder", "random"] = "previous"
    steps: int | None = None
    seed: int = 0
    device: DeviceName = "auto"
    projector: ProjectorName = "torch"
    filter: FilterName = "shepp-logan"
    model: str | None = None
    refiner: str | None = None

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), kind))
        if self.size is not None:
            check_size(self.size)
        if any(length is not None and length <= 0 for length in (self.fov_mm, self.fom_radius_mm)):
            raise LsrError("The field's width and radius must be above zero. Give them in millimetres.")
        if self.steps is not None and self.steps < 0:
            raise LsrError(f"The number of steps is {self.steps}. Give 0 or more.")
        if self.slices is not None and not 0 <= self.slices[0] <= self.slices[1]:
            raise LsrError(f"The slice range {self.slices} is empty. Give the first and the last slice, from 0.")
        if (self.air is None) != (self.water is None):
            raise LsrError("Only one of the air and water grey values is given. Give both, or neither.")
        if self.air is not None and self.water is not None and self.air >= self.water:
            raise LsrError(f"Air ({self.air:g}) is not darker than water ({self.water:g}). Measure both again.")

    @property
    def weights_files(self) -> list[str]:
        """The user's own model and refiner, as far as they are given."""
        return [path for path in (self.model, self.refiner) if path]

    @property
    def is_learned(self) -> bool:
        return self.method == "lsr"

    @property
    def as_published(self) -> bool:
        """Whether `paper.py` does the work. A classical method has no recipe."""
        return self.recipe == "paper" and self.is_learned

    def method_for(self, methods: tuple[Method, ...]) -> Method:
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
        if not isinstance(stored, Mapping):
            raise LsrError("The stored settings are not names with values. Save them again.")
        values = dict(stored)
        if _checked("version", values.pop("version", SETTINGS_VERSION), int) > SETTINGS_VERSION:
            raise LsrError("These settings were saved by a newer release. Update LSR to open them.")
        if unknown := values.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise LsrError(f"Unknown setting {min(unknown)!r}. Remove it or correct its name.")
        return cls(**values)


def check_size(size: int) -> None:
    if not SIZES[0] <= size <= SIZES[1]:
        raise LsrError(f"The image would be {size} pixels wide. Give a size from {SIZES[0]} to {SIZES[1]}.")


_TYPES = get_type_hints(Settings)
CHOICES: dict[str, tuple[str, ...]] = {
    name: get_args(kind) for name, kind in _TYPES.items() if get_origin(kind) is Literal
}
"""What the command and the panel offer for each setting that is a choice."""


def _checked(name: str, value: Any, kind: Any) -> Any:
    """The value as the plain Python type that `kind` names, so that NumPy's numbers, lists and paths can be stored."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if get_origin(kind) is UnionType:
        return None if value is None else _checked(name, value, get_args(kind)[0])
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise LsrError(f"There is no {name} {value!r}. Choose one of {', '.join(get_args(kind))}.")
        return value
    if get_origin(kind) is tuple:
        if isinstance(value, list | tuple) and len(value) == 2:
            return tuple(_checked(name, part, get_args(kind)[0]) for part in value)
    elif kind is bool:
        if isinstance(value, bool):
            return value
    elif kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not -1e300 < cast(float, value) < 1e300:
            raise LsrError(f"The setting {name} is infinite or not a number. Give a finite value.")
        if kind is float or value == math.floor(value):
            return kind(value)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "a path"}.get(kind, "two numbers")
    raise LsrError(f"The setting {name} is {value!r}. Give {wanted}.")
