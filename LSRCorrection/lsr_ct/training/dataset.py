"""The clean slices of all patients in one file on disk, and the batches that are drawn from them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from ..io.find import Source
from ..io.outputs import atomic_path
from ..record import Progress
from ..simulation.scanner import Pose, place
from ..tomo.geometry import Grid
from ..tomo.units import attenuation, hounsfield
from .augmentation import Augmentation, reseed
from .damage import MIX, Damager, Examples
from .optimiser import Process
from .recipes import Recipe
from .scans import TISSUE_HU, Screening

STORE_VERSION = 1
SMALL_CM2 = 300.0  # a head's cross section lies below this, and a torso's above
MIRROR_LAG = 16  # steps after which a batch returns mirrored
VALIDATION_SLICES = 48
SPLIT, ORDER, DAMAGE, VALIDATION, LATENTS = range(5)
"""Keys that keep the random streams apart."""


class SliceStore:
    """Slices on disk, resampled to a network's canvas.

    Attributes:
        hu: `[slice, row, column]`, int16, mapped and not loaded.
        patients: The names of the patients who have slices here.
        patient_of: Each slice's index into them.
        small: For each slice, whether it shows a head, a neck or limbs.
        odds: How often to draw each, so that long scans and torsos do not crowd the rest out.
        notes: Sentences on what was left out.
    """

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.patients: list[str] = list(index["counts"])
        self.patient_of = np.repeat(np.arange(len(self.patients)), list(index["counts"].values()))
        self.small = np.array(index["small"], bool)
        self.odds = (1 + self.small) / np.sqrt(np.bincount(self.patient_of)[self.patient_of])
        self.notes: list[str] = index["notes"]
        self.hu = np.memmap(folder / "slices.raw", np.int16, "r", shape=(len(self.small), index["size"], index["size"]))


def open_store(
    folder: Path,
    patients: Mapping[str, Sequence[Source]],
    fingerprint: str,
    canvas: Grid,
    process: Process,
    progress: Progress,
) -> SliceStore:
    """The store in a folder, built first unless an interrupted run left the same one there."""
    key = f"{STORE_VERSION} {fingerprint} {canvas.shape[0]} {canvas.pixel_mm[0]}"
    stamp = folder / "key.txt"
    for builds in (process.is_main, process.local_rank == 0):  # Other machines may or may not share the first's disk.
        if builds and not (stamp.exists() and stamp.read_text() == key):
            with atomic_path(folder) as partial:
                partial.mkdir()
                build_store(partial, patients, canvas, progress)
                (partial / stamp.name).write_text(key)
        process.barrier()
    return SliceStore(folder)


def build_store(folder: Path, patients: Mapping[str, Sequence[Source]], canvas: Grid, progress: Progress) -> None:
    """Write the patients' clean slices into a folder, for `SliceStore` to open."""
    scans = [(name, scan) for name, own in patients.items() for scan in own]
    screening = Screening()
    small = []
    counts: dict[str, int] = {}
    with (folder / "slices.raw").open("wb") as file:
        for done, (name, scan) in enumerate(scans, 1):
            if found := screening.read(scan):
                stack, clean = found
                counts[name] = counts.get(name, 0) + len(clean)
                for start in range(0, len(clean), 16):
                    images = place(stack.hu(clean[start : start + 16]), stack.grid, canvas, Pose(), stack.roll).numpy()
                    hu = np.rint(hounsfield(images.clip(0, 30))).astype(np.int16)
                    file.write(hu.tobytes())
                    small += [is_small(one, canvas.pixel_mm[0]) for one in hu]
            progress(done, len(scans))
    screening.require_some()
    index = {"size": canvas.shape[0], "counts": counts, "small": small, "notes": screening.notes()}
    (folder / "index.json").write_text(json.dumps(index))


def is_small(hu: np.ndarray, pixel_mm: float) -> bool:
    """Whether no connected part of the body is as large as a torso."""
    labels, _ = ndimage.label(ndimage.binary_fill_holes(hu > TISSUE_HU))
    return bool(np.bincount(labels.ravel())[1:].max(initial=0) * pixel_mm**2 < 100 * SMALL_CM2)


def hold_out(patients: int, share: float, seed: int) -> np.ndarray:
    """Which patients validate: at least one if the share is above zero, but never all."""
    count = min(max(round(share * patients), share > 0), patients - 1)
    return np.sort(np.random.default_rng([seed, SPLIT]).permutation(patients)[:count])


class Batches:
    """This process's part of each batch. It depends on the seed, the step and the world size, and on nothing before.

    Attributes:
        held_out: The numbers of the patients who are not trained on.
        training: The store's indices of everyone else's slices.
    """

    def __init__(self, store: SliceStore, recipe: Recipe, process: Process) -> None:
        self._store = store
        self._recipe = recipe
        self._process = process
        self._damager = Damager(recipe.canvas, recipe.metal_physics, process.device)
        self.held_out = hold_out(len(store.patients), recipe.held_out, recipe.seed)
        held = np.isin(store.patient_of, self.held_out)
        self.training = np.flatnonzero(~held)
        self._validation = np.flatnonzero(held)
        self._to_mirror: dict[int, Examples] = {}

    def at(self, step: int) -> Examples:
        """The examples of a step, counted from 0. Damage is costly, so an augmented batch returns once, mirrored."""
        if not self._recipe.augment:
            return self._draw(step)
        rounds, within = divmod(step, 2 * MIRROR_LAG)
        draw = rounds * MIRROR_LAG + within % MIRROR_LAG
        if within < MIRROR_LAG:
            self._to_mirror[draw] = self._draw(draw)
            return self._to_mirror[draw]
        return (self._to_mirror.pop(draw, None) or self._draw(draw)).mirrored()

    def validation(self) -> Examples:
        """Fixed examples from the held-out patients, or from the others if there are none."""
        pool = self._validation if len(self._validation) else self.training
        chosen = np.resize(np.random.default_rng([self._recipe.seed, VALIDATION]).permutation(pool), VALIDATION_SLICES)
        reseed(self._recipe.seed, VALIDATION)
        return self._damaged(self._images(chosen), np.arange(VALIDATION_SLICES))

    def _draw(self, draw: int) -> Examples:
        recipe, process = self._recipe, self._process
        places = draw * recipe.batch + np.arange(process.rank, recipe.batch, process.world_size)  # in the whole run
        reseed(recipe.seed, DAMAGE, draw, process.rank)
        if recipe.augment:
            odds = self._store.odds[self.training]
            random = np.random.default_rng([recipe.seed, ORDER, draw])
            chosen = random.choice(self.training, recipe.batch, p=odds / odds.sum())[places % recipe.batch]
            small = torch.from_numpy(self._store.small[chosen]).to(process.device)
            images = Augmentation.draw(small).apply(self._images(chosen))
        else:  # in epochs, each of which shows every slice once
            epochs, within = np.divmod(places, len(self.training))
            orders = {e: np.random.default_rng([recipe.seed, ORDER, e]).permutation(self.training) for e in set(epochs)}
            images = self._images(np.array([orders[e][i] for e, i in zip(epochs, within, strict=True)]))
        return self._damaged(images, places)

    def _images(self, indices: np.ndarray) -> torch.Tensor:
        return attenuation(torch.from_numpy(self._store.hu[indices]).to(self._process.device)).clamp(min=0)

    def _damaged(self, images: torch.Tensor, places: np.ndarray) -> Examples:
        kinds = [MIX[place % len(MIX)] if self._recipe.architecture.reads_damage else 0 for place in places]
        return self._damager.damage(images, kinds)
