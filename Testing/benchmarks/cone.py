"""Measure cone-beam correction on real anatomy, projected by RTK (`pip install itk-rtk`).

    python Testing/benchmarks/cone.py CT_FOLDER WORK_FOLDER [reference truncation slabs angles metal speed]

WORK_FOLDER keeps RTK's projections for the next run, and receives pictures.
"""

import argparse
import dataclasses
import resource
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from lsr_ct.io.pictures import Tile, write_sheet
from lsr_ct.pipelines.cone import correct_projections
from lsr_ct.settings import Settings
from lsr_ct.tomo.cone import ConeProjector
from lsr_ct.tomo.extrapolation import water_cylinder
from lsr_ct.tomo.geometry import ConeGeometry, Grid, Rays, centred, even_angles
from lsr_ct.tomo.units import hounsfield
from scipy import ndimage

MU, SOURCE_MM, DETECTOR_MM, FIELD_MM = 0.02, 750.0, 1200.0, 200.0
GRID = Grid.square(256, 2.0)
INSIDE = GRID.distance_mm() < FIELD_MM / 2


def scanner(*, row_mm=3.0, height_mm=0.0, bins=384, bin_mm=1.5, arc_deg=360):
    """One view a degree. Lengths are at the axis."""
    zoom = DETECTOR_MM / SOURCE_MM
    distances = {"source_to_centre_mm": SOURCE_MM, "source_to_detector_mm": DETECTOR_MM}
    rays = Rays(beam="fan-flat", angles=even_angles(arc_deg, arc_deg), bins=bins, bin_mm=bin_mm * zoom, **distances)
    return ConeGeometry(
        rays=rays, row_mm=row_mm * zoom, row_offset_mm=height_mm * zoom, slice_mm=row_mm, mu_water_per_mm=MU
    )


def narrowed(cone, bins):
    return dataclasses.replace(cone, rays=dataclasses.replace(cone.rays, bins=bins))


def anatomy(path, slices=slice(None), repeats=6):
    """Attenuation relative to water, and the spacing (z, y, x). The end slices are repeated, as the body goes on."""
    image = sitk.ReadImage(path)
    voxels = (sitk.GetArrayFromImage(image)[slices].astype(np.float32) / 1000 + 1).clip(0)
    return np.pad(voxels, [(repeats, repeats), (0, 0), (0, 0)], "edge"), image.GetSpacing()[::-1]


def rtk_image(array, steps, middle):
    import itk

    made = itk.image_from_array(np.ascontiguousarray(array, np.float32))
    made.SetSpacing(steps)
    made.SetOrigin([at + centred(n, mm)[0] for at, n, mm in zip(middle, array.shape[::-1], steps, strict=True)])
    return made


def rtk_apply(name, cone, first, second):
    """Run one of RTK's filters. RTK turns about its y, so its arrays have their first two axes exchanged."""
    import itk
    from itk import RTK

    orbit = RTK.ThreeDCircularProjectionGeometry.New()
    for angle in np.degrees(cone.rays.angles):
        orbit.AddProjection(SOURCE_MM, DETECTOR_MM, angle, cone.rays.offset_mm, cone.row_offset_mm)
    kind = type(first) if name.startswith("FDK") else (type(first), type(first))
    step = getattr(RTK, name)[kind].New(Geometry=orbit)
    step.SetInput(0, first)
    step.SetInput(1, second)
    step.Update()
    return itk.array_from_image(step.GetOutput()).transpose(1, 0, 2).copy()


def rtk_panel(paths_mm, cone):
    return rtk_image(paths_mm.transpose(1, 0, 2), [cone.rays.bin_mm, cone.row_mm, 1], [0, 0, 0])


def rtk_volume(voxels, spacing, middle_mm):
    return rtk_image(voxels.transpose(1, 0, 2), [spacing[2], spacing[0], spacing[1]], [0, middle_mm, 0])


def project(cache, voxels, spacing, cone, rows, middle_mm=0.0):
    """`[row, view, bin]` in mm, by RTK's Joseph projector."""
    if not cache.exists():
        blank, volume = rtk_panel(np.zeros((rows, *cone.rays.shape)), cone), rtk_volume(voxels, spacing, middle_mm)
        np.save(cache, rtk_apply("JosephForwardProjectionImageFilter", cone, blank, volume))
    return np.load(cache)


def fdk(paths_mm, cone, grid=GRID, filter="shepp-logan"):
    z_mm, heights_mm = cone.slices_mm(len(paths_mm), cone.slice_mm), cone.heights_mm(len(paths_mm))
    projector = ConeProjector(grid, z_mm, cone.slice_mm, cone.rays, heights_mm, torch.device("cpu"))
    return hounsfield(projector.fbp(torch.as_tensor(paths_mm), filter).numpy())


