import json

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from cone_scenes import BONE, HEAD, LONG, METAL, MU, SOURCE_MM, narrowed, scan, scanner, truth
from lsr_ct.cli.main import main
from lsr_ct.errors import LsrError
from lsr_ct.io.sinograms import read_geometry, write_geometry
from lsr_ct.pipelines.cone import correct_projections
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo import measurement
from lsr_ct.tomo.geometry import Grid, centred, even_angles
from scipy import ndimage


def correct(projections, cone, size=64, fov_mm=192, method="water-cylinder", metal=False, **more):
    return correct_projections(
        projections, cone, Settings(fov_mm=fov_mm, method=method, metal=metal), size=size, **more
    )


UNEVEN = tuple(np.random.default_rng(0).permutation(np.radians(np.arange(0, 360, 0.9) + np.sin(np.arange(400)) / 3)))


@pytest.mark.parametrize(
    "cone",
    [
        pytest.param(scanner(), id="full turn"),
        pytest.param(scanner(even_angles(130, 210)), id="short scan"),
        pytest.param(scanner(tuple(2 - a for a in even_angles(130, 215))), id="short scan backwards"),
        pytest.param(scanner(bins=44, offset_mm=84), id="offset detector"),
        pytest.param(scanner(bins=44, offset_mm=-84, row_offset_mm=12, slice_mm=2.0), id="other offsets"),
        pytest.param(scanner(UNEVEN), id="uneven angles in any order"),
        pytest.param(
            scanner(bins=216, bin_mm=2.0, row_mm=2.0, row_offset_mm=14, slice_mm=3.0),
            id="bins and rows finer than voxels",
        ),
    ],
)
def test_fdk_puts_the_right_values_in_the_right_places(cone):
    result = correct(scan(HEAD, cone, 28 if cone.row_mm > 2 else 64), cone)
    hu, flat = truth(HEAD, result.volume)
    errors = abs(result.volume.voxels - hu)
    for value in (-300, 0, 500):
        assert errors[flat & (abs(hu - value) < 1)].mean() < (8 if value == 0 else 20)
    assert not result.record.slices


def test_rays_past_the_last_row_count_as_generated():
    result = correct(scan(HEAD, scanner()), scanner())
    assert not result.generated.voxels[6:-6, 8:-8, 8:-8].any()
    assert result.generated.voxels[[0, -1], 32, 4].min() > 25
    assert result.record.summary().startswith("No ray is missing") and len(result.record.notes) == 1


def test_a_wide_cone_is_noted_and_a_long_cylinder_stays_exact():
    cone = scanner(row_offset_mm=300)
    result = correct(scan(HEAD[:1], cone, 4), cone)
    assert abs(result.volume.voxels[:, 22:42, 22:42].mean()) < 3
    assert "17 degrees" in result.record.summary()


def test_the_prior_halves_the_water_cylinders_error_in_a_20_cm_field():
    """In the source's plane a row is a fan, and a few lines can march its rays through a generated trunk."""
    cone, grid = scanner(even_angles(200, 360), bins=360, bin_mm=3.0, row_mm=8.0, slice_mm=4.0), Grid.square(256, 2.0)
    angle = np.array(cone.rays.angles)[:, None, None]
    way, along_mm = angle - cone.rays.fan_angles[:, None], SOURCE_MM + centred(200, 2.0)
    x, y = SOURCE_MM * np.sin(angle) - along_mm * np.sin(way), along_mm * np.cos(way) - SOURCE_MM * np.cos(angle)
    places = torch.tensor(np.stack([x, -y], -1) / 256, dtype=torch.float32).view(1, -1, 200, 2)
    trunk = torch.tensor(torso(grid, [60, 180, 300], noise_hu=0)) / 1000 + 1
    sums = torch.nn.functional.grid_sample(trunk[None], places, align_corners=False).sum(-1)
    errors = {"lsr": 0, "water-cylinder": 0}
    for whole in sums.view(3, 1, 200, 360).numpy() * 2 * MU:
        untruncated = correct(whole, cone, 128, 512).volume.voxels
        for method in errors:
            result = correct(whole[..., 112:-112], narrowed(cone, 136), 128, 512, method)
            errors[method] += abs(result.volume.voxels - untruncated)[0, Grid.square(128, 4).distance_mm() < 100].mean()
            assert [(entry.index, entry.method) for entry in result.record.slices] == [(0, method)]
    assert errors["lsr"] < errors["water-cylinder"] / 2
    assert result.generated.voxels[0, 64, 64] == 0
    assert result.generated.voxels[0, 64, 114] == pytest.approx(200 / np.pi * np.arccos(100 / 201), abs=3)


