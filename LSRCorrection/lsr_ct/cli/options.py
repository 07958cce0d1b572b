"""What the subcommands share: their options and the progress bar.

An option that sets a field of `Settings` is stored under that field's name, and only if the user gives it.
"""

from __future__ import annotations

import argparse
import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import LsrError
from ..record import Progress
from ..settings import CHOICES, Settings

DEFAULTS = Settings()
METAL_OPTIONS = {"threshold_hu": "--threshold", "mask": "--mask", "metal_map": "--metal-map"}
BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a `Progress` that draws on standard error if that is a terminal, and clears its line at the end."""
    from tqdm import tqdm

    with tqdm(desc=label, total=1, bar_format=BAR_LAYOUT, disable=None, leave=False, smoothing=0.1, miniters=1) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


def add_command(
    subparsers: argparse._SubParsersAction, name: str, purpose: str, *examples: str
) -> argparse.ArgumentParser:
    """A command whose help ends with these command lines."""
    return subparsers.add_parser(
        name,
        help=purpose,
        description=textwrap.fill(f"{purpose[0].upper()}{purpose[1:]}.", 79),
        epilog="\n  ".join(["example:" if len(examples) == 1 else "examples:", *examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_engine_options(parser: argparse.ArgumentParser, methods: Sequence[str] = CHOICES["method"]) -> None:
    """How the search runs. An empty `methods` leaves `--method` out."""
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    if methods:
        group.add_argument("--method", choices=methods, help="lsr (default), or a classical method")
    add_choice(group, "recipe", "paper runs the method as published")
    add_choice(group, "start", "where each slice's search begins")
    group.add_argument("--steps", type=int, metavar="N", help="the most search steps for a slice")
    group.add_argument("--seed", type=int, metavar="N", help=f"seed of the random start (default: {DEFAULTS.seed})")
    add_choice(group, "device", "auto takes CUDA if it works")
    add_choice(group, "projector", "astra needs the extra of that name")
    group.add_argument("--model", metavar="FILE", help="a model file to use in place of the bundled one")
    group.add_argument("--refiner", metavar="FILE", help="likewise for the network that finishes a metal correction")


def add_volume_options(parser: argparse.ArgumentParser) -> None:
    """How to take a finished volume."""
    group = parser.add_argument_group("input", argument_default=argparse.SUPPRESS)
    text = "correct only these slices, counted from 0; both ends are included"
    group.add_argument("--slices", type=_slice_range, metavar="FIRST:LAST", help=text)
    group.add_argument("--air", type=float, metavar="GREY", help="grey value of air, for a volume that is not in HU")
    group.add_argument("--water", type=float, metavar="GREY", help="grey value of water, likewise")


def add_field_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The field that was measured."""
    group = parser.add_argument_group("field", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--fom-radius",
        dest="fom_radius_mm",
        type=float,
        metavar="MM",
        help="radius of the field of measurement (default: found from the scan)",
    )
    group.add_argument(
        "--fom-centre",
        "--fom-center",
        dest="fom_centre_mm",
        type=float,
        nargs=2,
        metavar=("LEFT", "POSTERIOR"),
        help="its centre in DICOM patient coordinates, in mm",
    )
    return group


def add_extension_options(group: argparse._ActionsContainer) -> None:
    """What becomes of the field of a truncated volume."""
    add_fov_option(group, "wide enough for the patient")
    text = "pixels along each side, for planning systems that need a square matrix"
    group.add_argument("--size", type=int, metavar="PIXELS", default=argparse.SUPPRESS, help=text)
    add_choice(group, "inside", "whether to remove cupping inside the field; auto does so only on evidence of it")


def add_fov_option(group: argparse._ActionsContainer, default: str = "500") -> None:
    text = f"width of the result's field (default: {default})"
    group.add_argument("--fov", dest="fov_mm", type=float, metavar="MM", default=argparse.SUPPRESS, help=text)


def add_threshold_option(group: argparse._ActionsContainer) -> None:
    text = "every voxel at or above this is metal (default: found from the scan)"
    group.add_argument(
        "--threshold", dest="threshold_hu", type=float, metavar="HU", default=argparse.SUPPRESS, help=text
    )


def add_output_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """What can be written beside the corrected volume."""
    group = parser.add_argument_group("outputs")
    group.add_argument("--generated", type=Path, metavar="FILE", help="also write the map of generated voxels, in %%")
    group.add_argument("--metal-map", type=Path, metavar="FILE", help="also write the implant, as a label map")
    group.add_argument("--record", type=Path, metavar="FILE", help="also write the record of the run, as .json")
    add_force_option(group)
    return group


def add_force_option(group: argparse._ActionsContainer) -> None:
    group.add_argument("--force", action="store_true", help="replace outputs that exist; an input is never replaced")


def settings_from(arguments: argparse.Namespace, **fixed: Any) -> Settings:
    """The settings that the parsed options give, with `fixed` on top."""
    names = {field.name for field in dataclasses.fields(Settings)}
    settings = Settings.from_dict({name: value for name, value in vars(arguments).items() if name in names} | fixed)
    for name, option in METAL_OPTIONS.items():
        if getattr(arguments, name, None) is not None and not settings.metal:
            raise LsrError(f"{option} is about metal, but metal is not being corrected. Add --metal.")
    return settings


def add_choice(group: argparse._ActionsContainer, name: str, text: str) -> None:
    """The option of a setting whose type lists its values."""
    text = f"{text} (default: {getattr(DEFAULTS, name)})"
    group.add_argument(f"--{name}", choices=CHOICES[name], default=argparse.SUPPRESS, help=text)


def _slice_range(text: str) -> tuple[int, int]:
    first, colon, last = text.replace("-", ":").partition(":")
    try:
        return int(first), int(last if colon else first)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a slice or a range such as 10:40") from None
