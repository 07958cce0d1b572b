"""`lsr evaluate`: compare the methods on simulated damage to clean scans."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..errors import LsrError
from ..evaluation.plan import EXPERIMENTS, METHODS, STUDIES, Plan
from ..settings import CHOICES, Settings
from .options import add_command, add_force_option, progress_bar

SETTINGS = ("model", "refiner", "steps", "seed", "device")


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "evaluate", "compare the methods on simulated damage", "lsr evaluate clean-scans")
    parser.description = "Damage clean scans, correct them by each method, and write tables and a page."
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="clean scans that the model was not trained on")
    parser.add_argument(
        "output", type=Path, nargs="?", default=Path("lsr-evaluation"), metavar="OUTPUT", help="default: lsr-evaluation"
    )
    for name, choices, remark in (
        ("methods", tuple(METHODS), "lsr-paper takes most of the time"),
        ("experiments", (*EXPERIMENTS, *STUDIES), "the last two are pictures of the prior"),
    ):
        text = f"any of {', '.join(choices)} (default: all; {remark})"
        parser.add_argument(f"--{name}", nargs="+", choices=choices, metavar="NAME", help=text)
    parser.add_argument("--slices", type=int, default=Plan.slices, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument(
        "--size", type=int, default=Plan.size, metavar="PIXELS", help="over 500 mm (default: %(default)s)"
    )
    parser.add_argument("--model", metavar="FILE", help="a model file to use in place of the bundled one")
    parser.add_argument("--refiner", metavar="FILE", help="likewise for the network that finishes a metal correction")
    parser.add_argument("--unet", metavar="FILE", help="add this model from `lsr train --preset sinogram-unet`")
    parser.add_argument("--steps", type=int, metavar="N", help="the most search steps for a slice, for a quick try")
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the choice of scans, the damage and the search"
    )
    parser.add_argument("--device", choices=CHOICES["device"], default="auto", help="auto takes CUDA if it works")
    add_force_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..evaluation.evaluate import evaluate
    from ..evaluation.report import FILES, write_report
    from ..io.outputs import check_outputs

    if "sinogram-unet" in (arguments.methods or ()) and not arguments.unet:
        raise LsrError("No sinogram U-Net is bundled. Give --unet a file from `lsr train --preset sinogram-unet`.")
    plan = Plan(
        experiments=tuple(arguments.experiments or Plan.experiments),
        methods=tuple(arguments.methods or Plan.methods),
        slices=arguments.slices,
        size=arguments.size,
        unet=arguments.unet,
        settings=Settings(**{name: getattr(arguments, name) for name in SETTINGS}),
    )
    check_outputs([arguments.output / name for name in FILES], force=arguments.force)
    with progress_bar("Evaluating") as progress:
        findings = evaluate(arguments.folder, plan, progress)
    write_report(findings, arguments.output)
    for name in plan.trials:
        print(EXPERIMENTS[name].title)
        for row in findings.table(name):
            print(f"  {row[0]:<22}" + "".join(f"{cell.replace('±', '+-'):>18}" for cell in row[1:]))
    print(*findings.notes, f"Slices: {findings.slices.total()}. Open {arguments.output / FILES[0]}.", sep="\n")