def test_a_phantom_falls_back_to_water_cylinders():
    cone, tank = scanner(even_angles(240, 360), bins=100, bin_mm=4.0), [((0, 0, 0), (140, 140, LONG), 1.0)]
    result = correct(scan(tank, cone, 3), cone, method="lsr")
    assert {entry.method for entry in result.record.slices} == {"water-cylinder"}
    assert "does not fit" in result.record.summary()
    assert abs(result.volume.voxels[1, 16:48, 16:48]).mean() < 15


@pytest.mark.parametrize("method", ["water-cylinder", "adt"])
def test_air_beside_the_end_of_a_truncated_object_stays_empty(method):
    cone, cut = scanner(row_mm=2.0), abs(centred(72)) < 20
    whole = scan(HEAD[:1], cone, 12) * (np.arange(12) < 6)[:, None, None].astype(np.float32)
    measured = np.broadcast_to(cut, whole.shape)
    errors = abs(correct(whole * cut, cone, method=method, measured=measured, keep_sinogram=True).sinogram - whole) / MU
    assert errors[6:].mean() < 0.25 * errors[:6].mean() + 0.5
    assert errors[:6].mean() < 0.4 * (whole[:6] * ~cut).mean() / MU


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_measured_rays_are_kept_bit_for_bit_and_dead_pixels_are_filled(dtype, monkeypatch):
    monkeypatch.setattr(measurement, "_MOST_BYTES", 0)
    cone, random = scanner(), np.random.default_rng(1)
    whole = scan(HEAD, cone, 8).astype(dtype) * dtype(1 + 1e-9)
    measured = np.broadcast_to(random.random((8, 1, 72)) > 0.03, whole.shape)
    result = correct(np.where(measured, whole, np.nan), cone, measured=measured, keep_sinogram=True)
    assert isinstance(result.sinogram, np.memmap)
    assert np.array_equal(result.sinogram[measured], whole[measured])
    assert abs(result.sinogram - whole)[~measured].mean() < 2 * MU
    assert np.isfinite(result.volume.voxels).all()


def test_missing_views_are_generated():
    cone = scanner(even_angles(30, 360))
    result = correct_projections(scan(HEAD[:1], cone, 1), cone, Settings(fov_mm=192, steps=0), size=64)
    assert result.record.slices[0].task == "missing-rays"
    assert result.generated.voxels[0, 32, 32] > 80
    assert abs(result.volume.voxels[0, 22:42, 22:42]).mean() < 30


@pytest.fixture(scope="module")
def implant():
    """Metal so far from the source's plane that its shadow crosses several rows, and hardens the beam."""
    cone = scanner(bins=96, bin_mm=4.0, row_mm=4.0, row_offset_mm=52, slice_mm=2.0)
    tissue, metal = scan([HEAD[0], BONE], cone, 14), scan([METAL], cone, 14)
    return cone, tissue, tissue + np.log1p(2 * metal) * 0.8, metal > 0


@pytest.mark.parametrize("method", ["linear", "nmar", "lsr"])
def test_metal_is_traced_across_rows_and_put_back(implant, method):
    cone, tissue, hardened, crossing = implant
    result = correct(hardened, cone, 96, method=method, metal=True, keep_sinogram=True)
    changed = result.sinogram != hardened
    assert changed[crossing].mean() > 0.995
    assert changed.sum() < 4 * crossing.sum()
    assert abs(result.sinogram - tissue)[crossing].mean() < 2.5 * MU
    metal = truth([METAL], result.volume)[0] > 0
    far = ~ndimage.binary_dilation(metal, iterations=3) & metal.any((1, 2))[:, None, None]
    clean, before = (correct(projections, cone, 96).volume.voxels for projections in (tissue, hardened))
    assert abs(result.volume.voxels - clean)[far].mean() < abs(before - clean)[far].mean() / 3
    assert np.median(result.volume.voxels[metal]) > 3000
    assert np.median(result.generated.voxels[metal]) == 0 < np.median(result.generated.voxels[far])
    assert {entry.method for entry in result.record.slices} == {method}
    recorded = {entry.index for entry in result.record.slices}
    assert set(np.flatnonzero(metal.any((1, 2)))) <= recorded <= set(range(3, 11))


