"""`lsr train`: train a prior on a folder of clean scans."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import LsrError
from ..settings import CHOICES
from .bar import progress_bar
from .options import add_force_option

if TYPE_CHECKING:
    from ..training.recipes import Recipe

OVERRIDES = ("steps", "batch", "rate", "held_out", "metal_physics", "seed")


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train a prior on a folder of clean scans",
        description="Train a prior. The same command resumes a run that was stopped. It also runs under torchrun.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="clean scans, in a sub-folder for each patient")
    parser.add_argument("output", type=Path, metavar="MODEL", help="the model file to write, such as mine.safetensors")
    parser.add_argument("--from", dest="start", type=Path, metavar="MODEL", help="fine-tune this file, or `bundled`")
    parser.add_argument(
        "--preset",
        choices=("bundled", "paper", "tiny"),
        help="the network and its recipe: the bundled model's (default), the paper's VAE, or a toy for a first try",
    )
    group = parser.add_argument_group("changes to the preset")
    group.add_argument("--steps", type=int, metavar="N", help="length of the whole run; the schedule is fitted to it")
    group.add_argument("--batch", type=int, metavar="N", help="slices in a step, over all processes")
    group.add_argument("--rate", type=float, help="the highest learning rate")
    group.add_argument("--held-out", type=float, metavar="SHARE", help="share of patients that validate (default: 0.1)")
    group.add_argument(
        "--metal-physics", choices=("curves", "spectrum"), help="how metal is simulated (default: curves)"
    )
    group.add_argument(
        "--seed", type=int, metavar="N", help="seed of the split, the weights and the draws (default: 0)"
    )
    group = parser.add_argument_group("running")
    group.add_argument("--device", choices=CHOICES["device"], default="auto", help="auto takes CUDA if it works")
    group.add_argument("--compile", action="store_true", help="use torch.compile, which needs a C++ compiler")
    group.add_argument("--checkpoint-every", type=float, default=60, metavar="SECONDS", help="default: 60")
    group.add_argument("--restart", action="store_true", help="discard the checkpoint of an earlier run")
    add_force_option(group)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..device import choose_device
    from ..io.outputs import check_outputs
    from ..prior.model_file import BUNDLED
    from ..training.team import join_team
    from ..training.trainer import Run, train

    if arguments.output.suffix != ".safetensors":
        raise LsrError(f"The model's name, {arguments.output}, does not end in .safetensors. Add that ending.")
    start = BUNDLED if arguments.start == Path("bundled") else arguments.start
    check_outputs([arguments.output], [BUNDLED, *([start] if start else [])], arguments.force)
    job = Run(
        scans=arguments.folder,
        model=arguments.output,
        recipe=_recipe(arguments, start),
        start=start,
        restart=arguments.restart,
        checkpoint_seconds=arguments.checkpoint_every,
        compiled=arguments.compile,
    )
    with join_team(choose_device(arguments.device)) as team:
        train(job, team, tqdm.write, progress_bar)


def _recipe(arguments: argparse.Namespace, start: Path | None) -> Recipe:
    from ..prior.model_file import load_model
    from ..training.recipes import PRESETS, preset_for

    if start is None:
        recipe = PRESETS[arguments.preset or "bundled"]
    else:
        recipe = PRESETS[arguments.preset] if arguments.preset else preset_for(load_model(start)[0].architecture)
        recipe = recipe.for_fine_tuning()
    return dataclasses.replace(recipe, **{n: value for n in OVERRIDES if (value := getattr(arguments, n)) is not None})