def correct(paths_mm, cone, grid=GRID, **settings):
    return correct_projections(paths_mm * MU, cone, Settings(fov_mm=grid.size_mm[0], **settings), size=grid.shape[0])


def compare_truncated(name, paths_mm, cone, work, half=3):
    """Print each method's mean absolute error inside and outside the field, in the `2 * half` middle slices."""
    kept = abs(cone.rays.distances_mm) < FIELD_MM / 2
    narrow, cut = narrowed(cone, int(kept.sum())), paths_mm[..., kept]
    results = {method: correct(cut, narrow, method=method) for method in ("lsr", "adt", "water-cylinder")}
    images = {method: result.volume.voxels for method, result in results.items()}
    images["cylinder in each row"] = fdk(water_cylinder(torch.tensor(paths_mm), torch.tensor(kept), cone.rays), cone)
    truth, middle = fdk(paths_mm, cone), len(paths_mm) // 2
    outside, errors = ~INSIDE & (GRID.distance_mm() < 250), {}
    for method, image in images.items():
        error = abs(image - truth)[middle - half : middle + half]
        errors[method] = error[:, INSIDE].mean(), error[:, outside].mean()
    ratio = errors["lsr"][0] / min(errors["water-cylinder"][0], errors["cylinder in each row"][0])
    figures = ", ".join(f"{method} {inside:.1f}/{beyond:.0f}" for method, (inside, beyond) in errors.items())
    print(f"{name}: {figures}; ratio {ratio:.2f}.", results["lsr"].record.summary(), flush=True)
    shown = {"truth": truth, "water cylinder": images["water-cylinder"], "lsr": images["lsr"]}
    share = results["lsr"].generated.voxels
    cuts = [(np.s_[middle], (1, 1)), (np.s_[:, 128], (cone.slice_mm, 2))]
    rows = [
        [*(Tile(v[at], k, pixel_mm=mm) for k, v in shown.items()), Tile(share[at], "generated", (0, 100), mm)]
        for at, mm in cuts
    ]
    write_sheet(rows, work / f"{name}.png")
    return truth, errors


def trunk(ct):
    return anatomy(ct / "real/spine-hardware.nrrd", slice(66, 99))


def truncation(ct, work):
    """The trunk in a full turn, and in the short scan that a 20 cm field needs."""
    paths_mm = project(work / "trunk.npy", *trunk(ct), scanner(), 32)
    compare_truncated("trunk", paths_mm, scanner(), work, half=8)
    compare_truncated("trunk-225-degrees", paths_mm[:, :225], scanner(arc_deg=225), work, half=8)


def reference(ct, work):
    """Our FDK against RTK's, on the untruncated trunk at a cone angle of 6 degrees."""
    cone = scanner(height_mm=(height_mm := SOURCE_MM * np.tan(np.radians(6))))
    paths_mm = project(work / "trunk-6.npy", *trunk(ct), cone, 32, height_mm)
    blank = rtk_volume(np.zeros((6, *GRID.shape)), (3.0, 2.0, 2.0), height_mm)
    theirs = rtk_apply("FDKConeBeamReconstructionFilter", cone, blank, rtk_panel(paths_mm, cone)) * 1000 - 1000
    difference = (fdk(paths_mm, cone, filter="ram-lak")[13:19] - theirs)[:, INSIDE]
    print(f"against RTK's FDK: mean {difference.mean():.2f}, mean absolute {abs(difference).mean():.2f}", flush=True)


def slabs(ct, work):
    """Each validation slab's middle slice, drawn out along z."""
    means = []
    for path in sorted((ct / "validation").glob("*.nrrd")):
        voxels, spacing = anatomy(path, slice(1, 2), 1)
        paths_mm = project(work / f"{path.stem}.npy", voxels, (10.0, *spacing[1:]), scanner(), 2)
        means.append(list(compare_truncated(path.stem, paths_mm, scanner(), work, half=1)[1].values()))
    print("mean:", np.mean(means, 0).round(1).tolist())


def angles(ct, work):
    """The same six slices of the trunk, ever farther from the source's plane."""
    (voxels, spacing), flat = trunk(ct), None
    for degrees in (0, 3, 6, 9, 12, 15):
        cone = scanner(height_mm=(height_mm := SOURCE_MM * np.tan(np.radians(degrees))))
        paths_mm = project(work / f"trunk-{degrees}.npy", voxels, spacing, cone, 32, height_mm)
        untruncated = compare_truncated(f"cone-{degrees}", paths_mm, cone, work)[0][13:19, INSIDE]
        flat = untruncated if flat is None else flat
        print(f"  FDK itself, against the source's plane: {abs(untruncated - flat).mean():.1f}", flush=True)


SCREWS = ((5, 72, -22), (-4, 28, -7)), ((-3, 72, 22), (4, 28, 7))
RODS = ((-99, 72, -22), (99, 72, -22)), ((-99, 72, 22), (99, 72, 22))


