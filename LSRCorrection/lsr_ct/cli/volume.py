"""`lsr metal` and `lsr truncation`: correct a finished volume."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import LsrError
from ..settings import CHOICES, METAL_METHODS
from . import options
from .bar import progress_bar

EXAMPLES = {
    "metal": (
        "lsr metal DICOM_FOLDER corrected.nrrd --sheet before-after.png",
        "lsr metal DICOM_FOLDER corrected-dicom/ --metal-map implant.nrrd",
    ),
    "truncation": (
        "lsr truncation DICOM_FOLDER extended-dicom/",
        "lsr truncation CBCT_FOLDER extended.nrrd --reference PLANNING_CT_FOLDER",
    ),
}


def register(subparsers: argparse._SubParsersAction) -> None:
    parsers = add_tasks(subparsers, EXAMPLES)
    for task, parser in parsers.items():
        text = "DICOM in a folder, a zip or a file; a NRRD, NIfTI or MetaImage file; or a TIFF stack"
        parser.add_argument("input", type=Path, help=text)
        parser.add_argument("output", help="a .nrrd, .nii, .nii.gz or .mha file, or a folder for DICOM")
        reading = parser.add_argument_group("reading")
        reading.add_argument("--series", metavar="NUMBER", help="the series' number or UID, if there are several")
        reading.add_argument("--phase", type=int, metavar="NUMBER", help="which phase, if the series holds several")
        text = "the voxel size of a TIFF stack, in mm"
        reading.add_argument("--spacing", type=float, nargs=3, metavar=("COLUMN", "ROW", "SLICE"), help=text)
        text = "a label map or an RT Structure Set of the metal, in place of a threshold"
        reading.add_argument("--mask", type=Path, metavar="FILE", help=text)
        reading.add_argument("--structure", metavar="NAME", help="the structure of that set which is the metal")
        outputs = options.add_output_options(parser)
        outputs.add_argument("--sheet", type=Path, metavar="FILE", help="also draw before and after, as .png")
        parser.set_defaults(run=run, task=task, reference=None, reference_series=None, reference_phase=None)
    reference = parsers["truncation"].add_argument_group("reference")
    text = "an earlier, complete scan of the same patient, from which the field is extended"
    reference.add_argument("--reference", type=Path, metavar="SCAN", help=text)
    reference.add_argument("--reference-series", metavar="NUMBER", help="as --series, for the reference")
    reference.add_argument("--reference-phase", type=int, metavar="NUMBER", help="as --phase, for the reference")


def add_tasks(
    subparsers: argparse._SubParsersAction, examples: Mapping[str, Sequence[str]]
) -> dict[str, argparse.ArgumentParser]:
    """Add a parser for each task, with the options that make its `Settings`."""
    purpose = "remove metal artifacts from a finished volume"
    metal = options.add_command(subparsers, "metal", purpose, *examples["metal"])
    metal.set_defaults(metal=True)
    options.add_threshold_option(metal)
    options.add_field_options(metal)
    options.add_volume_options(metal)
    options.add_engine_options(metal, METAL_METHODS)

    purpose = "remove truncation artifacts and extend the field"
    truncation = options.add_command(subparsers, "truncation", purpose, *examples["truncation"])
    truncation.set_defaults(truncation=True)
    truncation.add_argument("--metal", action="store_true", help="remove metal artifacts too")
    options.add_threshold_option(truncation)
    options.add_extension_options(options.add_field_options(truncation))
    options.add_volume_options(truncation)
    options.add_engine_options(truncation, CHOICES["method"])
    return {"metal": metal, "truncation": truncation}


def run(arguments: argparse.Namespace) -> None:
    from ..cohort.files import Inputs, correct_file
    from ..io.write import Outputs

    settings = options.settings_from(arguments)
    if arguments.mask and settings.threshold_hu is not None:
        raise LsrError("--mask and --threshold both say what is metal. Give one of them.")
    for name, needed in (("structure", "mask"), ("reference_series", "reference"), ("reference_phase", "reference")):
        if getattr(arguments, name) is not None and getattr(arguments, needed) is None:
            raise LsrError(f"--{name.replace('_', '-')} chooses a part of the {needed}. Give --{needed} too.")
    inputs = Inputs(
        arguments.input,
        series=arguments.series,
        phase=arguments.phase,
        spacing_mm=arguments.spacing and tuple(arguments.spacing),
        mask=arguments.mask,
        structure=arguments.structure,
        reference=arguments.reference,
        reference_series=arguments.reference_series,
        reference_phase=arguments.reference_phase,
    )
    outputs = Outputs(
        volume=arguments.output,
        generated=arguments.generated,
        metal=arguments.metal_map,
        sheet=arguments.sheet,
        record=arguments.record,
        force=arguments.force,
    )
    with progress_bar(arguments.task) as progress:
        result = correct_file(inputs, outputs, settings, progress)
    print(result.record.summary(), f"Wrote {arguments.output}")
