"""`lsr demo`: make a sample, correct it and draw the result."""

from __future__ import annotations

import argparse
from pathlib import Path

from .options import add_command, add_engine_options, add_force_option, progress_bar, settings_from

FILES = ("sample.nrrd", "corrected.nrrd", "truth.nrrd", "before-after.png")


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "demo", "make a sample, correct it and draw before and after", "lsr demo")
    parser.description = "Scan a generated torso with screws in too small a field, and correct it."
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("lsr-demo"), metavar="FOLDER", help="default: lsr-demo"
    )
    add_engine_options(parser, methods=())
    add_force_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from ..io.outputs import check_outputs
    from ..io.pictures import Tile, write_sheet
    from ..io.write import write_volume
    from ..pipelines.volume import correct
    from ..simulation.sample import FIELD_MM, on_grid_of, sample_with_truth

    paths = [arguments.folder / name for name in FILES]
    check_outputs(paths, force=arguments.force)
    settings = settings_from(arguments, metal=True, truncation=True, fov_mm=FIELD_MM)
    sample = sample_with_truth(slices=3)
    with progress_bar("Correcting") as progress:
        result = correct(sample.scan, settings, progress=progress)
    for volume, path in zip((sample.scan, result.volume, sample.truth), paths, strict=False):
        write_volume(volume, path)

    truth = sample.truth.voxels
    before, after = (on_grid_of(volume, sample.truth) for volume in (sample.scan, result.volume))
    labels = "Before: screws, and too small a field", "After", "Truth, without the screws"
    write_sheet(
        [[Tile(hu[1], label) for hu, label in zip((before, after, truth), labels, strict=True)]], paths[-1], 448
    )
    tissue = (before > -500) & (truth > -500) & ~sample.metal
    errors = [np.abs(np.subtract(hu, truth, dtype=np.float32))[tissue].mean() for hu in (before, after)]
    print(result.record.summary())
    print(f"Mean error in the scanned tissue: {errors[0]:.0f} HU before, {errors[1]:.0f} HU after.")
    print(f"Open {paths[-1]}. The volumes lie beside it.")
