"""`lsr sinogram`: complete a sinogram and reconstruct it."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from ..errors import LsrError
from . import options
from .bar import progress_bar


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = options.add_command(subparsers, "sinogram", "fill the missing or metal rays of a sinogram and reconstruct")
    parser.add_argument("input", type=Path, help="a .npy file of line integrals, [slice or row, view, bin]")
    parser.add_argument("output", help="a .nrrd, .nii, .nii.gz or .mha file")
    parser.add_argument(
        "--geometry",
        "--scan-geometry",
        type=Path,
        required=True,
        metavar="FILE",
        help="the scanner's JSON file; under Slicer, Qt takes --geometry for itself, so use the second spelling",
    )
    parser.add_argument("--measured", type=Path, metavar="FILE", help="a .npy mask that is true for measured rays")
    parser.add_argument("--metal", action="store_true", help="find the metal and replace the rays through it")
    parser.add_argument("--size", type=int, default=512, metavar="PIXELS", help="the result's width (default: 512)")
    options.add_fov_option(parser)
    options.add_threshold_option(parser)
    options.add_filter_option(parser)
    options.add_engine_options(parser)
    outputs = options.add_output_options(parser)
    outputs.add_argument("--completed", type=Path, metavar="FILE", help="also write the completed sinogram, as .npy")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..cone.geometry import ConeGeometry
    from ..io.geometry import read_geometry
    from ..io.job import Outputs
    from ..io.sinograms import read_measured, read_sinogram
    from ..volume.checks import check_memory

    settings = options.settings_from(arguments)
    sinogram = read_sinogram(arguments.input)
    geometry = read_geometry(arguments.geometry, (sinogram.shape[1], sinogram.shape[2]))
    if not isinstance(geometry, ConeGeometry):
        if not arguments.measured and not settings.metal:
            raise LsrError("Nothing says which rays to replace. Give --measured MASK.npy or --metal.")
        check_memory(2 * len(sinogram) * arguments.size**2)
    measured = read_measured(arguments.measured, sinogram.shape) if arguments.measured else None
    outputs = Outputs(arguments.output, arguments.generated, arguments.record, arguments.completed, arguments.force)
    outputs.check([arguments.input, arguments.geometry, arguments.measured, settings.model], None)

    if isinstance(geometry, ConeGeometry):
        from ..cone.projections import correct_projections

        correct = partial(correct_projections, sinogram, geometry)
    else:
        from ..tasks.sinogram import correct_sinogram

        correct = partial(correct_sinogram, sinogram, geometry)

    with progress_bar("sinogram") as progress:
        result = correct(
            settings,
            size=arguments.size,
            measured=measured,
            keep_sinogram=arguments.completed is not None,
            progress=progress,
        )
        outputs.write(result)
    print(result.record.summary(), f"Wrote {arguments.output}")
