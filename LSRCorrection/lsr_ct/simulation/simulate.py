"""Damage a clean volume, and write the damaged volume, the sinogram and the truth into a folder."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ..errors import LsrError
from ..io.outputs import atomic_path
from ..io.sinograms import write_geometry
from ..io.write import write_volume
from ..record import VERSION, Progress, silent
from ..tomo.backends import make_projector
from ..tomo.geometry import Beam, Grid, ScanGeometry
from ..volume.stack import Stack
from ..volume.volume import Volume
from .materials import MU_WATER_PER_MM
from .scanner import FIELD_MM, Damage, Pose, Scanner, as_line_integrals, place, scanner_rays

SIMULATION_VERSION = 1
FILES = ("damaged.nrrd", "truth.nrrd", "metal.nrrd", "sinogram.npy", "measured.npy", "geometry.json", "simulation.json")
AT_ONCE = 8  # slices, which bounds the memory


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """A scanner, the patient's pose in it, and the damage. The defaults have the paper's counts.

    Attributes:
        size: Pixels along each side of the reconstruction.
        fov_mm: Its width, which the whole detector just covers.
        seed: Seed of the photon noise.
    """

    damage: Damage = field(default_factory=Damage)
    pose: Pose = field(default_factory=Pose)
    beam: Beam = "parallel"
    views: int = 720
    bins: int = 500
    size: int = 512
    fov_mm: float = FIELD_MM
    seed: int = 0

    def __post_init__(self) -> None:
        if self.size < 16 or not 0 < self.fov_mm < math.inf:
            raise LsrError(f"The grid has {self.size} pixels over {self.fov_mm:g} mm. Give 16 or more, over a width.")

    @property
    def grid(self) -> Grid:
        return Grid.square(self.size, self.fov_mm / self.size)


def simulate(
    stack: Stack,
    indices: range,
    simulation: Simulation,
    folder: Path,
    device: torch.device,
    progress: Progress = silent,
) -> None:
    """Write `FILES`. The volumes lie where `lsr sinogram` puts its result, and not where the input did."""
    grid = simulation.grid
    rays = scanner_rays(simulation.beam, simulation.views, simulation.bins, simulation.fov_mm)
    scanner = Scanner(make_projector(grid, rays, device=device), simulation.damage)
    random = np.random.default_rng(simulation.seed)
    gaps = abs(np.diff(stack.positions_mm))
    slice_mm = float(np.median(gaps)) if len(gaps) else float(stack.volume.spacing[2 - stack.axis])
    damaged, truth = np.empty((2, len(indices), *grid.shape), np.int16)
    metal = np.empty(truth.shape, np.uint8)
    with atomic_path(folder / "sinogram.npy") as partial:
        sinogram = np.lib.format.open_memmap(partial, "w+", np.float32, (len(indices), *rays.shape))
        for start in range(0, len(indices), AT_ONCE):
            few = slice(start, start + AT_ONCE)
            scan = scanner.scan(place(stack.hu(indices[few]), stack.grid, grid, simulation.pose, stack.roll), random)
            sinogram[few] = as_line_integrals(scan.sinogram)
            damaged[few] = scanner.finished(scan)
            truth[few] = np.rint(scanner.truth(scan)).clip(-32768, 32767)
            metal[few] = (scan.metal > 0.5).cpu().numpy()
            progress(start + len(scan.sinogram), len(indices))
        measured = np.broadcast_to(scan.measured[0].cpu().numpy(), sinogram.shape)
        del sinogram  # Windows renames no file that is still mapped.
    with atomic_path(folder / "measured.npy") as partial:
        np.save(partial, measured)
    write_geometry(ScanGeometry(rays, slice_mm, MU_WATER_PER_MM), folder / "geometry.json")
    for name, voxels in (("damaged", damaged), ("truth", truth), ("metal", metal)):
        write_volume(Volume.from_array(voxels, (*grid.pixel_mm, slice_mm)), folder / f"{name}.nrrd")
    account = {"version": SIMULATION_VERSION, "release": VERSION, "slices": [indices[0], indices[-1]]}
    with atomic_path(folder / "simulation.json") as partial:
        partial.write_text(json.dumps(account | dataclasses.asdict(simulation), indent=1) + "\n")
