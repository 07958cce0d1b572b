"""The commands that correct: `lsr metal`, `lsr truncation`, `lsr sinogram` and `lsr batch`."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cohort import FORMATS
from ..device import retrying
from ..errors import ChoiceError, LsrError, NextSteps, PhaseChoiceError, SeriesChoiceError, SpacingError, worded
from ..settings import METAL_METHODS, SINOGRAM_FOV_MM, SINOGRAM_SIZE
from . import options

if TYPE_CHECKING:
    from ..io.provenance import StoredVolume
    from ..io.write import Outputs

VOLUME_EXAMPLES = {
    "metal": (
        "lsr metal DICOM_FOLDER corrected.nrrd --sheet before-after.png",
        "lsr metal DICOM_FOLDER corrected-dicom/ --metal-map implant.nrrd",
    ),
    "truncation": (
        "lsr truncation DICOM_FOLDER extended-dicom/",
        "lsr truncation CBCT_FOLDER extended.nrrd --reference PLANNING_CT_FOLDER",
    ),
}
SINOGRAM_EXAMPLES = (
    "lsr sinogram truncated.npy out.nrrd --geometry scanner.json --fov 500",
    "lsr sinogram scan.npy out.nrrd --geometry scanner.json --metal",
)
BATCH_EXAMPLES = {
    "metal": ["lsr batch metal scans results"],
    "truncation": ["lsr batch truncation scans results --metal --format nifti"],
}
FIELD_SETTINGS = "fom_radius_mm", "fom_centre_mm"
REFERENCE_STEPS: NextSteps = {
    SeriesChoiceError: "Choose the reference's with --reference-series.",
    PhaseChoiceError: "Choose the reference's with --reference-phase.",
    SpacingError: "Save the reference as NRRD, NIfTI or MetaImage.",
}


def register(subparsers: argparse._SubParsersAction) -> None:
    _register_volume(subparsers)
    _register_sinogram(subparsers)
    _register_batch(subparsers)


def _add_tasks(
    subparsers: argparse._SubParsersAction, examples: Mapping[str, Sequence[str]]
) -> dict[str, argparse.ArgumentParser]:
    """Add a parser for each task on a volume, with the options that make its `Settings`."""
    purpose = "remove metal artifacts from a finished volume"
    metal = options.add_command(subparsers, "metal", purpose, *examples["metal"])
    metal.set_defaults(metal=True)
    options.add_settings(metal, "threshold_hu")
    options.add_settings(metal.add_argument_group("field"), *FIELD_SETTINGS)
    options.add_volume_options(metal)
    options.add_engine_options(metal, METAL_METHODS)

    purpose = "remove truncation artifacts and extend the field"
    truncation = options.add_command(subparsers, "truncation", purpose, *examples["truncation"])
    truncation.set_defaults(truncation=True)
    truncation.add_argument("--metal", action="store_true", help="remove metal artifacts too")
    options.add_settings(truncation, "threshold_hu")
    options.add_settings(truncation.add_argument_group("field"), *FIELD_SETTINGS, "fov_mm", "size", "inside")
    options.add_volume_options(truncation)
    options.add_engine_options(truncation)
    return {"metal": metal, "truncation": truncation}


def _register_volume(subparsers: argparse._SubParsersAction) -> None:
    parsers = _add_tasks(subparsers, VOLUME_EXAMPLES)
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
        parser.set_defaults(run=_run_volume, task=task, reference=None, reference_series=None, reference_phase=None)
    reference = parsers["truncation"].add_argument_group("reference")
    text = "an earlier, complete scan of the same patient, from which the field is extended"
    reference.add_argument("--reference", type=Path, metavar="SCAN", help=text)
    reference.add_argument("--reference-series", metavar="NUMBER", help="as --series, for the reference")
    reference.add_argument("--reference-phase", type=int, metavar="NUMBER", help="as --phase, for the reference")


def _run_volume(arguments: argparse.Namespace) -> None:
    from ..io.read import read_mask, read_volume
    from ..pipelines.volume import correct

    settings = options.settings_from(arguments)
    if arguments.mask and settings.threshold_hu is not None:
        raise LsrError("--mask and --threshold both say what is metal. Give one of them.")
    for name, needed in (("structure", "mask"), ("reference_series", "reference"), ("reference_phase", "reference")):
        if getattr(arguments, name) is not None and getattr(arguments, needed) is None:
            raise LsrError(f"--{name.replace('_', '-')} chooses a part of the {needed}. Give --{needed} too.")
    scan = read_volume(arguments.input, arguments.series, arguments.phase, arguments.spacing)
    reference = _read_reference(arguments) if arguments.reference else None
    inputs = [arguments.input, arguments.mask, arguments.reference, *settings.weights_files]
    outputs = _outputs(arguments, sheet=arguments.sheet)
    outputs.check([*inputs, *(reference.files if reference else ())], scan)
    mask = read_mask(arguments.mask, scan, arguments.structure) if arguments.mask else None
    with options.progress_bar(arguments.task) as progress:
        result = retrying(correct, settings)(scan, settings, mask=mask, reference=reference, progress=progress)
        outputs.write(result, scan)
    print(result.record.summary(), f"Wrote {arguments.output}")


def _read_reference(arguments: argparse.Namespace) -> StoredVolume:
    from ..io.read import read_volume

    try:
        return read_volume(arguments.reference, arguments.reference_series, arguments.reference_phase)
    except ChoiceError as error:
        raise LsrError(worded(error, REFERENCE_STEPS)) from error


def _outputs(arguments: argparse.Namespace, sheet: Path | None = None, sinogram: Path | None = None) -> Outputs:
    from ..io.write import Outputs

    return Outputs(
        volume=arguments.output,
        generated=arguments.generated,
        metal=arguments.metal_map,
        sheet=sheet,
        sinogram=sinogram,
        record=arguments.record,
        force=arguments.force,
    )


def _register_sinogram(subparsers: argparse._SubParsersAction) -> None:
    purpose = "fill the missing or metal rays of a sinogram and reconstruct"
    parser = options.add_command(subparsers, "sinogram", purpose, *SINOGRAM_EXAMPLES)
    parser.add_argument("input", type=Path, help="a .npy file of line integrals, [slice or row, view, bin]")
    parser.add_argument("output", help="a .nrrd, .nii, .nii.gz or .mha file")
    text = "the scanner's JSON file; under Slicer, Qt takes --geometry for itself, so use the second spelling"
    parser.add_argument("--geometry", "--scan-geometry", type=Path, required=True, metavar="FILE", help=text)
    parser.add_argument("--measured", type=Path, metavar="FILE", help="a .npy mask that is true for measured rays")
    parser.add_argument("--metal", action="store_true", help="find the metal and replace the rays through it")
    options.add_setting(parser, "size", f"the result's width (default: {SINOGRAM_SIZE})")
    options.add_setting(parser, "fov_mm", f"width of the result's field (default: {SINOGRAM_FOV_MM:g})")
    options.add_settings(parser, "threshold_hu", "filter")
    options.add_engine_options(parser)
    outputs = options.add_output_options(parser)
    outputs.add_argument("--completed", type=Path, metavar="FILE", help="also write the completed sinogram, as .npy")
    parser.set_defaults(run=_run_sinogram)


def _run_sinogram(arguments: argparse.Namespace) -> None:
    from ..api import correct_projections, correct_sinogram
    from ..io.sinograms import read_geometry, read_measured, read_sinogram
    from ..tomo.geometry import ConeGeometry

    settings = options.settings_from(arguments)
    sinogram = read_sinogram(arguments.input)
    geometry = read_geometry(arguments.geometry, (sinogram.shape[1], sinogram.shape[2]))
    measured = read_measured(arguments.measured, sinogram.shape) if arguments.measured else None
    outputs = _outputs(arguments, sinogram=arguments.completed)
    outputs.check([arguments.input, arguments.geometry, arguments.measured, *settings.weights_files], None)
    choices: dict[str, Any] = {"measured": measured, "keep_sinogram": arguments.completed is not None}
    with options.progress_bar("sinogram") as progress:
        if isinstance(geometry, ConeGeometry):
            result = correct_projections(sinogram, geometry, settings, progress=progress, **choices)
        else:
            result = correct_sinogram(sinogram, geometry, settings, progress=progress, **choices)
        outputs.write(result)
    print(result.record.summary(), f"Wrote {arguments.output}")


def _register_batch(subparsers: argparse._SubParsersAction) -> None:
    batch = options.add_command(subparsers, "batch", "correct every scan under a folder", *BATCH_EXAMPLES["metal"])
    tasks = batch.add_subparsers(title="tasks", metavar="TASK", required=True)
    for parser in _add_tasks(tasks, BATCH_EXAMPLES).values():
        parser.add_argument("input", type=Path, help="the folder to search, with its subfolders")
        parser.add_argument("output", type=Path, help="the folder for the results and the summary")
        parser.add_argument("--format", choices=FORMATS, help="of the results (default: each input's own)")
        parser.add_argument("--force", action="store_true", help="replace results that came from other settings")
        parser.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
        parser.set_defaults(run=_run_batch)


def _run_batch(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..cohort.batch import SUMMARY_FILE, correct_cohort
    from ..cohort.job import Outcome

    def status(outcome: Outcome) -> str:
        return "skipped" if outcome.skipped else outcome.status

    def report(name: str, outcome: Outcome) -> None:
        tqdm.write(f"{name}: {status(outcome)}. {outcome.message}".strip(), sys.stdout)
        sys.stdout.flush()

    with options.progress_bar("scans") as progress:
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
    counts = Counter(map(status, outcomes.values()))
    summary = arguments.output / SUMMARY_FILE
    print(f"{', '.join(f'{count} {word}' for word, count in sorted(counts.items()))}. Wrote {summary}")
    if counts["failed"]:
        print(f"lsr: {counts['failed']} of {len(outcomes)} scans failed. The causes are in {summary}", file=sys.stderr)
    return int(counts["failed"] > 0)
