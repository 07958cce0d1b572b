"""The experiments and methods that can be compared. Free of torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ..errors import LsrError
from ..settings import METAL_METHODS, TRUNCATION_METHODS, Settings

PAPER_RADIUS_MM = 75.0
METHODS = {
    "uncorrected": "Uncorrected",
    "water-cylinder": "Water cylinder",
    "adt": "ADT",
    "sinogram-unet": "Sinogram U-Net",
    "linear": "Linear interpolation",
    "nmar": "NMAR",
    "lsr-paper": "LSR as published",
    "lsr": "LSR, default",
}


@dataclass(frozen=True)
class Experiment:
    """One kind of damage.

    Attributes:
        fom_radius_mm: The radius to which the scan is truncated; `None` for a scan with metal.
        from_volume: The methods get the finished volume, and not the sinogram.
    """

    title: str
    fom_radius_mm: float | None = None
    from_volume: bool = False
    shifted: bool = False
    enlarged: bool = False

    def takes(self, method: str) -> bool:
        if self.fom_radius_mm and self.from_volume:  # The other methods continue measured rays, and a volume has none.
            return method in ("uncorrected", "lsr")
        own = ("sinogram-unet", *TRUNCATION_METHODS) if self.fom_radius_mm else METAL_METHODS
        return method in ("uncorrected", "lsr-paper", *own)


EXPERIMENTS = {
    "truncation": Experiment("Truncation to a 150 mm field, from the sinogram", PAPER_RADIUS_MM),
    "shifted": Experiment(
        "The same with the patient shifted by 25 to 50 mm along each axis", PAPER_RADIUS_MM, shifted=True
    ),
    "enlarged": Experiment("The same with the patient enlarged by 1.1 to 1.2", PAPER_RADIUS_MM, enlarged=True),
    "truncation-volume": Experiment("Truncation to a 250 mm field, from the finished volume", 125, from_volume=True),
    "metal": Experiment("Metal, from the sinogram"),
    "metal-volume": Experiment("Metal, from the finished volume", from_volume=True),
}
STUDIES = ("search", "latents")
"""Pictures of the prior itself: its search step by step, and how its latents change along the patient."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to evaluate.

    Attributes:
        slices: The most slices to take from the folder.
        size: Pixels across the 500 mm field. Views and bins scale with it, from the paper's at 512.
        settings: The model, refiner, device, projector, steps and seed that every method gets.
        unet: A file from `lsr train --preset sinogram-unet`. Without one, that method is left out.
    """

    experiments: tuple[str, ...] = (*EXPERIMENTS, *STUDIES)
    methods: tuple[str, ...] = tuple(METHODS)
    slices: int = 12
    size: int = 512
    settings: Settings = dataclasses.field(default_factory=Settings)
    unet: str | None = None

    def __post_init__(self) -> None:
        if unknown := {*self.experiments} - {*EXPERIMENTS, *STUDIES} or {*self.methods} - {*METHODS}:
            raise LsrError(f"There is no experiment or method {min(unknown)!r}. See `lsr evaluate --help`.")
        if self.slices < 1 or self.size < 64:
            raise LsrError("Too few slices or pixels are asked for. Give at least 1 slice and a size of 64.")
        if not self.trials and not {*self.experiments} & {*STUDIES}:
            raise LsrError("None of these methods applies to these experiments. Choose others.")

    @property
    def trials(self) -> dict[str, list[str]]:
        """For each chosen experiment, the chosen methods that apply to it."""
        chosen = {name: experiment for name, experiment in EXPERIMENTS.items() if name in self.experiments}
        methods = [name for name in METHODS if name in self.methods and (self.unet or name != "sinogram-unet")]
        trials = {name: list(filter(experiment.takes, methods)) for name, experiment in chosen.items()}
        return {name: methods for name, methods in trials.items() if methods}

    def settings_for(self, method: str) -> Settings:
        if method == "lsr-paper":
            return dataclasses.replace(self.settings, method="lsr", recipe="paper")
        return dataclasses.replace(self.settings, method=method, recipe="default")  # type: ignore[arg-type]
