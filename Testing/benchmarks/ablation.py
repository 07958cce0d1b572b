"""Score the acceptance cases with each start of the search.

python Testing/benchmarks/ablation.py ACCEPTANCE_FOLDER CASES KIND [--every N] [--variants NAME ...]
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from lsr_ct import Settings, correct_metal, correct_sinogram, correct_truncation
from lsr_ct.io.sinograms import read_geometry

VARIANTS = {
    "encoder": Settings(steps=0),
    "search": Settings(start="encoder"),
    "previous": Settings(),
    "paper": Settings(recipe="paper"),
}
SEARCH_STEPS = 6  # for the tasks that take none by default


def correct(kind, case, settings):
    truth = sitk.ReadImage(case / "truth.nrrd")
    if kind.startswith(("metal", "volume")) and settings.steps is None and settings.recipe != "paper":
        settings = dataclasses.replace(settings, steps=SEARCH_STEPS)
    if (case / "input.nrrd").exists():
        task = correct_metal if "metal" in kind else correct_truncation
        result = task(sitk.ReadImage(case / "input.nrrd"), settings)
    else:
        sinogram = np.load(case / "sinogram.npy")
        settings = dataclasses.replace(settings, metal="metal" in kind, fov_mm=truth.GetWidth() * truth.GetSpacing()[0])
        measured = None if settings.metal else np.load(case / "measured.npy")
        geometry = read_geometry(case / "geometry.json", sinogram.shape[1:])
        result = correct_sinogram(sinogram, geometry, settings, size=truth.GetWidth(), measured=measured)
    image = sitk.Resample(result.volume.to_image(), truth, sitk.Transform(), sitk.sitkLinear, -1000, sitk.sitkFloat32)
    return sitk.GetArrayFromImage(image), result.record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("acceptance")
    parser.add_argument("cases", type=Path)
    parser.add_argument("kind")
    parser.add_argument("--every", type=int, default=1, help="use every Nth case")
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    options = parser.parse_args()
    sys.path.insert(0, options.acceptance)
    import score

    for name in options.variants:
        if name == "paper" and options.kind.startswith("volume"):
            continue  # it needs measured rays
        rows = []
        for case in sorted((options.cases / options.kind).iterdir())[:: options.every]:
            voxels, record = correct(options.kind, case, VARIANTS[name])
            steps = np.mean([entry.steps for entry in record.slices])
            rows.append(score.figures(options.kind, case, voxels) | {"steps": steps})
        score.show(f"{options.kind} {name}", score.mean(rows))


if __name__ == "__main__":
    main()
