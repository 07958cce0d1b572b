"""Correct implants that XCIST scanned and reconstructed, so that none of our physics or geometry is involved.

    python Testing/benchmarks/xcist.py VALIDATION_FOLDER WORK_FOLDER

Needs `gecatsim` on the path. WORK_FOLDER keeps the scans for the next run, and receives a picture.
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import gecatsim
import numpy as np
from gecatsim.reconstruction.pyfiles.recon import recon_direct
from lsr_ct import Grid, Settings, correct_metal
from lsr_ct.io.pictures import Tile, write_sheet
from lsr_ct.io.read import read_volume
from scipy import ndimage

CASES = {  # slab: (material, discs as (down, right, radius) in mm)
    "03-hip": ("Co", [(2, 107, 12)]),
    "06-abdomen": ("Ti", [(down, right, 3) for down in range(45, 85, 2) for right in (-22, 4)]),
    "08-chest": ("Fe", [(88, -32, 3), (88, 4, 3)]),
    "02-jaw": ("Ag", [(-92, 0, 2.5), (-90, 30, 2.5)]),
}


def scan(name, fractions, pixel_mm):
    """XCIST's generic scanner at 120 kVp, with its water correction and its standard kernel."""
    if os.path.exists(f"{name}.npy"):
        return np.load(f"{name}.npy")
    for material, fraction in fractions.items():
        np.repeat(fraction[None], 3, 0).astype(np.float32).tofile(f"{name}.{material}")
    each = {"cols": 512, "rows": 512, "slices": 3, "x_offset": 256.5, "y_offset": 256.5, "z_offset": 2}
    each |= {"x_size": pixel_mm, "y_size": pixel_mm, "z_size": 5, "volumefractionmap_datatype": "float"}
    phantom = {key: [value] * len(fractions) for key, value in each.items()} | {"n_materials": len(fractions)}
    phantom |= {"mat_name": list(fractions), "volumefractionmap_filename": [f"{name}.{m}" for m in fractions]}
    Path(f"{name}.json").write_text(json.dumps(phantom))
    ct = gecatsim.CatSim()
    ct.resultsName, ct.phantom.filename, ct.phantom.scale = name, os.path.abspath(f"{name}.json"), 1.0
    ct.phantom.callback, ct.phantom.projectorCallback = "Phantom_Voxelized", "C_Projector_Voxelized"
    ct.protocol.mA, ct.protocol.maxPrep = 800, -1
    ct.scanner.detectorRowsPerMod = ct.scanner.detectorRowCount = 2
    ct.physics.rowSampleCount = ct.physics.srcYSampleCount = ct.physics.viewSampleCount = 1
    ct.physics.energyCount, ct.physics.callback_post_log, ct.physics.EffectiveMu = 12, "Prep_BHC_Accurate", 0.2
    ct.physics.BHC_poly_order, ct.physics.BHC_max_length_mm, ct.physics.BHC_length_step_mm = 3, 500, 25
    ct.physics.BHC_vec_fname = "water.npy"
    ct.recon.fov, ct.recon.sliceThickness = 512 * pixel_mm, 0.568
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ct.run_all()
        hu = recon_direct(ct)[:, :, 0]
    np.save(f"{name}.npy", np.rint(hu).clip(-1024, 3071).astype(np.int16))
    return np.load(f"{name}.npy")


def main(slabs, work):
    work.mkdir(exist_ok=True)
    os.chdir(work)
    sheet = []
    for name, (material, discs) in CASES.items():
        volume = read_volume(slabs / f"{name}.nrrd")
        pixel_mm, density = float(volume.spacing[0]), (volume.voxels[1] / 1000 + 1).clip(0, 3)
        grid = Grid.square(512, pixel_mm)
        bone = ((density - 1.1) / 1.4).clip(0, 1)
        tissues = {"water": density * (1 - bone), "bone": density * bone / 2.5}
        tissues = {key: value * (grid.distance_mm() < 240) for key, value in tissues.items()}
        metal = np.max([((radius - grid.distance_mm(at)) / pixel_mm + 0.5).clip(0, 1) for *at, radius in discs], 0)
        truth = scan(f"{name}-clean", tissues, pixel_mm)
        spoiled = scan(name, {key: value * (1 - metal) for key, value in tissues.items()} | {material: metal}, pixel_mm)
        results = {"uncorrected": spoiled}
        for method in ("nmar", "lsr"):
            results[method] = correct_metal(
                spoiled, Settings(method=method), spacing_mm=(pixel_mm, pixel_mm, 1)
            ).volume.voxels[0]
        body = ndimage.binary_fill_holes(ndimage.binary_opening(truth > -500, iterations=3))
        tissue = body & (ndimage.distance_transform_edt(metal == 0) * pixel_mm > 2)
        errors = {key: np.sqrt(np.mean((hu - truth.astype(float))[tissue] ** 2)) for key, hu in results.items()}
        print(name, material, *(f"{key} {value:.0f}" for key, value in errors.items()), flush=True)
        sheet.append([Tile(hu[100:412], key) for key, hu in ({"without metal": truth} | results).items()])
    write_sheet(sheet, Path("xcist.png"))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
