"""Runs a plan on a folder of clean scans: chooses the slices, runs the trials, and studies the prior itself."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..device import choose_device
from ..errors import LsrError
from ..io.find import Source
from ..io.pictures import Tile
from ..metal.refiner import load_refiner
from ..paper import FIRST_STEPS, NEXT_STEPS, fit_latents, random_latents
from ..prior.prior import Prior
from ..record import Progress, silent
from ..simulation.materials import MU_WATER_PER_MM
from ..simulation.scanner import FIELD_MM, Pose, as_hu, within_field
from ..tomo.backends import make_projector
from ..tomo.geometry import Rays, bounding_box
from ..tomo.projector import Projector
from ..tomo.units import HU_PER_WATER, line_integrals
from ..training.scans import TISSUE_HU, Screening, find_patients
from ..truncation.sinogram_unet import load_unet
from .plan import EXPERIMENTS, METHODS, PAPER_RADIUS_MM, Plan
from .report import Distance, Findings, Row
from .trial import Case, Outcome, Trial

RUN = 3  # slices that are corrected together, so that one can start from the last
PICTURED_CASES = 2
TRUNCATION_WINDOW, METAL_WINDOW, ERROR_WINDOW = (-550.0, 650.0), (-600.0, 700.0), (-150.0, 150.0)  # the paper's, in HU
SHARES_SHOWN = (0, 0.02, 0.06, 0.2, 1), (0, 0.1, 0.33, 0.67, 1)  # of the steps, from a random start and a neighbour
REACH_MM = 60.0  # along the patient, over which slices are compared
MOST_NEIGHBOURS = 12


def evaluate(folder: Path, plan: Plan, progress: Progress = silent) -> Findings:
    """Damage slices of the folder's scans, correct them with each method, and measure the results against the truth."""
    patients = find_patients(folder, loose_files=True)
    device = choose_device(plan.settings.device)
    prior = Prior(plan.settings.model, device)
    findings = Findings(plan, prior.sha256, device.type)
    if "lsr" in plan.methods and {"metal", "metal-volume"} & {*plan.experiments}:
        findings.refiner_sha256 = load_refiner(plan.settings.refiner, device)[1]  # A bad file is found before the work.
    unet = None
    if plan.unet:
        unet, findings.unet_sha256 = load_unet(plan.unet)
        if unet.to(device).architecture.fom_radius_mm != PAPER_RADIUS_MM:
            raise LsrError(f"The U-Net {plan.unet} is for another field. Train one with `--preset sinogram-unet`.")
    screening = Screening()
    notes = Counter[str]()
    done = 0
    total = plan.slices * (sum(map(len, plan.trials.values())) + 1)
    for number, case in enumerate(choose_cases(patients, plan.slices, screening, abs(plan.settings.seed))):
        findings.slices[case.patient] += len(case.indices)
        for name, methods in plan.trials.items():
            trial = Trial(case, number, EXPERIMENTS[name], plan, device)
            outcomes = {}
            for method in methods:
                outcome = outcomes[method] = trial.outcome(method, unet)
                for index, figures in zip(case.indices, outcome.figures, strict=True):
                    findings.rows.append(Row(name, method, case.patient, case.scan, index, figures))
                notes.update(f"{name}, {method}: {note}" for note in outcome.notes)
                progress(done := done + len(case.indices), total)
            if number < PICTURED_CASES:
                findings.pictures.setdefault(name, []).extend(_comparison(trial, outcomes))
        if "latents" in plan.experiments:
            findings.distances += distances_along_patient(case, prior, device)
        if "search" in plan.experiments and number == 0:
            findings.pictures["search"] = search_pictures(case, plan, prior, device)
        progress(done := done + len(case.indices), total)
    screening.require_some()
    findings.notes = screening.notes() + [f"{note} (Cases: {count}.)" for note, count in notes.items()]
    return findings


