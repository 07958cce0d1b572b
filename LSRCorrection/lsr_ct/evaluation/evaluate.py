"""Runs a plan on a folder of clean scans."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
from scipy import ndimage

from ..device import choose_device
from ..io.pictures import Tile
from ..prior.prior import Prior
from ..record import Progress, silent
from ..training.scans import Screening, find_patients
from .cases import choose_cases
from .findings import Findings, Row
from .plan import EXPERIMENTS, METHODS, Plan
from .studies import distances_along_patient, search_pictures
from .trial import Outcome, Trial

PICTURED_CASES = 2
TRUNCATION_WINDOW, METAL_WINDOW, ERROR_WINDOW = (-550.0, 650.0), (-600.0, 700.0), (-150.0, 150.0)  # the paper's


def evaluate(folder: Path, plan: Plan, progress: Progress = silent) -> Findings:
    """Damage slices of the folder's scans, correct them with each method, and measure the results against the truth."""
    patients, screening = find_patients(folder, loose_files=True), Screening()
    device = choose_device(plan.settings.device)
    prior = Prior(plan.settings.model, device)
    findings, notes = Findings(plan, prior.sha256, device.type), Counter[str]()
    done, total = 0, plan.slices * (sum(map(len, plan.trials.values())) + 1)
    for number, case in enumerate(choose_cases(patients, plan.slices, screening, abs(plan.settings.seed))):
        findings.slices[case.patient] += len(case.indices)
        for name, methods in plan.trials.items():
            trial, outcomes = Trial(case, number, EXPERIMENTS[name], plan, device), {}
            for method in methods:
                outcome = outcomes[method] = trial.outcome(method)
                for index, figures in zip(case.indices, outcome.figures, strict=True):
                    findings.rows.append(Row(name, method, case.patient, case.scan, index, figures))
                notes.update(f"{name}, {method}: {note}" for note in outcome.notes)
                progress(done := done + len(case.indices), total)
            if number < PICTURED_CASES:
                findings.pictures.setdefault(name, []).extend(_comparison(trial, outcomes))
        if "latents" in plan.experiments:
            findings.distances += distances_along_patient(case, prior, device)
        if "search" in plan.experiments and not findings.pictures.get("search"):
            findings.pictures["search"] = search_pictures(case, plan, prior, device)
        progress(done := done + len(case.indices), total)
    screening.require_some()
    findings.notes = screening.notes() + [f"{note} (Cases: {count}.)" for note, count in notes.items()]
    return findings


def _comparison(trial: Trial, outcomes: dict[str, Outcome]) -> list[list[Tile]]:
    """The middle slice by each method, and below each its difference from the truth."""
    middle = len(trial.truth) // 2
    truth, window, label = trial.truth[middle], TRUNCATION_WINDOW, "MAE {mae_inside:.0f} / {mae_outside:.0f} HU"
    shown: tuple[slice, ...] = ()
    if not trial.experiment.fom_radius_mm:
        window, label = METAL_WINDOW, "RMSE {rmse:.0f} HU"
        (shown,) = ndimage.find_objects(ndimage.maximum_filter(truth > -300, 15).astype(np.uint8))
    truth = truth[shown]
    images, errors = [Tile(truth, "Truth", window)], [Tile(0 * truth, "", (0, 1))]
    for method, outcome in outcomes.items():
        hu = outcome.hu[middle][shown]
        images.append(Tile(hu, METHODS[method], window))
        errors.append(Tile(hu - truth, label.format(**outcome.figures[middle]), ERROR_WINDOW))
    return [images, errors]