def implant(ends, shape, spacing):
    """The share of each voxel that 6 mm pins fill. Their ends are (z, down, right) in mm."""
    places = np.stack(np.meshgrid(*map(centred, shape, spacing), indexing="ij"), -1).astype(np.float32)
    nearest = np.inf
    for head, tip in np.float32(ends):
        along = ((places - head) @ (tip - head) / np.square(tip - head).sum()).clip(0, 1)
        nearest = np.minimum(nearest, np.linalg.norm(places - head - along[..., None] * (tip - head), axis=-1))
    return (3.5 - nearest).clip(0, 1)


def implanted(ct, work, name, ends, degrees):
    """Projections with beam hardening and photon noise, their scanner, the truth and the tissue near the metal."""
    height_mm, grid = SOURCE_MM * np.tan(np.radians(degrees)), Grid.square(256, 1.0)
    cone = scanner(row_mm=1.5, height_mm=height_mm, bins=480, bin_mm=1.0)
    tissue_mm = project(work / f"tissue-{degrees}.npy", *trunk(ct), cone, 40, height_mm)
    pins = implant(ends, (100, 160, 64), (1, 1, 1))
    metal_mm = project(work / f"{name}-{degrees}.npy", pins, (1, 1, 1), cone, 40, height_mm)
    hardened = np.exp(-metal_mm[..., None] * [0.6, 0.25, 0.11]) @ [0.3, 0.4, 0.3]
    counts = np.random.default_rng(0).poisson(1e6 * np.exp(-MU * tissue_mm) * hardened).clip(1)
    truth, filled = fdk(tissue_mm, cone, grid), implant(ends, (40, *grid.shape), (1.5, 1, 1)) > 0
    apart_mm = ndimage.distance_transform_edt(~filled, (1.5, 1, 1))
    judged = (apart_mm > 2) & (apart_mm < 60) & (truth > -500) & (grid.distance_mm() < FIELD_MM / 2)
    judged[:10] = judged[30:] = judged[~filled.any((1, 2))] = False
    return (-np.log(counts / 1e6) / MU).astype(np.float32), cone, grid, truth, judged


def metal(ct, work):
    """The RMS error in the tissue within 60 mm of the metal."""
    cases = [("screws", SCREWS, 0, 480), ("screws", SCREWS, 6, 480), ("rods", RODS, 0, 480), ("rods", RODS, 6, 480)]
    for name, ends, degrees, bins in [*cases, ("screws", SCREWS, 6, 200), ("rods", RODS, 6, 200)]:
        paths_mm, cone, grid, truth, judged = implanted(ct, work, name, ends, degrees)
        paths_mm, cone = paths_mm[..., 240 - bins // 2 : 240 + bins // 2], narrowed(cone, bins)
        results = {"metal left in": correct(paths_mm, cone, grid)}
        results |= {m: correct(paths_mm, cone, grid, metal=True, method=m) for m in ("linear", "nmar", "lsr")}
        images = {method: result.volume.voxels for method, result in results.items()}
        errors = ", ".join(f"{k} {np.sqrt(((v - truth)[judged] ** 2).mean()):.1f}" for k, v in images.items())
        print(f"{name}, {degrees} degrees, {bins} bins: {errors}.", results["lsr"].record.summary(), flush=True)
        cuts = [(np.s_[20, 66:, 33:223], (1, 1)), (np.s_[:, 178, 78:178], (1.5, 1))]
        rows = [[Tile(v[at], k, pixel_mm=mm) for k, v in {"truth": truth, **images}.items()] for at, mm in cuts]
        write_sheet(rows, work / f"{name}-{degrees}-{bins}.png")


def speed(ct, work):
    """A clinical size: 360 views of 384 x 512 pixels over a 20 cm field, into 150 slices of 512 x 512."""
    paths_mm = project(work / "trunk.npy", *trunk(ct), scanner(), 32)
    cone = dataclasses.replace(scanner(row_mm=150 / 384, bins=512, bin_mm=FIELD_MM / 512), slice_mm=1.0)
    stored = np.lib.format.open_memmap(work / "large.npy", "w+", np.float32, (384, 360, 512))
    for index, row in enumerate(stored):
        row[:] = [np.interp(cone.rays.detector_mm, scanner().rays.detector_mm, v) * MU for v in paths_mm[index // 12]]
    for method in ("water-cylinder", "lsr"):
        began = time.perf_counter(), time.process_time()
        correct_projections(stored, cone, Settings(method=method), size=512)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
        print(f"{method}: {wall:.0f} s ({cpu:.0f} s of CPU), peak {peak_gb:.1f} GB with the mapped file", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (reference, truncation, slabs, angles, metal, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ct", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("studies", nargs="*", default=list(studies))
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True, parents=True)
    for name in arguments.studies:
        studies[name](arguments.ct, arguments.work)
