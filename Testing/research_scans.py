"""Small generated scans for the tests of simulation, training and evaluation."""

from functools import cache

import numpy as np
from lsr_ct.io.write import write_volume
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.geometry import Grid
from lsr_ct.volume.volume import Volume

GRID = Grid.square(96, 500 / 96)


@cache
def _person(seed, slices):
    return np.rint(torso(GRID, 84 + 6 * np.arange(slices), seed=seed)).astype(np.int16)


def person(seed=0, slices=4):
    return _person(seed, slices).copy()


def write_scan(path, hu, pixel_mm=GRID.pixel_mm[0]):
    write_volume(Volume.from_array(hu, (pixel_mm, pixel_mm, 6.0)), path)
    return path


def write_patients(folder, count=3):
    for seed in range(count):
        write_scan(folder / f"patient {seed}" / "scan.nrrd", person(seed))
    return folder
