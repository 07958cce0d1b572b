"""`lsr sinogram`: complete a sinogram and reconstruct it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from . import options
from .bar import progress_bar


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = options.add_command(
        subparsers,
        "sinogram",
        "fill the missing or metal rays of a sinogram and reconstruct",
        "lsr sinogram truncated.npy out.nrrd --geometry scanner.json --fov 500",
        "lsr sinogram scan.npy out.nrrd --geometry scanner.json --metal",
    )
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
    from ..api import correct_projections, correct_sinogram
    from ..io.sinograms import read_geometry, read_measured, read_sinogram
    from ..io.write import Outputs
    from ..tomo.geometry import ConeGeometry
    from ..volume.checks import check_memory

    settings = options.settings_from(arguments)
    sinogram = read_sinogram(arguments.input)
    geometry = read_geometry(arguments.geometry, (sinogram.shape[1], sinogram.shape[2]))
    measured = read_measured(arguments.measured, sinogram.shape) if arguments.measured else None
    outputs = Outputs(
        volume=arguments.output,
        generated=arguments.generated,
        metal=arguments.metal_map,
        sinogram=arguments.completed,
        record=arguments.record,
        force=arguments.force,
    )
    outputs.check([arguments.input, arguments.geometry, arguments.measured, *settings.weights_files], None)

    with progress_bar("sinogram") as progress:
        choices: dict[str, Any] = {
            "measured": measured,
            "keep_sinogram": arguments.completed is not None,
            "progress": progress,
        }
        if isinstance(geometry, ConeGeometry):
            result = correct_projections(sinogram, geometry, settings, **choices)
        else:
            check_memory(2 * len(sinogram) * arguments.size**2)
            result = correct_sinogram(sinogram, geometry, settings, **choices)
        outputs.write(result)
    print(result.record.summary(), f"Wrote {arguments.output}")
