"""Time the `lsr` command on long, large and differently scanned inputs that it generates itself.

    python Testing/benchmarks/scaling.py [WORD ...]

With words, only the jobs whose names contain one of them run.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from lsr_ct import Grid, Rays, ScanGeometry, Volume, make_projector
from lsr_ct.io.sinograms import write_geometry
from lsr_ct.io.write import write_volume
from lsr_ct.simulation.phantom import torso
from lsr_ct.simulation.sample import make_sample
from lsr_ct.tomo.geometry import even_angles

FAN = {"bins": 736, "bin_mm": 1.35, "source_to_centre_mm": 595, "source_to_detector_mm": 1071}
RAYS = {
    "parallel": Rays.parallel(720, 500, 1.0),
    "flat fan": Rays(beam="fan-flat", angles=even_angles(720, 360), **FAN),
    "curved fan": Rays(beam="fan-curved", angles=even_angles(720, 360), **FAN),
    "short fan": Rays(beam="fan-flat", angles=even_angles(480, 240), **FAN),
}


def volume_job(folder, task, size, slices):
    sample = make_sample(size=size, metal=task == "metal", truncation=task == "truncation")
    write_volume(Volume(sample.voxels[1 + np.arange(slices) % 3], sample.affine), folder / "in.nrrd")
    return [task, folder / "in.nrrd", folder / "out.nrrd"]


def sinogram_job(folder, task, rays, slices):
    grid = Grid.square(512, 0.9)
    images = torso(grid, 120 + 2.0 * np.arange(slices)) / 1000 + 1
    images += (task == "metal") * 12 * (grid.distance_mm((55, 20)) < 4)
    np.save(folder / "in.npy", 0.02 * make_projector(grid, rays).project(torch.from_numpy(images)).numpy())
    np.save(folder / "mask.npy", np.broadcast_to(abs(rays.distances_mm) < 100, (slices, *rays.shape)))
    write_geometry(ScanGeometry(rays, 2.0, 0.02), folder / "scan.json")
    choice = ["--metal"] if task == "metal" else ["--measured", folder / "mask.npy"]
    return ["sinogram", folder / "in.npy", folder / "out.nrrd", "--geometry", folder / "scan.json", *choice]


def jobs():
    for task in ("metal", "truncation"):
        for size, slices in ((512, 32), (512, 320), (1024, 16)):
            yield f"{task}, {size} px, {slices} slices", volume_job, (task, size, slices)
        for name, rays in RAYS.items():
            yield f"{task}, {name} sinogram, 16 slices", sinogram_job, (task, rays, 16)


def main(words):
    for name, prepare, arguments in jobs():
        if words and not any(word in name for word in words):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            # A forked child would be charged with this process's memory, so GNU time starts the command.
            call = ["time", "-f", "%M", "lsr", *map(os.fspath, prepare(Path(scratch), *arguments)), "--device", "cpu"]
            began = time.perf_counter()
            done = subprocess.run(call, capture_output=True, text=True, check=True)
            seconds, gib = time.perf_counter() - began, int(done.stderr.split()[-1]) / 2**20
        print(
            f"{name}: {seconds:.1f} s, {seconds / arguments[-1]:.2f} s a slice, {gib:.2f} GiB. {done.stdout.strip()}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
