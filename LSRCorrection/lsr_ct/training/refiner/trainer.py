"""Make the refiner's examples and train it. A stopped run resumes from its last example or checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save

from ...errors import LsrError
from ...io.outputs import atomic_path
from ...metal.refiner import Refiner, save_refiner
from ...prior.prior import Prior
from ...record import Progress, silent
from ..checkpoint import check_checkpoint, restore_checkpoint, save_checkpoint
from ..muon import Muon
from ..scans import find_patients, fingerprint
from .anatomy import read_slices
from .examples import Example, ExampleMaker
from .losses import WEIGHTS, Batch, losses

EXAMPLES_PER_GRID = 16
WARM_UP_STEPS = 100
DECAY_SHARE = 0.7  # of the steps, over which the rate falls to zero
RIVALS = 5  # of `Batch.draw`, during those steps; most patches away from the metal are easy by then
REPORT_STEPS = 100

Bar = Callable[[str], AbstractContextManager[Progress]]


@dataclass(frozen=True, kw_only=True)
class RefinerRecipe:
    """The defaults made the bundled weights.

    Attributes:
        examples: Slices to simulate. They take about 3 MB each on disk.
        batch: Patches in a step, of which two are twins.
        rate: The highest learning rate.
    """

    examples: int = 2048
    steps: int = 13000
    batch: int = 8
    rate: float = 1.5e-3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.examples < 1 or self.steps < 1 or self.batch < 3 or not 0 < self.rate < 1 or self.seed < 0:
            raise LsrError("The refiner needs examples, steps, a batch of 3 or more, a rate below 1 and a seed from 0.")

    def rate_at(self, step: int) -> float:
        return self.rate * min((step + 1) / WARM_UP_STEPS, 1, (1 - step / self.steps) / DECAY_SHARE)


def train_refiner(
    scans: Path,
    output: Path,
    recipe: RefinerRecipe,
    device: torch.device,
    say: Callable[[str], None],
    bar: Bar,
    *,
    restart: bool = False,
    checkpoint_seconds: float = 60,
) -> None:
    """Train on the clean scans in `scans/REGION/PATIENT`. The examples and the checkpoint lie beside `output`."""
    work = output.with_name(f"{output.stem}-training")
    work.mkdir(parents=True, exist_ok=True)
    data = fingerprint(scans, find_patients(scans))
    with bar("examples") as progress:
        examples = make_examples(scans, work / f"examples-{data[:8]}-{recipe.seed}", recipe, progress)
    if all(len(example.planes) == 1 for example in examples):
        raise LsrError("No example has a twin with lesions, which training needs. Make more examples.")

    torch.manual_seed(recipe.seed)
    refiner = Refiner().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Muon(refiner, momentum=0.93, weight_decay=0.05, adam_share=0.5)
    state = refiner.state_dict() | optimiser.state()
    checkpoint, run = work / "refiner-checkpoint.safetensors", dataclasses.asdict(recipe) | {"scans": data}
    first = 0
    history: list[dict[str, float]] = []
    if checkpoint.exists() and not restart:
        first, history = check_checkpoint(checkpoint, run)
        restore_checkpoint(checkpoint, state)
        say(f"Resuming at step {first}.")

    sums: Counter[str] = Counter()
    saved = time.monotonic()
    with bar("training") as progress:
        for step in range(first, recipe.steps):
            rivals = RIVALS * (step > (1 - DECAY_SHARE) * recipe.steps)
            batch = Batch.draw(examples, recipe.batch, np.random.default_rng([recipe.seed, 1, step]), rivals)
            terms = losses(refiner, batch.to(device))
            refiner.zero_grad()
            torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum().backward()
            torch.nn.utils.clip_grad_norm_(refiner.parameters(), 1.0)
            optimiser.step(recipe.rate_at(step))

            sums.update({"steps": 1} | {name: term.item() for name, term in terms.items()})
            if (step + 1) % REPORT_STEPS == 0 or step + 1 == recipe.steps:
                history.append({"step": step + 1} | {name: sums[name] / sums["steps"] for name in terms})
                say(", ".join(f"{name} {value:.5g}" for name, value in history[-1].items()))
                sums.clear()
            if time.monotonic() - saved >= checkpoint_seconds:
                save_checkpoint(checkpoint, state, run, step + 1, history)
                saved = time.monotonic()
            progress(step + 1, recipe.steps)
    save_refiner(refiner, output, dataclasses.asdict(recipe))
    say(f"Wrote {output}. The folder {work} can now be deleted.")


def make_examples(scans: Path, folder: Path, recipe: RefinerRecipe, progress: Progress = silent) -> list[Example]:
    """The examples, mapped from their files. Each depends on the seed and its number alone."""
    folder.mkdir(exist_ok=True)
    files = [folder / f"{number:05d}.safetensors" for number in range(recipe.examples)]
    if missing := [number for number, file in enumerate(files) if not file.exists()]:
        slices = read_slices(scans, find_patients(scans))
        prior = Prior(None, torch.device("cpu"))
        for group, numbers in itertools.groupby(missing, lambda number: number // EXAMPLES_PER_GRID):
            maker = ExampleMaker(prior, slices, np.random.default_rng([recipe.seed, 2, group]))
            for number in numbers:
                example = maker.make(np.random.default_rng([recipe.seed, 3, number]))
                with atomic_path(files[number]) as partial:
                    partial.write_bytes(save(vars(example)))
                progress(number + 1, len(files))
    return [Example(**load_file(file)) for file in files]
