"""A whole run: read the scans, resume or begin, learn, validate, and write the model."""

from __future__ import annotations

import dataclasses
import math
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..errors import LsrError
from ..io.outputs import PARTIAL_PREFIX, atomic_path
from ..prior.model_file import load_model, save_model
from ..prior.network import Network
from ..record import VERSION, Progress, silent
from .batches import LATENTS, Batches
from .chance import reseed
from .checkpoint import check_checkpoint, restore_checkpoint, save_checkpoint
from .learner import Learner, diverged
from .monitor import Monitor
from .recipes import Recipe
from .scans import find_patients, fingerprint
from .store import SliceStore, open_store
from .team import Team

VALIDATIONS, FEWEST_STEPS_BETWEEN = 20, 25
RUNAWAY = 10.0  # a validation error this many times the first one ends the run
WORSE = 1.5  # a last one this many times the first makes no model

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Run:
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


def train(
    run: Run, team: Team, say: Say = print, bar: Callable[[str], AbstractContextManager[Progress]] = no_bar
) -> None:
    """Train, or resume from the run's checkpoint. Every process of the team calls this.

    Args:
        say: Takes the leader's sentences for the user.
        bar: Opens a progress report with a label, for each of the run's phases.
    """
    recipe, checkpoint = run.recipe, run.folder / "checkpoint.safetensors"
    bar = bar if team.leads else no_bar
    if recipe.batch < team.size:
        raise LsrError(f"A batch of {recipe.batch} cannot be shared by {team.size} processes. Give a larger --batch.")
    network, start_hash = _first_network(run)
    patients = find_patients(run.scans)
    settings = dataclasses.asdict(recipe)
    scans = fingerprint(run.scans, patients)
    identity = settings | {"steps": None, "scans": scans, "starting model": start_hash}
    resumes = team.leads and checkpoint.exists() and not run.restart
    done, history = check_checkpoint(checkpoint, identity) if resumes else (0, [])

    for left_by_a_kill in run.folder.glob(f"{PARTIAL_PREFIX}*") if team.local_rank == 0 else ():
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    team.wait()
    with bar("Reading scans") as progress:
        store = open_store(run.folder / "slices", patients, scans, recipe.architecture, team, progress)
    batches = Batches(store, recipe, team)
    total = recipe.total_steps(len(batches.training))
    if done > total:
        raise LsrError(f"The checkpoint is at step {done}, past {total}. Give more --steps, or pass --restart.")
    learner = Learner(network, recipe, team, run.compiled)
    if resumes:
        restore_checkpoint(checkpoint, learner.state())
    position = torch.tensor([done])
    team.follow_leader([position, *learner.state().values()])
    done = int(position)

    monitor = Monitor(run.folder, *batches.validation(), history) if team.leads else None
    if monitor:
        _describe(run, store, batches, say)
        processes = f"{team.size} processes" if team.size > 1 else "one process"
        say(f"{'Resuming' if resumes else 'Starting'} at step {done} of {total}, in {processes} on {team.device.type}.")
        if not resumes:
            say(_line(monitor.validate(learner.average, 0, math.nan)))

    interval, losses, saved = max(total // VALIDATIONS, FEWEST_STEPS_BETWEEN), [], time.monotonic()
    torch.backends.cudnn.benchmark = True
    with bar("Training") as progress:
        for step in range(done + 1, total + 1):
            examples, kinds = batches.at(step - 1)
            reseed(recipe.seed, LATENTS, step, team.rank)
            losses.append(learner.update(examples, kinds, step - 1, total))
            if monitor and (step % interval == 0 or step == total):
                row = monitor.validate(learner.average, step, float(torch.tensor(losses).nanmean()))
                losses.clear()
                say(_line(row))
                _judge(row, history[0], WORSE if step == total else RUNAWAY)
            due = step == total or time.monotonic() - saved >= run.checkpoint_seconds
            if monitor and due and not (losses and math.isnan(losses[-1])):
                save_checkpoint(checkpoint, learner.state(), identity, step, history)
                saved = time.monotonic()
            progress(step - done, total - done)

    if monitor:
        facts = {"steps": total, "slices": len(batches.training), "from_sha256": start_hash, "release": VERSION}
        save_model(learner.average, run.model, settings | facts | {"validation": history[-1]})
        say(f"Wrote {run.model}. The curves and sample pictures are in {run.folder}.")
        if history[-1]["all"] > history[0]["all"]:
            say("Its validation error is above the starting model's. Compare the two with `lsr evaluate`.")
    team.wait()
    del store, batches  # Windows removes no file that is still mapped.
    if team.local_rank == 0:
        shutil.rmtree(run.folder / "slices", ignore_errors=True)


def _first_network(run: Run) -> tuple[Network, str | None]:
    if run.start is None:
        reseed(run.recipe.seed)
        return Network(run.recipe.architecture), None
    network, sha256 = load_model(run.start)
    if network.architecture != run.recipe.architecture:
        raise LsrError(f"The model {run.start} does not have the preset's architecture. Leave --preset out.")
    return network, sha256


def _describe(run: Run, store: SliceStore, batches: Batches, say: Say) -> None:
    for note in store.notes:
        say(note)
    held = [store.patients[number] for number in batches.held_out]
    with atomic_path(run.folder / "held-out.txt") as partial:
        partial.write_text("".join(f"{name}\n" for name in held), encoding="utf-8", errors="replace")
    validation = f"{len(held)} held out to validate" if held else "none held out, so validation sees training slices"
    trained = len(np.unique(store.patient_of[batches.training]))
    say(f"Training on {len(batches.training)} slices. Patients: {trained} to train on, {validation}.")


def _line(row: dict[str, float]) -> str:
    errors = ", ".join(f"{name.replace('_', ' ')} {value:.1f}" for name, value in list(row.items())[2:])
    loss = "" if math.isnan(row["loss"]) else f"loss {row['loss']:.4f}; "
    return f"Step {row['step']:.0f}: {loss}error in HU: {errors}"


def _judge(row: dict[str, float], first: dict[str, float], limit: float) -> None:
    if not row["all"] <= limit * first["all"]:
        raise diverged(int(row["step"]), f"the validation error went from {first['all']:.3g} to {row['all']:.3g} HU")
