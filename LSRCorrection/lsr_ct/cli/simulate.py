"""`lsr simulate`: damage a clean volume."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import LsrError
from ..settings import CHOICES, Settings
from ..simulation.materials import METALS
from .options import add_command, add_force_option, add_volume_options, progress_bar

if TYPE_CHECKING:
    import numpy as np

    from ..simulation.implants import Implant
    from ..simulation.scanner import Pose


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(
        subparsers, "simulate", "damage a clean volume", "lsr simulate clean.nrrd damaged --metal screws"
    )
    parser.description = "Rescan a clean volume. Write the damaged volume, its sinogram and the truth."
    parser.add_argument("input", type=Path, metavar="INPUT", help="a volume file or a DICOM folder")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the results go")
    parser.add_argument("--series", help="which series of a DICOM folder that holds several")
    group = parser.add_argument_group("damage (one or more)")
    group.add_argument("--fom-radius", type=float, metavar="MM", help="truncate to this radius; the paper's is 75")
    group.add_argument("--extrapolate", action="store_true", help="let the scanner extend truncated views itself")
    group.add_argument("--metal", choices=("screws", "ball", "fillings"), help="put these into the largest bone")
    group.add_argument(
        "--implant",
        action="append",
        default=[],
        type=float,
        nargs="+",
        metavar="MM",
        help="a disc, DIAMETER RIGHT DOWN, or a rod, DIAMETER RIGHT DOWN RIGHT DOWN, from the image's middle",
    )
    group.add_argument("--material", choices=METALS, help="default: the usual one for --metal, titanium for --implant")
    group.add_argument("--arc", type=float, metavar="DEGREES", help="measure only the views within this angle")
    group.add_argument("--view-step", type=int, default=1, metavar="N", help="measure only every Nth view")
    group = parser.add_argument_group("patient")
    group.add_argument("--shift", type=float, nargs="*", metavar="MM", help="RIGHT DOWN; alone, 25 to 50 mm at random")
    group.add_argument(
        "--enlarge", type=float, nargs="?", const=[], default=1.0, metavar="FACTOR", help="alone, 1.1 to 1.2 at random"
    )
    group = parser.add_argument_group("scanner")
    group.add_argument("--beam", choices=("parallel", "fan-flat", "fan-curved"), default="parallel")
    for name, default, metavar, text in (
        ("views", 720, "N", "over half a turn, or a whole one for a fan"),
        ("bins", 500, "N", "detector elements"),
        ("size", 512, "PIXELS", "of the reconstruction"),
        ("fov", 500.0, "MM", "width of the reconstruction and of the whole detector's field"),
        ("kvp", 120.0, "KV", "tube voltage, for metal"),
        ("photons", 1e6, "N", "counts of a bin with nothing in the beam, for metal"),
        ("seed", 0, "N", "of everything random"),
    ):
        text = f"{text} (default: {default:g})"
        group.add_argument(f"--{name}", type=type(default), default=default, metavar=metavar, help=text)
    group.add_argument("--device", choices=CHOICES["device"], default="auto", help="auto takes CUDA if it works")
    add_volume_options(parser)
    add_force_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import dataclasses

    import numpy as np

    from ..device import choose_device
    from ..io.outputs import check_outputs
    from ..io.read import read_volume
    from ..simulation.implants import place_implants
    from ..simulation.scanner import Damage, place
    from ..simulation.simulate import FILES, Simulation, simulate
    from ..volume.stack import Stack

    damage = Damage(
        fom_radius_mm=arguments.fom_radius,
        implants=tuple(_implant(numbers, arguments.material or "titanium") for numbers in arguments.implant),
        arc_deg=arguments.arc,
        view_step=arguments.view_step,
    )
    if damage == Damage() and not arguments.metal:
        raise LsrError("No damage is asked for. Give --fom-radius, --metal, --implant, --arc or --view-step.")
    damage = dataclasses.replace(
        damage, extrapolate=arguments.extrapolate, kvp=arguments.kvp, photons=arguments.photons
    )
    random = np.random.default_rng(abs(arguments.seed))
    scanner = {name: getattr(arguments, name) for name in ("beam", "views", "bins", "size")}
    simulation = Simulation(pose=_pose(arguments, random), fov_mm=arguments.fov, seed=abs(arguments.seed), **scanner)
    check_outputs([arguments.folder / name for name in FILES], [arguments.input], arguments.force)

    settings = Settings.from_dict({name: getattr(arguments, name, None) for name in ("slices", "air", "water")})
    stack = Stack(read_volume(arguments.input, arguments.series), settings)
    indices, grid = stack.chosen(settings.slices), simulation.grid
    if arguments.metal:
        middle = place(stack.hu([indices[len(indices) // 2]]), stack.grid, grid, simulation.pose, stack.roll)[0].numpy()
        placed = place_implants(middle, grid, arguments.metal, random, arguments.material)
        damage = dataclasses.replace(damage, implants=damage.implants + placed)
    simulation, device = dataclasses.replace(simulation, damage=damage), choose_device(settings.device)
    with progress_bar("Scanning") as progress:
        simulate(stack, indices, simulation, arguments.folder, device, progress)
    print(f"Wrote {', '.join(FILES)} into {arguments.folder}.")


def _pose(arguments: argparse.Namespace, random: np.random.Generator) -> Pose:
    from ..simulation.scanner import Pose, random_scale, random_shift

    shift = [0.0, 0.0] if arguments.shift is None else arguments.shift or random_shift(random)
    if len(shift) != 2:
        raise LsrError("--shift takes two numbers, RIGHT DOWN, or none for a random shift. Correct it.")
    return Pose((shift[0], shift[1]), random_scale(random) if arguments.enlarge == [] else arguments.enlarge)


def _implant(numbers: list[float], material: str) -> Implant:
    from ..simulation.implants import Implant

    if len(numbers) not in (3, 5):
        raise LsrError("--implant takes DIAMETER RIGHT DOWN, and for a rod a second RIGHT DOWN. Correct it.")
    return Implant((numbers[1], numbers[2]), (numbers[-2], numbers[-1]), numbers[0], material)
