"""`lsr metal` and `lsr truncation`: correct a finished volume."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..errors import LsrError
from ..settings import CHOICES, METAL_METHODS
from . import options
from .bar import progress_bar


def register(subparsers: argparse._SubParsersAction) -> None:
    for task, parser in add_tasks(subparsers).items():
        parser.add_argument("input", type=Path, help="a DICOM folder or file, or a NRRD, NIfTI or MetaImage file")
        parser.add_argument("output", help="a .nrrd, .nii, .nii.gz or .mha file, or a folder for DICOM")
        parser.add_argument("--series", metavar="NUMBER", help="the series' number or UID, if a folder holds several")
        parser.add_argument(
            "--mask", type=Path, metavar="FILE", help="a label map of the metal, in place of a threshold"
        )
        options.add_output_options(parser)
        parser.set_defaults(run=run, task=task)


def add_tasks(subparsers: argparse._SubParsersAction) -> dict[str, argparse.ArgumentParser]:
    """Add a parser for each task, with the options that make its `Settings`."""
    metal = options.add_command(subparsers, "metal", "remove metal artifacts from a finished volume")
    metal.set_defaults(metal=True)
    options.add_threshold_option(metal)
    options.add_volume_options(metal)
    options.add_engine_options(metal, METAL_METHODS)

    truncation = options.add_command(subparsers, "truncation", "remove truncation artifacts and extend the field")
    truncation.set_defaults(truncation=True)
    truncation.add_argument("--metal", action="store_true", help="remove metal artifacts too")
    options.add_threshold_option(truncation)
    options.add_field_options(truncation)
    options.add_volume_options(truncation)
    options.add_engine_options(truncation, CHOICES["method"])
    return {"metal": metal, "truncation": truncation}


def run(arguments: argparse.Namespace) -> None:
    from ..io.job import Outputs, correct_file

    settings = options.settings_from(arguments)
    if arguments.mask and not settings.metal:
        raise LsrError("--mask marks metal, but metal is not being corrected. Add --metal.")
    if arguments.mask and settings.threshold_hu is not None:
        raise LsrError("--mask and --threshold both say what is metal. Give one of them.")
    outputs = Outputs(arguments.output, arguments.generated, arguments.record, force=arguments.force)
    with progress_bar(arguments.task) as progress:
        _, result = correct_file(
            arguments.input, outputs, settings, series=arguments.series, mask=arguments.mask, progress=progress
        )
    print(result.record.summary(), f"Wrote {arguments.output}")
