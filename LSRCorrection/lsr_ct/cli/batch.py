"""`lsr batch`: correct every scan under a folder."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path

from . import options
from .bar import progress_bar
from .volume import add_tasks

EXAMPLES = {
    "metal": ["lsr batch metal scans results"],
    "truncation": ["lsr batch truncation scans results --metal --format nifti"],
}


def register(subparsers: argparse._SubParsersAction) -> None:
    batch = options.add_command(subparsers, "batch", "correct every scan under a folder", *EXAMPLES["metal"])
    for parser in add_tasks(batch.add_subparsers(title="tasks", metavar="TASK", required=True), EXAMPLES).values():
        parser.add_argument("input", type=Path, help="the folder to search, with its subfolders")
        parser.add_argument("output", type=Path, help="the folder for the results and the summary")
        parser.add_argument(
            "--format", choices=("dicom", "nrrd", "nifti", "mha"), help="of the results (default: each input's own)"
        )
        parser.add_argument("--force", action="store_true", help="replace results that came from other settings")
        parser.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
        parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..cohort.batch import SUMMARY_FILE, correct_cohort
    from ..cohort.job import Outcome

    def said(outcome: Outcome) -> str:
        return "skipped" if outcome.skipped else outcome.status

    def report(name: str, outcome: Outcome) -> None:
        tqdm.write(f"{name}: {said(outcome)}. {outcome.message}".strip(), sys.stdout)
        sys.stdout.flush()

    with progress_bar("scans") as progress:
        outcomes = correct_cohort(
            arguments.input,
            arguments.output,
            options.settings_from(arguments),
            format=arguments.format,
            force=arguments.force,
            scheduler=arguments.scheduler,
            progress=progress,
            report=report,
        )
    counts, summary = Counter(map(said, outcomes.values())), arguments.output / SUMMARY_FILE
    print(f"{', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}. Wrote {summary}")
    if counts["failed"]:
        print(f"lsr: {counts['failed']} of {len(outcomes)} scans failed. The causes are in {summary}", file=sys.stderr)
    return int(counts["failed"] > 0)