def test_dead_columns_beside_the_trace_do_not_spoil_it(implant):
    cone, tissue, hardened, crossing = implant
    measured = np.broadcast_to(np.arange(96) % 9 > 1, cone.rays.shape)
    result = correct(
        np.where(measured, hardened, np.nan), cone, method="nmar", metal=True, measured=measured, keep_sinogram=True
    )
    assert abs(result.sinogram - tissue)[crossing & measured].mean() < 2.5 * MU


def test_a_thin_tip_on_solid_metal_is_traced_and_kept():
    cone = scanner(bins=96, bin_mm=2.0, row_mm=2.0, slice_mm=1.0)
    head, tip = ((-12, 0, 0), (7, 7, LONG), 9.0), ((8, 0, 0), (22, 1.3, LONG), 9.0)
    projections = scan([((0, 0, 0), (42, 42, LONG), 1.0), head, tip], cone, 2)
    result = correct(projections, cone, 96, 96, "linear", metal=True, keep_sinogram=True)
    assert (result.sinogram != projections)[scan([tip], cone, 2) > 0.1].mean() > 0.98
    assert result.volume.voxels[:, 47:49, 46:70].min() > 3000


def test_a_streak_as_bright_as_metal_is_removed():
    cone = scanner(bins=96, bin_mm=2.0, row_mm=2.0, slice_mm=1.0)
    projections = scan([((0, 0, 0), (42, 42, LONG), 1.0), ((-12, 0, 0), (7, 7, LONG), 20.0)], cone, 2)
    projections[:, 50, 47:49] += 50
    before, after = (correct(projections, cone, 96, 96, "linear", metal).volume.voxels for metal in (False, True))
    assert before[:, 47:49, 52:80].min() > 3000
    assert abs(after[:, 47:49, 52:80]).max() < 100


def test_without_metal_no_ray_changes(implant):
    cone, tissue, *_ = implant
    result = correct(tissue, cone, method="lsr", metal=True, keep_sinogram=True)
    assert np.array_equal(result.sinogram, tissue)
    assert "No metal" in result.record.summary()


def test_progress_rises_to_its_total(implant):
    calls = []
    correct(
        implant[2][..., 16:-16],
        narrowed(implant[0], 64),
        method="nmar",
        metal=True,
        progress=lambda *call: calls.append(call),
    )
    assert calls == sorted(calls)
    assert calls[0][0] == 0
    assert calls[-3][0] < calls[-1][0] == calls[-1][1]


def test_the_command_writes_every_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cone = scanner(bins=44, row_offset_mm=12.0)
    projections = scan(HEAD, cone, 6)
    np.save("in.npy", projections)
    write_geometry(cone, "g.json")
    assert read_geometry("g.json", cone.rays.shape).heights_mm(6) == pytest.approx(cone.heights_mm(6))
    outputs = "--generated map.nrrd --record record.json --completed rays.npy"
    assert not main(f"sinogram in.npy out.nrrd --geometry g.json --size 64 --fov 192 --method adt {outputs}".split())
    for name in ("out.nrrd", "map.nrrd"):
        image = sitk.ReadImage(name)
        assert (image.GetSize(), image.GetOrigin()) == ((64, 64, 6), (-94.5, -94.5, -1.5))
    assert np.array_equal(np.load("rays.npy"), projections)
    assert {(s.task, s.method) for s in Record.from_json((tmp_path / "record.json").read_text()).slices} == {
        ("truncation", "adt")
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"row_mm": None}, "lacks the key 'row_mm'"),
        ({"row_mm": -1}, "above zero"),
        ({"beam": "fan-flat"}, "'row_mm' for a fan-flat beam"),
        ({"views": 28}, r"\[row, view, bin\]"),
    ],
)
def test_a_wrong_geometry_file_names_the_cause(tmp_path, change, cause):
    write_geometry(scanner(), path := tmp_path / "g.json")
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | change).items() if v is not None}))
    with pytest.raises(LsrError, match=cause):
        read_geometry(path, (200, 72))


@pytest.mark.parametrize(
    ("projections", "cone", "cause"),
    [
        (np.zeros((200, 4, 72)), scanner(), r"needs \(rows, 200, 72\)"),
        (np.full((4, 200, 72), 4e4), scanner(), "not line integrals"),
        (np.zeros((4, 200, 72)), scanner(slice_mm=1e-6), "voxels"),
    ],
)
def test_wrong_projections_are_refused(projections, cone, cause):
    with pytest.raises(LsrError, match=cause):
        correct(projections, cone)