def choose_cases(
    patients: Mapping[str, Sequence[Source]], slices: int, screening: Screening, seed: int
) -> Iterator[Case]:
    """Cases with at most so many slices in all. Every patient gives one scan before any gives two."""
    names = [str(name) for name in np.random.default_rng(seed).permutation(np.array(list(patients), object))]
    turns = itertools.zip_longest(*([(name, *entry) for entry in enumerate(patients[name], 1)] for name in names))
    queue = [entry for turn in turns for entry in turn if entry]
    for done, (name, number, scan) in enumerate(queue):
        if slices <= 0:
            return
        if not (found := screening.read(scan)):
            continue
        stack, clean = found
        stretches = [range(s[0], s[-1] + 1) for s in np.split(clean, np.flatnonzero(np.diff(clean) > 1) + 1)]
        runs = [
            (stretch[start : start + RUN], stretch) for stretch in stretches for start in range(0, len(stretch), RUN)
        ]
        wanted = min(len(runs), math.ceil(slices / RUN / (len(queue) - done)))
        if len(whole := [entry for entry in runs if len(entry[0]) == RUN]) >= wanted:
            runs = whole
        for run, stretch in (runs[int((part + 0.5) * len(runs) / wanted)] for part in range(wanted)):
            yield Case(name, number, stack, run[:slices], stretch)
            slices -= len(run)


def _comparison(trial: Trial, outcomes: dict[str, Outcome]) -> list[list[Tile]]:
    """The middle slice by each method, and below each its difference from the truth."""
    middle = len(trial.truth) // 2
    truth, window, label = trial.truth[middle], TRUNCATION_WINDOW, "MAE {mae_inside:.0f} / {mae_outside:.0f} HU"
    shown: tuple[slice, ...] = ()
    if not trial.experiment.fom_radius_mm:
        window, label = METAL_WINDOW, "RMSE {rmse:.0f} HU"
        shown = bounding_box(truth > TISSUE_HU, margin=7)
    truth = truth[shown]
    in_field = (trial.grid.distance_mm() < FIELD_MM / 2)[shown]  # In the corners FBP gives no truth.
    images, errors = [Tile(truth, "Truth", window)], [Tile(0 * truth, "", (0, 1))]
    for method, outcome in outcomes.items():
        hu = outcome.hu[middle][shown]
        images.append(Tile(hu, METHODS[method], window))
        errors.append(Tile((hu - truth) * in_field, label.format(**outcome.figures[middle]), ERROR_WINDOW))
    return [images, errors]


def search_pictures(case: Case, plan: Plan, prior: Prior, device: torch.device) -> list[list[Tile]]:
    """As the paper's Figure 2: D(z) after searches of growing length, from noise and then from a neighbour."""
    projector = _canvas_projector(prior, device)
    truths = case.images(case.indices[:2], projector.grid, Pose()).to(device)
    mask = within_field(projector.rays, PAPER_RADIUS_MM, device)
    start = random_latents(prior, abs(plan.settings.seed)).to(device)
    rows = []
    for row, (truth, sinogram) in enumerate(zip(as_hu(truths), projector.project(truths), strict=True)):
        most = (FIRST_STEPS, NEXT_STEPS)[row]
        if plan.settings.steps is not None:
            most = min(most, plan.settings.steps)
        tiles = [Tile(truth, ("Truth", "Truth of the next slice")[row])]
        for steps in sorted({round(share * most) for share in SHARES_SHOWN[row]}):
            found = fit_latents(lambda latents: projector.project(prior.decode(latents)), sinogram, mask, start, steps)
            hu = as_hu(prior.decode(found))[0]
            tiles.append(Tile(hu, f"{steps} steps: {abs(hu - truth).mean():.0f} HU"))
        rows.append(tiles)
        start = found
    return rows


def distances_along_patient(case: Case, prior: Prior, device: torch.device) -> list[Distance]:
    """As the paper's Figure A2: how one clean slice differs from those that follow it."""
    stretch = case.stretch
    positions = case.stack.positions_mm
    reach = min(max(1, round(REACH_MM / case.slice_mm)), len(stretch) - 1)
    first = min(case.indices[0], stretch[-1] - reach)
    indices = range(first, first + reach + 1, max(1, round(reach / MOST_NEIGHBOURS)))
    projector = _canvas_projector(prior, device)
    images = case.images(indices, projector.grid, Pose()).to(device)
    domains = HU_PER_WATER * images, line_integrals(projector.project(images), MU_WATER_PER_MM), _latents(prior, images)
    differences = [(domain[1:] - domain[0]).abs().flatten(1).mean(1).tolist() for domain in domains]
    apart = abs(positions[indices[1:]] - positions[first]).tolist()
    return [Distance(*values) for values in zip(apart, *differences, strict=True)]


def _canvas_projector(prior: Prior, device: torch.device) -> Projector:
    canvas = prior.canvas()
    return make_projector(canvas, Rays.parallel(canvas.shape[0], canvas.shape[0], canvas.pixel_mm[0]), device=device)


def _latents(prior: Prior, images: Tensor) -> Tensor:
    return torch.cat([prior.encode(few, torch.ones_like(few)).latents for few in images.split(4)])
