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
HELP = {
    "threshold_hu": "every voxel at or above this is metal (default: found from the scan)",
    "fom_radius_mm": "radius of the field of measurement (default: found from the scan)",
    "fom_centre_mm": "its centre in DICOM patient coordinates, in mm",
    "fov_mm": "width of the result's field (default: wide enough for the patient)",
    "size": "pixels along each side, for planning systems that need a square matrix",
    "inside": "whether to remove cupping inside the field; auto does so only on evidence of it",
    "slices": "correct only these slices, counted from 0; both ends are included",
    "air": "grey value of air, for a volume that is not in HU",
    "water": "grey value of water, likewise",
    "method": "the learned prior, or a classical method",
    "recipe": "paper runs the method as published",
    "start": "where each slice's search begins",
    "steps": "the most search steps for a slice",
    "seed": "seed of the random start",
    "device": "auto takes CUDA if it works",
    "projector": "astra needs the extra of that name",
    "filter": "the reconstruction filter",
    "model": "a model file to use in place of the bundled one",
    "refiner": "likewise for the network that finishes a metal correction",
}


def _slice_range(text: str) -> tuple[int, int]:
    first, colon, last = text.replace("-", ":").partition(":")
    try:
        return int(first), int(last if colon else first)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a slice or a range such as 10:40") from None


# How each setting is typed, unless its own type lists the choices.
VALUES: dict[str, dict[str, Any]] = {
    "threshold_hu": {"type": float, "metavar": "HU"},
    "fom_centre_mm": {"type": float, "metavar": ("LEFT", "POSTERIOR"), "nargs": 2},
    "size": {"type": int, "metavar": "PIXELS"},
    "slices": {"type": _slice_range, "metavar": "FIRST:LAST"},
    "fom_radius_mm": {"type": float, "metavar": "MM"},
    "fov_mm": {"type": float, "metavar": "MM"},
    "air": {"type": float, "metavar": "GREY"},
    "water": {"type": float, "metavar": "GREY"},
    "steps": {"type": int, "metavar": "N"},
    "seed": {"type": int, "metavar": "N"},
    "model": {"metavar": "FILE"},
    "refiner": {"metavar": "FILE"},
}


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


def add_setting(group: argparse._ActionsContainer, name: str, text: str, choices: Sequence[str] = ()) -> None:
    """The option of a field of `Settings`, which is named like it without the unit: `--fov` for `fov_mm`."""
    flag = "--" + name.removesuffix("_mm").removesuffix("_hu").replace("_", "-")
    spellings = dict.fromkeys((flag, flag.replace("centre", "center")))
    if (default := getattr(DEFAULTS, name)) is not None:
        text += f" (default: {default})"
    value = VALUES.get(name) or {"choices": choices or CHOICES[name]}
    group.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, help=text, **value)


def add_settings(group: argparse._ActionsContainer, *names: str) -> None:
    for name in names:
        add_setting(group, name, HELP[name])


def add_engine_options(parser: argparse.ArgumentParser, methods: Sequence[str] = CHOICES["method"]) -> None:
    """How the search runs. An empty `methods` leaves `--method` out."""
    group = parser.add_argument_group("engine")
    if methods:
        add_setting(group, "method", HELP["method"], methods)
    add_settings(group, "recipe", "start", "steps", "seed", "device", "projector", "model", "refiner")


def add_volume_options(parser: argparse.ArgumentParser) -> None:
    """How to take a finished volume."""
    add_settings(parser.add_argument_group("input"), "slices", "air", "water")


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
