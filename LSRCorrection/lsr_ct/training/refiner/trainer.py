"""Adapt the prior to metal, and train the refiner on its output. A stopped run resumes where it was."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ...errors import LsrError
from ...io.outputs import atomic_path
from ...metal.reconstruction import Reconstructor, body_outline
from ...metal.refiner import Refiner, save_refiner
from ...metal.search import PriorSearch
from ...metal.trace import virtual_rays
from ...prior.adapter import Adapter
from ...prior.model_file import load_model
from ...prior.prior import Prior
from ...record import Progress
from ...settings import Settings
from ...tomo.backends import Backend
from ...tomo.geometry import Grid
from ..checkpoint import check_checkpoint, restore_checkpoint, save_checkpoint
from ..muon import Muon
from ..scans import find_patients, fingerprint
from . import adaptation, losses
from .adaptation import Adaptation, CanvasExample
from .anatomy import read_slices
from .examples import Example
from .scans import ScanSimulator, SimulatedScan

SCANS_PER_GRID = 16
WARM_UP_STEPS = 100
DECAY_SHARE = 0.7  # of the steps, over which the rate falls to zero
RIVALS = 5  # of `Batch.draw`, during those steps; most patches away from the metal are easy by then
REPORT_STEPS = 100
CPU = Backend(torch.device("cpu"))  # makes the examples

Bar = Callable[[str], AbstractContextManager[Progress]]
Prepare = Callable[[SimulatedScan, np.random.Generator], Example | CanvasExample]
Losses = Callable[[int, np.random.Generator], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class RefinerRecipe:
    """The defaults made the bundled weights.

    Attributes:
        examples: Slices to simulate for the prior, and as many others for the refiner. A pair takes 5 MB on disk.
        steps: Of the refiner. The prior's are dearer, so it takes `adapter_steps`.
        batch: Patches in a step of the refiner, of which two may be twins.
        rate: The highest learning rate.
    """

    examples: int = 3072
    steps: int = 32000
    batch: int = 8
    rate: float = 1.5e-3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.examples < 1 or self.steps < 1 or self.batch < 3 or not 0 < self.rate < 1 or self.seed < 0:
            raise LsrError("The refiner needs examples, steps, a batch of 3 or more, a rate below 1 and a seed from 0.")

    @property
    def adapter_steps(self) -> int:
        return max(self.steps // 4, 1)


@dataclass(frozen=True)
class RefinerTraining:
    """One run on the clean scans in `scans/REGION/PATIENT`. Its examples and checkpoints lie beside `output`."""

    scans: Path
    output: Path
    recipe: RefinerRecipe
    device: torch.device
    say: Callable[[str], None]
    bar: Bar
    restart: bool = False
    checkpoint_seconds: float = 60

    @property
    def work(self) -> Path:
        return self.output.with_name(f"{self.output.stem}-training")

    def run(self) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        adapter = self.adapt_prior()
        refiner = self.train_refiner(self.refiner_examples(adapter))
        refiner.adapter = adapter
        save_refiner(refiner, self.output, dataclasses.asdict(self.recipe))
        self.say(f"Wrote {self.output}. The folder {self.work} can now be deleted.")

    def adapt_prior(self) -> Adapter:
        network, sha256 = load_model()

        def on_grid(grid: Grid) -> Prepare:
            projector = CPU.projector(grid, virtual_rays(grid))
            return lambda scan, random: CanvasExample.of(scan, projector, network.architecture, random)

        files = self._example_files("prior", range(self.recipe.examples), on_grid)
        examples = [CanvasExample(**load_file(file)) for file in files]
        torch.manual_seed(self.recipe.seed)
        adapter = Adapter.untrained(network, sha256, adaptation.RANK).to(self.device)
        network.to(self.device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
        adapter.attach_to(network)
        losses_of = Adaptation(network, examples, self.device).losses
        self._fit("prior", adapter, self.recipe.adapter_steps, lambda _, random: losses_of(random), adaptation.WEIGHTS)
        adapter.scale(adaptation.KEPT_SHARE)
        return adapter.cpu()

    def refiner_examples(self, adapter: Adapter) -> list[Example]:
        """Their scans are not those that the prior has learned from."""
        prior = Prior(None, CPU.device, adapter)

        def on_grid(grid: Grid) -> Prepare:
            reconstructor = Reconstructor(CPU, CPU.projector(grid, virtual_rays(grid)))

            def prepare(scan: SimulatedScan, random: np.random.Generator) -> Example:
                body = body_outline(scan.slices.scan[:1])
                search = PriorSearch(prior, Settings(), CPU, grid, body, scan.slices.mask[0].numpy())
                estimates, _ = reconstructor.estimates(scan.slices, search, [0, 2][: len(scan.truth)])
                return Example.of(scan, estimates, random)

            return prepare

        first = SCANS_PER_GRID * math.ceil(self.recipe.examples / SCANS_PER_GRID)
        # These examples hold the adapted prior's images, so a run with another adapter must not find them.
        adapted_by = f"-{self.recipe.examples}-{self.recipe.adapter_steps}-{self.recipe.rate}"
        files = self._example_files("refiner", range(first, first + self.recipe.examples), on_grid, adapted_by)
        return [Example(**load_file(file)) for file in files]

    def train_refiner(self, examples: list[Example]) -> Refiner:
        if all(len(example.planes) == 1 for example in examples):
            raise LsrError("No example has a twin with lesions, which training needs. Make more examples.")
        torch.manual_seed(self.recipe.seed)
        refiner = Refiner().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        def losses_at(step: int, random: np.random.Generator) -> dict[str, Tensor]:
            rivals = RIVALS * (step > (1 - DECAY_SHARE) * self.recipe.steps)
            batch = losses.Batch.draw(examples, self.recipe.batch, random, rivals)
            return losses.losses(refiner, batch.to(self.device))

        self._fit("refiner", refiner, self.recipe.steps, losses_at, losses.WEIGHTS)
        return refiner

    @cached_property
    def _scans_sha256(self) -> str:
        return fingerprint(self.scans, find_patients(self.scans))

    def _example_files(
        self, name: str, numbers: range, on_grid: Callable[[Grid], Prepare], suffix: str = ""
    ) -> list[Path]:
        """Make the examples that are not there yet. Each simulated scan depends on the seed and its number alone."""
        seed = self.recipe.seed
        folder = self.work / f"examples-{name}-{self._scans_sha256[:8]}-{seed}{suffix}"
        folder.mkdir(exist_ok=True)
        files = {number: folder / f"{number:05d}.safetensors" for number in numbers}
        missing = [number for number, file in files.items() if not file.exists()]
        slices = read_slices(self.scans, find_patients(self.scans)) if missing else []
        with self.bar(f"{name}'s examples") as progress, torch.no_grad():
            for group, members in itertools.groupby(missing, lambda number: number // SCANS_PER_GRID):
                # The refiner sees real noise too, and the prior's canvas is too coarse to show any.
                bend = name == "prior" or group % 2 == 0
                simulator = ScanSimulator(slices, bend, np.random.default_rng([seed, 4, group]))
                prepare = on_grid(simulator.grid)
                for number in members:
                    scan = simulator.scan(np.random.default_rng([seed, 5, number]))
                    example = prepare(scan, np.random.default_rng([seed, 6, number]))
                    with atomic_path(files[number]) as partial:
                        partial.write_bytes(save(vars(example)))
                    progress(numbers.index(number) + 1, len(numbers))
        return list(files.values())

    def _fit(self, name: str, network: nn.Module, steps: int, losses_at: Losses, weights: Mapping[str, float]) -> None:
        """Minimise the weighted sum of the losses."""
        optimiser = Muon(network, momentum=0.93, weight_decay=0.05, adam_share=0.5)
        state = network.state_dict() | optimiser.state()
        checkpoint = self.work / f"{name}-checkpoint.safetensors"
        run = dataclasses.asdict(self.recipe) | {"scans": self._scans_sha256}
        first = 0
        history: list[dict[str, float]] = []
        if checkpoint.exists() and not self.restart:
            first, history = check_checkpoint(checkpoint, run)
            restore_checkpoint(checkpoint, state)
            self.say(f"Resuming the {name} at step {first}.")

        recent: defaultdict[str, list[float]] = defaultdict(list)
        saved = time.monotonic()
        with self.bar(name) as progress:
            for step in range(first, steps):
                terms = losses_at(step, np.random.default_rng([self.recipe.seed, 1, step]))
                network.zero_grad()
                torch.stack([weights[key] * term for key, term in terms.items()]).sum().backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                schedule = min((step + 1) / WARM_UP_STEPS, 1, (1 - step / steps) / DECAY_SHARE)
                optimiser.step(self.recipe.rate * schedule)

                is_last = step + 1 == steps
                for key, term in terms.items():
                    recent[key].append(term.item())
                if (step + 1) % REPORT_STEPS == 0 or is_last:
                    history.append({"step": step + 1} | {key: fmean(values) for key, values in recent.items()})
                    self.say(", ".join(f"{key} {value:.5g}" for key, value in history[-1].items()))
                    recent.clear()
                if time.monotonic() - saved >= self.checkpoint_seconds or is_last:
                    save_checkpoint(checkpoint, state, run, step + 1, history)
                    saved = time.monotonic()
                progress(step + 1, steps)
