"""Cone-beam scans of ellipsoids, whose line integrals are exact and owe nothing to the product's projectors."""

import dataclasses
import json

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings, strategies
from lsr_ct.cli.main import main
from lsr_ct.errors import LsrError
from lsr_ct.io.sinograms import read_geometry, write_geometry
from lsr_ct.pipelines.cone import correct_projections
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo import cone as fdk
from lsr_ct.tomo import measurement as panel
from lsr_ct.tomo.cone import ConeProjector
from lsr_ct.tomo.geometry import ConeGeometry, Grid, Rays, centred, even_angles, z_interpolation
from lsr_ct.tomo.inpainting import interpolate_shadow
from scipy import ndimage

MU, SOURCE_MM, LONG = 0.02, 500.0, 1e4
# The centre (x, y, z) in ASTRA's axes, the half axes, and the attenuation that each adds, relative to water.
HEAD = [((0, 0, 0), (80, 64, LONG), 1.0), ((40, 20, 22), (14, 14, 9), 0.5), ((-30, -25, -8), (16, 12, 12), -0.3)]
BONE, METAL = ((25, -22, 24), (16, 16, 14), 0.6), ((45, 12, 26), (5, 5, 5), 12.0)


def scanner(angles=None, bins=72, bin_mm=6.0, offset_mm=0.0, **cone):
    distances = {"source_to_centre_mm": SOURCE_MM, "source_to_detector_mm": 2 * SOURCE_MM}
    angles = angles or even_angles(200, 360)
    rays = Rays(beam="fan-flat", angles=angles, bins=bins, bin_mm=bin_mm, offset_mm=offset_mm, **distances)
    return ConeGeometry(**{"rays": rays, "row_mm": 6.0, "slice_mm": 3.0, "mu_water_per_mm": MU} | cone)


def narrowed(cone, bins):
    return dataclasses.replace(cone, rays=dataclasses.replace(cone.rays, bins=bins))


def scan(ellipsoids, cone, rows=28):
    angle, rays = np.array(cone.rays.angles)[:, None], cone.rays
    u, v = centred(rays.bins, rays.bin_mm) + rays.offset_mm, centred(rows, cone.row_mm) + cone.row_offset_mm
    sin, cos, far = np.sin(angle), np.cos(angle), rays.source_to_detector_mm
    source = np.stack([sin, -cos, 0 * sin], -1) * SOURCE_MM
    way = np.stack(np.broadcast_arrays(u * cos - far * sin, u * sin + far * cos, v[:, None, None]), -1)
    way, total = way / np.linalg.norm(way, axis=-1, keepdims=True), 0
    for centre, axes, value in ellipsoids:
        start, step = (source - centre) / axes, way / axes
        a, b, c = (np.einsum("...i,...i", *pair) for pair in ((step, step), (step, start), (start, start)))
        total = total + value * 2 * np.sqrt((b * b - a * (c - 1)).clip(0)) / a
    return (total * MU).astype(np.float32)


def draw(ellipsoids, x, y, z):
    return sum(
        value * (sum(((p - c) / a) ** 2 for p, c, a in zip((x, y, z), centre, axes, strict=True)) < 1)
        for centre, axes, value in ellipsoids
    )


def truth(ellipsoids, volume):
    """HU where the volume says that its voxels lie, and the voxels of the body that are clear of any edge."""
    x, posterior, z = np.tensordot(volume.affine[:3, :3], np.indices(volume.voxels.shape)[::-1], 1)
    hu = draw(ellipsoids, *(np.array([x, posterior, z]).T + volume.affine[:3, 3]).T * [[[[1]]], [[[-1]]], [[[1]]]])
    flat = ndimage.maximum_filter(hu, 3) == ndimage.minimum_filter(hu, 3)
    return (hu - 1) * 1000, flat & (hu > 0.5)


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


def test_layers_of_depth_draw_no_rings(monkeypatch):
    cone = scanner()
    projections = scan(HEAD, cone)
    usual = correct(projections, cone).volume.voxels
    monkeypatch.setattr(fdk, "layer_count", lambda *_: 100)
    assert abs(usual - correct(projections, cone).volume.voxels)[18:24].mean() < 0.25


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


def test_forward_projection_matches_the_exact_integrals():
    cone, grid, z_mm = scanner(even_angles(9, 360), row_offset_mm=40), Grid.square(96, 2.0), centred(60, 2.0) + 20
    balls = [((45, 20, 30), (25, 20, 12), 1.0), ((-40, -10, 5), (18, 25, 20), 1.0)]
    images = torch.tensor(draw(balls, centred(96, 2.0), -centred(96, 2.0)[:, None], z_mm[:, None, None]))
    projector = ConeProjector(grid, z_mm, 2.0, cone.rays, cone.heights_mm(28), torch.device("cpu"))
    exact = scan(balls, cone) / MU
    error = projector.project(images).numpy() - exact
    assert abs(error).sum() < 0.04 * exact.sum()
    assert abs(error.sum()) < 0.01 * exact.sum()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(strategies.integers(1, 9), strategies.floats(-20, 20), strategies.floats(0, 9))
def test_interpolation_along_z_keeps_a_constant(count, place_mm, thickness_mm):
    weights = z_interpolation(centred(4, 1.3) + place_mm, centred(count, 2.0), thickness_mm)
    assert weights.min() >= 0
    assert weights.sum(1) == pytest.approx(1, abs=1e-5)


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
    monkeypatch.setattr(panel, "_MOST_BYTES", 0)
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
    recorded = {entry.index for entry in result.record.slices}
    assert set(np.flatnonzero(metal.any((1, 2)))) <= recorded <= set(range(3, 11))


def test_dead_columns_beside_the_trace_do_not_spoil_it(implant):
    cone, tissue, hardened, crossing = implant
    measured = np.broadcast_to(np.arange(96) % 9 > 1, cone.rays.shape)
    result = correct(
        np.where(measured, hardened, np.nan), cone, method="nmar", metal=True, measured=measured, keep_sinogram=True
    )
    assert abs(result.sinogram - tissue)[crossing & measured].mean() < 2.5 * MU


def test_a_shadow_is_bridged_the_shorter_way():
    values = torch.rand(1, 1, 40, generator=torch.Generator().manual_seed(0)).expand(9, 1, 40)
    trusted = torch.ones(9, 1, 40, dtype=torch.bool)
    trusted[4, :, 5:35] = False
    assert (interpolate_shadow(values * trusted, trusted, (1, 1)) - values).abs().max() < 0.04
    turned = interpolate_shadow((values * trusted).transpose(0, 2), trusted.transpose(0, 2), (1, 1))
    assert (turned.transpose(0, 2) - values).abs().max() < 0.04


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
