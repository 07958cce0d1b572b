"""`lsr train`: train a prior on a folder of clean scans."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import LsrError
from ..settings import CHOICES
from .options import add_command, add_force_option, progress_bar

if TYPE_CHECKING:
    from ..training.recipes import Recipe

OVERRIDES = ("steps", "batch", "rate", "held_out", "metal_physics", "seed")


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(
        subparsers,
        "train",
        "train a prior or the metal refiner on a folder of clean scans",
        "lsr train clean-scans mine.safetensors --from bundled",
        "lsr train regions refiner.safetensors --preset refiner",
    )
    parser.description = "Train a prior or the metal refiner. The same command resumes a stopped run."
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="clean scans, in a sub-folder for each patient")
    parser.add_argument("output", type=Path, metavar="MODEL", help="the model file to write, such as mine.safetensors")
    parser.add_argument("--from", dest="start", type=Path, metavar="MODEL", help="fine-tune this file, or `bundled`")
    parser.add_argument(
        "--preset",
        choices=("bundled", "paper", "tiny", "refiner", "skin", "sinogram-unet"),
        help="what to train: the bundled prior (default), the paper's, a toy, the metal refiner, the skin network, "
        "or the paper's rival for `lsr evaluate`",
    )
    group = parser.add_argument_group("changes to the preset")
    group.add_argument("--steps", type=int, metavar="N", help="length of the whole run; the schedule is fitted to it")
    group.add_argument("--batch", type=int, metavar="N", help="slices in a step, over all processes")
    group.add_argument("--rate", type=float, help="the highest learning rate")
    group.add_argument("--examples", type=int, metavar="N", help="slices to simulate for the refiner")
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
    from ..training.optimiser import process_group
    from ..training.trainer import TrainingJob, train

    if arguments.output.suffix != ".safetensors":
        raise LsrError(f"The model's name, {arguments.output}, does not end in .safetensors. Add that ending.")
    if arguments.preset == "refiner":
        return _train_refiner(arguments)
    if arguments.examples is not None:
        raise LsrError("This preset's examples are simulated anew at each step. Leave --examples out.")
    if arguments.preset == "skin":
        return _train_skin(arguments)
    if arguments.preset == "sinogram-unet" and arguments.metal_physics:
        raise LsrError("The sinogram U-Net sees no metal. Leave --metal-physics out.")
    start = BUNDLED if arguments.start == Path("bundled") else arguments.start
    check_outputs([arguments.output], [BUNDLED, *([start] if start else [])], arguments.force)
    job = TrainingJob(
        scans=arguments.folder,
        model=arguments.output,
        recipe=_recipe(arguments, start),
        start=start,
        restart=arguments.restart,
        checkpoint_seconds=arguments.checkpoint_every,
        compiled=arguments.compile,
    )
    with process_group(choose_device(arguments.device)) as process:
        train(job, process, tqdm.write, progress_bar)


def _train_refiner(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..device import choose_device
    from ..io.outputs import check_outputs
    from ..metal.refiner import BUNDLED
    from ..training.refiner.trainer import RefinerRecipe, RefinerTraining

    if arguments.start or arguments.held_out is not None or arguments.metal_physics or arguments.compile:
        raise LsrError("--from, --held-out, --metal-physics and --compile are for a prior. Leave them out.")
    check_outputs([arguments.output], [BUNDLED], arguments.force)
    names = [field.name for field in dataclasses.fields(RefinerRecipe)]
    RefinerTraining(
        arguments.folder,
        arguments.output,
        RefinerRecipe(**{name: value for name in names if (value := getattr(arguments, name)) is not None}),
        choose_device(arguments.device),
        tqdm.write,
        progress_bar,
        restart=arguments.restart,
        checkpoint_seconds=arguments.checkpoint_every,
    ).run()


def _train_skin(arguments: argparse.Namespace) -> None:
    from ..io.outputs import check_outputs
    from ..prior.skin import BUNDLED_SKIN
    from ..training.skin import train_skin_file

    given = {name: value for name in OVERRIDES if (value := getattr(arguments, name)) is not None}
    if arguments.start or arguments.compile or given.keys() - {"steps", "seed"}:
        raise LsrError("The skin network's recipe takes only --steps and --seed. Leave the other changes out.")
    check_outputs([arguments.output], [BUNDLED_SKIN], arguments.force)
    with progress_bar("Training") as progress:
        notes = train_skin_file(arguments.folder, arguments.output, progress, **given)
    print(*notes, f"Wrote {arguments.output}.")


def _recipe(arguments: argparse.Namespace, start: Path | None) -> Recipe:
    from ..prior.model_file import load_model
    from ..training.recipes import PRESETS, preset_for

    if start is None:
        recipe = PRESETS[arguments.preset or "bundled"]
    else:
        recipe = PRESETS[arguments.preset] if arguments.preset else preset_for(load_model(start)[0].architecture)
        recipe = recipe.for_fine_tuning()
    return dataclasses.replace(recipe, **{n: value for n in OVERRIDES if (value := getattr(arguments, n)) is not None})
