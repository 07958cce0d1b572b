"""The account of one run. It holds nothing that identifies a patient."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

from .errors import LsrError
from .settings import Settings
from .version import VERSION

RECORD_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class SliceRecord:
    """What was done to one slice.

    Attributes:
        index: The slice's place along the scan axis, in storage order.
        task: `metal`, `truncation` or `missing-rays`.
        method: What corrected it. It differs from the settings' method where the prior did not fit.
        misfit_hu: How far the prior's image stays from the trusted data; `None` for a classical method.
        steps: Search steps spent.
    """

    index: int
    task: str
    method: str
    misfit_hu: float | None = None
    steps: int = 0


@dataclass(kw_only=True)
class Record:
    """Settings, software and outcome of a run.

    Attributes:
        found: What the engine chose for itself, under the names of the settings that would override it.
        notes: Sentences for the user, such as that there was no metal.
    """

    settings: Settings
    engine_version: str = VERSION
    model_sha256: str | None = None
    device: str = "cpu"
    seconds: float = 0.0
    found: dict[str, float | list[float]] = field(default_factory=dict)
    slices: list[SliceRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def slices_changed(self) -> int:
        return len({entry.index for entry in self.slices})

    def finish(self, seconds: float) -> None:
        """Note the time taken, and put the slices in order: chains finish them out of order."""
        self.seconds = seconds
        self.slices.sort(key=lambda entry: entry.index)

    def summary(self) -> str:
        """What was done, in a sentence, followed by the notes."""
        count = self.slices_changed
        done = f"Corrected {count} slice{'s' * (count != 1)} on {self.device} in {self.seconds:.1f} s."
        return " ".join([done, *self.notes] if count or not self.notes else self.notes)

    def to_json(self) -> str:
        stored = {"version": RECORD_VERSION, **dataclasses.asdict(self), "settings": self.settings.to_dict()}
        return json.dumps(stored, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Record:
        stored = json.loads(text)
        if stored.pop("version") > RECORD_VERSION:
            raise LsrError("This record was written by a newer release. Update LSR to open it.")
        stored["settings"] = Settings.from_dict(stored["settings"])
        stored["slices"] = [SliceRecord(**entry) for entry in stored["slices"]]
        return cls(**stored)
