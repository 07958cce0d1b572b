"""What a correction hands back: its progress, its result and its record. The record identifies no patient."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from .errors import LsrError
from .settings import Method, Settings

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from .volume.volume import Volume

VERSION = "0.1.0"
"""The release number, which the package, the extension and every record share."""
RECORD_VERSION = 2

Task = Literal["metal", "truncation", "missing-rays"]
SliceMethod = Literal[Method, "flatten", "reference"]  # The last two flatten a rim, and copy from an earlier scan.
Reason = Literal["no-streaks", "no-evidence"]
LEFT: dict[Reason, str] = {"no-streaks": "the metal casts no streaks", "no-evidence": "no method can be trusted"}
"""Why a slice with metal may be left as it is."""

Progress = Callable[[int, int], None]
"""Called with (work done, total work). An exception raised in it cancels the job."""
Advance = Callable[[int], None]
"""How a long step reports: with the work that it has just finished, or with 0 to let the job be cancelled."""


def silent(done: int, total: int) -> None:
    """Report to nobody."""


@dataclass(frozen=True, kw_only=True)
class SliceRecord:
    """What was done to one slice.

    Attributes:
        index: The slice's place along the scan axis, in storage order.
        method: What corrected it. It differs from the settings' method where the prior did not fit.
        misfit_hu: How far the prior's image stays from the trusted data; `None` for a classical method.
        steps: Search steps spent.
    """

    index: int
    task: Task
    method: SliceMethod
    misfit_hu: float | None = None
    steps: int = 0


def slice_records(
    indices: list[int],
    task: Task,
    method: SliceMethod,
    misfits_hu: Tensor | None = None,
    steps: list[int] | None = None,
) -> list[SliceRecord]:
    """One for each slice of a batch."""
    misfits = [None] * len(indices) if misfits_hu is None else [round(value, 1) for value in misfits_hu.tolist()]
    return [
        SliceRecord(index=index, task=task, method=method, misfit_hu=misfit, steps=spent)
        for index, misfit, spent in zip(indices, misfits, steps or [0] * len(indices), strict=True)
    ]


@dataclass(kw_only=True)
class Record:
    """Settings, software and outcome of a run.

    Attributes:
        found: What the engine chose for itself, under the names of the settings that would override it.
        slices_left: For each reason of `LEFT` that applied, the slices.
        notes: Sentences for the user, such as that there was no metal.
    """

    settings: Settings
    engine_version: str = VERSION
    model_sha256: str | None = None
    refiner_sha256: str | None = None
    device: str = "cpu"
    seconds: float = 0.0
    found: dict[str, float | list[float]] = field(default_factory=dict)
    slices: list[SliceRecord] = field(default_factory=list)
    slices_left: dict[Reason, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def slices_changed(self) -> int:
        return len({entry.index for entry in self.slices})

    def account_for_metal(self, with_metal: Sequence[int], without_streaks: Sequence[int] = ()) -> None:
        """Say which of the slices with metal were corrected by what, and which were left."""
        methods = {entry.index: entry.method for entry in self.slices if entry.task == "metal"}
        untrusted = set(with_metal) - methods.keys() - set(without_streaks)
        left: dict[Reason, Collection[int]] = {"no-streaks": without_streaks, "no-evidence": untrusted}
        self.slices_left = {reason: sorted(indices) for reason, indices in left.items() if indices}
        source = f"from {self.found['threshold_hu']:.0f} HU" if "threshold_hu" in self.found else "as marked"
        self.notes.append(f"Metal, {source}, lies in {_slices(with_metal)}.")
        if self.settings.method == "lsr" and (classical := [i for i, method in methods.items() if method != "lsr"]):
            self.notes.append(f"The model does not fit {_slices(classical)}, so a classical method took over.")
        self.notes += [f"Left {_slices(where)} unchanged: {LEFT[why]}." for why, where in self.slices_left.items()]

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


def _slices(indices: Sequence[int]) -> str:
    """Indices in words.

    >>> _slices([4]), _slices([15, 0, 1, 2])
    ('slice 4', 'slices 0 to 2, 15')
    """
    runs = [list(run) for _, run in itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0][1]} to {run[-1][1]}" if len(run) > 1 else f"{run[0][1]}" for run in runs]
    return f"slice{'s' * (len(indices) > 1)} {', '.join(spans)}"


@dataclass(frozen=True, kw_only=True)
class Result:
    """A corrected volume and the account of it.

    Attributes:
        volume: The input's grey scale, storage order and spacing. An extended field adds whole voxels around it.
        generated: On the same grid, the percentage (uint8) of each voxel's rays that were generated, not measured.
            It includes what earlier runs generated, and holds `COPIED` where a reference scan gave the value.
        metal: On the same grid, 1 in the implant without its glow; `None` unless metal was looked for.
        record: What was done.
        sinogram: The completed sinogram in the input's units, if one was asked for.
    """

    volume: Volume
    generated: Volume
    record: Record
    metal: Volume | None = None
    sinogram: np.ndarray | None = None
