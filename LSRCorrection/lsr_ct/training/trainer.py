"""The training loop of the priors and the sinogram U-Net: resume or begin, learn, validate, and write the model."""

from __future__ import annotations

import csv
import dataclasses
import math
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..errors import LsrError
from ..io.outputs import PARTIAL_PREFIX, atomic_path
from ..io.pictures import DIFFERENCE_WINDOW, Tile, write_sheet
from ..prior.network import Architecture
from ..record import VERSION, Progress, silent
from ..simulation.scanner import as_hu
from .augmentation import reseed
from .checkpoint import check_checkpoint, read_checkpoint, restore_checkpoint, save_checkpoint
from .damage import KINDS, Examples
from .dataset import LATENTS, Batches, SliceStore, open_store
from .objectives import errors_hu, make_objective
from .optimiser import Optimiser, Process, diverged
from .recipes import Recipe
from .scans import find_patients, fingerprint

VALIDATIONS = 20  # in a run
FEWEST_STEPS_BETWEEN = 25
RUNAWAY = 10.0  # a validation error this many times the first one ends the run
WORSE = 1.5  # a last one this many times the first makes no model

Say = Callable[[str], None]
Bar = Callable[[str], AbstractContextManager[Progress]]
History = list[dict[str, float]]
"""For each validation: the `step`, the mean training `loss` since the last one, and the errors in HU."""


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What to train, and where.

    Attributes:
        scans: A folder with a sub-folder of clean scans for each patient.
        model: The model file to write, once the run has ended well.
        start: A model file whose weights the run begins with.
        restart: Ignore a checkpoint, and replace it.
        compiled: Use `torch.compile`.
    """

    scans: Path
    model: Path
    recipe: Recipe
    start: Path | None = None
    restart: bool = False
    checkpoint_seconds: float = 60.0
    compiled: bool = False

    @property
    def folder(self) -> Path:
        """Where the checkpoint, the curves and the resampled slices go."""
        return self.model.with_name(f"{self.model.stem}-training")


def no_bar(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(silent)


def train(job: TrainingJob, process: Process, say: Say = print, bar: Bar = no_bar) -> None:
    """Train, or resume from the job's checkpoint. Every process of the group calls this.

    Args:
        say: Takes the main process's sentences for the user.
        bar: Opens a progress report with a label, for each of the run's phases.
    """
    if job.recipe.batch < process.world_size:
        raise LsrError(
            f"A batch of {job.recipe.batch} cannot be shared by {process.world_size} processes. Give a larger --batch."
        )
    if not process.is_main:
        bar = no_bar
    checkpoint = job.folder / "checkpoint.safetensors"
    resumes = process.is_main and checkpoint.exists() and not job.restart
    recipe = _recipe_as_begun(job.recipe, checkpoint if resumes else None, process)
    reseed(recipe.seed)
    objective, start_sha256 = make_objective(recipe, job.start, process.device)
    if objective.network.architecture != recipe.architecture:
        raise LsrError(f"The model {job.start} does not have the preset's architecture. Leave --preset out.")
    patients = find_patients(job.scans)
    scans = fingerprint(job.scans, patients)
    identity = dataclasses.asdict(recipe) | {"steps": None, "scans": scans, "starting model": start_sha256}
    done, history = check_checkpoint(checkpoint, identity) if resumes else (0, [])
    done = int(process.all_reduce(torch.tensor(done, device=process.device)))

    for left_by_a_kill in job.folder.glob(f"{PARTIAL_PREFIX}*") if process.local_rank == 0 else ():
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    process.barrier()
    with bar("Reading scans") as progress:
        store = open_store(job.folder / "slices", patients, scans, recipe.canvas, process, progress)
    batches = Batches(store, recipe, process)
    total = recipe.total_steps(len(batches.training))
    if done > total:
        raise LsrError(f"The checkpoint is at step {done}, past {total}. Give more --steps, or pass --restart.")
    optimiser = Optimiser(objective, process, done, total, job.compiled)
    if resumes:
        restore_checkpoint(checkpoint, optimiser.state())
    process.broadcast(optimiser.state().values())

    def validate(step: int, loss: float) -> None:
        examples, estimates = objective.estimate(optimiser.average, validation)
        history.append({"step": step, "loss": loss, **errors_hu(estimates, examples)})
        _write_curves(history, job.folder)
        if step:
            _draw_samples(examples, estimates.nan_to_num(), job.folder)
        say(_line(history[-1]))

    if process.is_main:
        validation = batches.validation()
        _describe(job, store, batches, say)
        workers = f"{process.world_size} processes" if process.world_size > 1 else "one process"
        verb = "Resuming" if resumes else "Starting"
        say(f"{verb} at step {done} of {total}, in {workers} on {process.device.type}.")
        if not resumes:
            validate(0, math.nan)

    interval = max(total // VALIDATIONS, FEWEST_STEPS_BETWEEN)
    losses = []
    saved = time.monotonic()
    torch.backends.cudnn.benchmark = True
    with bar("Training") as progress:
        for step in range(done + 1, total + 1):
            examples = batches.at(step - 1)
            reseed(recipe.seed, LATENTS, step, process.rank)
            loss = optimiser.step(examples, step)
            losses.append(loss)
            if process.is_main and (step % interval == 0 or step == total):
                validate(step, float(torch.tensor(losses).nanmean()))
                losses.clear()
                _check_for_divergence(history, WORSE if step == total else RUNAWAY)
            is_due = time.monotonic() - saved >= job.checkpoint_seconds and not math.isnan(loss)
            if process.is_main and (is_due or step == total):
                save_checkpoint(checkpoint, optimiser.state(), identity, step, history)
                saved = time.monotonic()
            progress(step - done, total - done)

    if process.is_main:
        facts = {"steps": total, "slices": len(batches.training), "from_sha256": start_sha256, "release": VERSION}
        objective.save(optimiser.average, job.model, dataclasses.asdict(recipe) | facts | {"validation": history[-1]})
        say(f"Wrote {job.model}. The curves and sample pictures are in {job.folder}.")
        if history[-1]["all"] > history[0]["all"]:
            say("Its validation error is above the starting model's. Compare the two with `lsr evaluate`.")
    process.barrier()
    del store, batches  # Windows removes no file that is still mapped.
    if process.local_rank == 0:
        shutil.rmtree(job.folder / "slices", ignore_errors=True)


def _recipe_as_begun(recipe: Recipe, checkpoint: Path | None, process: Process) -> Recipe:
    """A run of the `paper` preset that release 0.1.0 began goes on with the blocks that it has."""
    architecture = recipe.architecture
    if not (isinstance(architecture, Architecture) and architecture.widen_in_blocks):
        return recipe
    stored = read_checkpoint(checkpoint)[0].get("architecture", {}) if checkpoint else {}
    if not process.all_reduce(torch.tensor(int(stored.get("widen_in_blocks") is False), device=process.device)):
        return recipe
    return dataclasses.replace(recipe, architecture=dataclasses.replace(architecture, widen_in_blocks=False))


def _describe(job: TrainingJob, store: SliceStore, batches: Batches, say: Say) -> None:
    for note in store.notes:
        say(note)
    held = [store.patients[number] for number in batches.held_out]
    with atomic_path(job.folder / "held-out.txt") as partial:
        partial.write_text("".join(f"{name}\n" for name in held), encoding="utf-8", errors="replace")
    validation = f"{len(held)} held out to validate" if held else "none held out, so validation sees training slices"
    trained = len(store.patients) - len(held)
    say(f"Training on {len(batches.training)} slices. Patients: {trained} to train on, {validation}.")


def _line(row: dict[str, float]) -> str:
    errors = ", ".join(f"{name.replace('_', ' ')} {value:.1f}" for name, value in list(row.items())[2:])
    loss = "" if math.isnan(row["loss"]) else f"loss {row['loss']:.4f}; "
    return f"Step {row['step']:.0f}: {loss}error in HU: {errors}"


def _check_for_divergence(history: History, limit: float) -> None:
    first, last = history[0]["all"], history[-1]["all"]
    if not last <= limit * first:
        raise diverged(int(history[-1]["step"]), f"the validation error went from {first:.3g} to {last:.3g} HU")


def _write_curves(history: History, folder: Path) -> None:
    """`curves.csv` and, once there is a loss, `curves.png`."""
    with atomic_path(folder / "curves.csv") as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(history[-1]))
        writer.writeheader()
        writer.writerows({name: "" if math.isnan(v) else f"{v:.7g}" for name, v in row.items()} for row in history)
    if len(history) == 1:
        return
    figure = Figure((10, 4), layout="constrained")
    training, validation = figure.subplots(1, 2)
    steps = [row["step"] for row in history]
    for name in list(history[-1])[1:]:
        axes = training if name == "loss" else validation
        axes.semilogy(steps, [row[name] for row in history], ".-", label=name.replace("_", " "))
    training.set(xlabel="Step", title="Training loss")
    validation.set(xlabel="Step", title="Validation: mean absolute error (HU)")
    validation.legend()
    with atomic_path(folder / "curves.png") as partial:
        figure.savefig(partial)


def _draw_samples(examples: Examples, estimates: Tensor, folder: Path) -> None:
    """`samples.png`: a row for each kind of damage, or three rows of the only kind."""
    kinds = examples.kind.flatten().tolist()
    firsts = [kinds.index(kind) for kind in sorted(set(kinds))]
    rows = []
    for index in firsts if len(firsts) > 1 else range(3):
        raw, estimate, truth = (as_hu(images[index]) for images in (examples.raw, estimates, examples.target))
        error = Tile(estimate - truth, "Error", DIFFERENCE_WINDOW)
        given = Tile(raw, f"Input: {KINDS[kinds[index]]}")
        rows.append([given, Tile(estimate, "Estimate"), Tile(truth, "Truth"), error])
    write_sheet(rows, folder / "samples.png", 256)
