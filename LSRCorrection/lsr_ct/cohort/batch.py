"""Plan a cohort, run it and account for every scan."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import filelock

from ..errors import LsrError
from ..io.find import Source, find_scans
from ..io.outputs import PARTIAL_PREFIX, check_apart, check_writable
from ..record import Progress, silent
from ..settings import Settings
from . import Format
from .job import Job, Outcome
from .summary import read_summary, write_summary
from .workers import run_locally, run_on_cluster

SUMMARY_FILE = "summary.csv"
LOCK_FILE = ".lsr-lock"
NOT_RUN = Outcome("not run")


def correct_cohort(
    source: Path,
    target: Path,
    settings: Settings,
    *,
    format: Format | None = None,
    force: bool = False,
    scheduler: str | None = None,
    progress: Progress = silent,
    report: Callable[[str, Outcome], None] = lambda name, outcome: None,
) -> dict[str, Outcome]:
    """Correct every scan below `source` into a folder of its own below `target`, and write the summary table.

    Args:
        format: By default each result has its input's format.
        force: Replace results that came from other settings or another input.
        scheduler: The address of a Dask scheduler to run on.
        progress: Counts the scans that need work.
        report: Called with each scan's name and outcome as soon as that is known.
    """
    jobs = _plan(source, target, settings, format, force)
    with _alone_in(target):
        return _run(jobs, target, scheduler, progress, report)


def _run(
    jobs: list[Job], target: Path, scheduler: str | None, progress: Progress, report: Callable[[str, Outcome], None]
) -> dict[str, Outcome]:
    outcomes = {job.source.name: NOT_RUN for job in jobs}

    def settle(job: Job, outcome: Outcome) -> None:
        outcomes[job.source.name] = outcome
        report(job.source.name, outcome)

    waiting = []
    for job in jobs:
        if outcome := job.settled():
            settle(job, outcome)
        else:
            waiting.append(job)
    try:
        progress(0, len(waiting))
        with closing(run_on_cluster(waiting, scheduler) if scheduler and waiting else run_locally(waiting)) as results:
            for done, (job, outcome) in enumerate(results, 1):
                settle(job, outcome)
                progress(done, len(waiting))
    finally:
        if not (scheduler and NOT_RUN in outcomes.values()):  # A cluster's workers outlive an interrupted run.
            _remove_partials({job.folder.parent for job in jobs})
        write_summary(outcomes, target / SUMMARY_FILE)
    return outcomes


@contextmanager
def _alone_in(target: Path) -> Iterator[None]:
    """Keep a second batch out. The system holds the lock, so it ends with this process however that ends."""
    target.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(target / LOCK_FILE).acquire(timeout=0)
    except filelock.Timeout:
        raise LsrError(f"Another batch is writing into {target}. Wait for it, or choose another folder.") from None
    with held:
        yield


def _plan(source: Path, target: Path, settings: Settings, format: Format | None, force: bool) -> list[Job]:
    if not source.is_dir():
        raise LsrError(f"There is no folder {source}. Give the folder that holds the scans.")
    check_apart(target, [source])
    check_writable(target, target / SUMMARY_FILE)
    read_summary(target / SUMMARY_FILE)  # Refuses a file that is not ours before the work.
    for name, path in (("model", settings.model), ("refiner", settings.refiner)):
        if path and not os.path.isfile(path):
            raise LsrError(f"There is no {name} file {path}. Check the path.")
    model, refiner = (path and os.path.abspath(path) for path in (settings.model, settings.refiner))
    settings = replace(settings, model=model, refiner=refiner)
    scans = find_scans(source.resolve())
    if not scans:
        raise LsrError(f"{source} holds no CT series and no NRRD, NIfTI or MetaImage file. Check the path.")
    check_apart(target, {file for scan in scans for file in (scan.files[0], scan.files[-1])})  # They may be links.
    return [
        Job(scan, target.resolve() / f"{scan.name}.lsr", settings, format or _format(scan), force) for scan in scans
    ]


def _format(scan: Source) -> Format:
    endings: dict[str, Format] = {".nii": "nifti", ".gz": "nifti", ".mha": "mha", ".mhd": "mha"}
    return "dicom" if scan.series else endings.get(scan.path.suffix.lower(), "nrrd")


def _remove_partials(folders: set[Path]) -> None:
    """What killed workers left, in this run or an earlier one."""
    for folder in folders:
        for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(partial, ignore_errors=True)
