import dataclasses

import numpy as np
import pytest
import torch
from engine_scenes import GRID, anatomy, ellipse_rays, ellipses, hu, rms, spoil
from lsr_ct import LsrError, Rays, ScanGeometry, Settings, correct_sinogram, make_projector
from lsr_ct.metal.refiner import Refiner
from lsr_ct.metal.search import PriorSearch
from lsr_ct.tomo.geometry import even_angles
from lsr_ct.tomo.projector import metal_trace

MU = 0.02
PARALLEL = Rays.parallel(240, 240, 2.2)
FAN = Rays(
    beam="fan-flat",
    angles=even_angles(360, 360),
    bins=260,
    bin_mm=4,
    source_to_centre_mm=600,
    source_to_detector_mm=1090,
)
DISTANCE = GRID.distance_mm()
TRUTH = anatomy()[:1]
VIEW = np.arange(240)[:, None] + np.zeros(240, int)
RODS = [(-22, -55, 6, 6, 25), (22, -55, 6, 6, 25)]


def scan(rays):
    return make_projector(GRID, rays).project(torch.from_numpy(TRUTH)).numpy() * MU


def with_rods(rays):
    return spoil(torch.from_numpy(scan(rays) / MU), RODS, rays).numpy() * MU


def with_starved_rods():
    noise_mm = np.random.default_rng(0).normal(0, 150, PARALLEL.shape)
    return with_rods(PARALLEL) + MU * noise_mm * (ellipse_rays(PARALLEL, RODS) > 100)


def run(sinogram, rays, measured=None, **settings):
    chosen = Settings(**{"fov_mm": GRID.size_mm[0], "steps": 10} | settings)
    return correct_sinogram(
        sinogram, ScanGeometry(rays, 2.0, MU), chosen, size=192, measured=measured, keep_sinogram=True
    )


def plain(sinogram, rays):
    return hu(make_projector(GRID, rays).fbp(torch.from_numpy(sinogram / MU).float()))


def assert_pasted(result, sinogram, rays, measured):
    """The image is the FBP of the measured rays with the generated ones between them (Eq. 3 and 4)."""
    assert (result.sinogram[0][measured] == sinogram[0][measured]).all() and np.isfinite(result.sinogram).all()
    assert abs(result.volume.voxels - plain(result.sinogram, rays))[0][DISTANCE < 200].max() < 0.5


def error(voxels, rays, where):
    return abs(voxels - plain(scan(rays), rays))[0][where].mean()


def test_a_complete_scan_is_only_reconstructed():
    result = run(scan(FAN), FAN)
    assert error(result.volume.voxels, FAN, DISTANCE < 200) < 0.01
    assert result.record.slices == [] and result.record.model_sha256 is None and not result.generated.voxels.any()
    np.testing.assert_allclose(result.volume.affine @ [95.5, 95.5, 0, 1], [0, 0, 0, 1], atol=1e-9)


@pytest.mark.parametrize("rays", [PARALLEL, FAN], ids=["parallel", "fan"])
def test_truncation_is_filled_and_keeps_the_measured_rays(rays):
    measured = np.broadcast_to(abs(rays.distances_mm) < 80, rays.shape)
    sinogram = np.where(measured, scan(rays), np.nan).astype(np.float32)
    ours, classical = (run(sinogram, rays, measured, method=method) for method in ("lsr", "water-cylinder"))
    outside = (DISTANCE > 80) & (DISTANCE < 200)
    assert error(ours.volume.voxels, rays, outside) < 0.7 * error(classical.volume.voxels, rays, outside)
    # This oval torso is the water cylinder's best case: inside the field it errs by only 4 HU.
    assert error(ours.volume.voxels, rays, DISTANCE < 76) < 10
    assert_pasted(ours, sinogram, rays, measured)
    assert ours.generated.voxels[0, 96, 96] == 0 and ours.generated.voxels[0, 96, 23] == pytest.approx(67, abs=3)


def test_a_narrow_detector_is_extended_without_a_mask():
    narrow = dataclasses.replace(PARALLEL, bins=72)
    result = run(scan(narrow), narrow)
    assert error(result.volume.voxels, PARALLEL, DISTANCE < 76) < 25
    assert result.sinogram.shape == (1, 240, 72)


def test_a_half_fan_is_not_taken_for_truncation():
    half = dataclasses.replace(FAN, bins=150, offset_mm=220)
    result = run(scan(half), half)
    assert result.record.slices == [] and error(result.volume.voxels, FAN, DISTANCE < 150) < 3


@pytest.mark.parametrize(
    ("measured", "most_hu"),
    [(VIEW < 160, 40), (VIEW % 6 == 0, 25), (VIEW.T % 23 != 5, 5)],
    ids=["limited angle", "sparse views", "dead channels"],
)
def test_other_masks(measured, most_hu):
    result = run(scan(PARALLEL) * measured, PARALLEL, measured[None].astype(np.uint8))
    assert error(result.volume.voxels, PARALLEL, TRUTH[0] > 0.5) < most_hu
    assert (result.record.slices[0].task, result.record.slices[0].method) == ("missing-rays", "lsr")
    assert_pasted(result, scan(PARALLEL), PARALLEL, measured)


@pytest.mark.parametrize("angles", [even_angles(160, 120), even_angles(40, 180)], ids=["limited", "sparse"])
def test_views_missing_from_the_geometry_are_completed_too(angles):
    rays = dataclasses.replace(PARALLEL, angles=angles)
    assert error(run(scan(rays), rays).volume.voxels, PARALLEL, TRUTH[0] > 0.5) < 40


@pytest.mark.parametrize("rays", [PARALLEL, FAN], ids=["parallel", "fan"])
def test_metal_is_found_replaced_and_put_back(rays):
    sinogram = with_rods(rays)
    result = run(sinogram, rays, metal=True, steps=None)
    assert [(entry.task, entry.method) for entry in result.record.slices] == [("metal", "lsr")]
    clear = (TRUTH[0] > 0.5) & (ellipses(GRID, [(*rod[:2], 13, 13, 1) for rod in RODS]) == 0)
    assert error(result.volume.voxels, rays, clear) < error(plain(sinogram, rays), rays, clear) / 3
    assert (result.volume.voxels[0][ellipses(GRID, RODS) > 20] > 3000).all()
    beside = ellipse_rays(rays, [(*rod[:2], 15, 15, 1) for rod in RODS]) == 0
    assert (result.sinogram[0][beside] == sinogram[0][beside]).all()


def test_a_phantom_is_extended_by_water_cylinders():
    sinogram = ellipse_rays(PARALLEL, [(0, 0, 130, 130, 1), (30, 0, 10, 10, 0.5)])[None] * MU
    result = run(sinogram, PARALLEL, np.broadcast_to(abs(PARALLEL.distances_mm) < 90, PARALLEL.shape))
    assert result.record.slices[0].method == "water-cylinder" and "phantom" in result.record.summary()
    assert rms((result.volume.voxels - plain(sinogram, PARALLEL))[0][DISTANCE < 85]) < 15


@pytest.mark.parametrize(
    ("change", "measured", "cause"),
    [
        (lambda s: s[:, :100], None, "geometry needs"),
        (lambda s: s, np.ones((3, 3)), "mask has the shape"),
        (lambda s: s, np.zeros((240, 240)), "no measured ray"),
        (lambda s: s * np.nan, None, "not a number"),
        (lambda s: 1e5 * np.exp(-s), None, "not line integrals"),
    ],
)
def test_bad_input_names_its_cause(change, measured, cause):
    with pytest.raises(LsrError, match=cause):
        run(change(scan(PARALLEL)), PARALLEL, measured)


@pytest.mark.parametrize("rays", [PARALLEL, FAN], ids=["parallel", "fan"])
def test_zeros_beside_a_truncated_detector_need_no_mask(rays):
    measured = np.broadcast_to(abs(rays.distances_mm) < 80, rays.shape)
    found, told = (run(scan(rays) * measured, rays, mask, method="water-cylinder") for mask in (None, measured))
    assert found.record.slices and (found.volume.voxels == told.volume.voxels).all()


def test_zeros_beside_a_round_object_are_air():
    sinogram = ellipse_rays(PARALLEL, [(0, 0, 100, 100, 1)])[None] * MU
    assert "No ray is missing" in run(sinogram, PARALLEL).record.summary()


def test_rays_that_cross_only_the_metals_glow_stay_as_measured():
    sinogram = with_rods(PARALLEL)
    result = run(sinogram, PARALLEL, metal=True, steps=None)
    replaced = result.sinogram[0] != sinogram[0]
    bright = torch.from_numpy(plain(sinogram, PARALLEL) > 2800)
    assert replaced[ellipse_rays(PARALLEL, [(*rod[:4], 1) for rod in RODS]) > 1].all()
    assert replaced.sum() < 0.95 * metal_trace(bright, make_projector(GRID, PARALLEL)).sum()


def test_the_noise_of_starved_rays_does_not_reach_the_priors_first_correction(monkeypatch):
    shown = []
    prior_images = PriorSearch.prior_images

    def spy(search, scan, mask, linear, *rest):
        shown.append(hu(linear))
        return prior_images(search, scan, mask, linear, *rest)

    monkeypatch.setattr(PriorSearch, "prior_images", spy)
    for sinogram in (with_rods(PARALLEL), with_starved_rods()):
        run(sinogram, PARALLEL, metal=True, steps=None, threshold_hu=6000)
    assert rms(shown[1] - shown[0]) < 5


def test_glow_that_the_refiner_takes_for_metal_is_not_put_back(monkeypatch):
    sinogram = with_starved_rods()
    refine = Refiner.refine
    monkeypatch.setattr(Refiner, "refine", lambda *arguments: (refine(*arguments)[0], arguments[1].scan - 2.5))
    implant = run(sinogram, PARALLEL, metal=True, steps=None).metal.voxels[0] > 0
    away = ellipses(GRID, [(*rod[:2], 13, 13, 1) for rod in RODS]) == 0
    assert (plain(sinogram, PARALLEL)[0][away] > 1500).sum() > 5 and not implant[away].any()
    assert implant[ellipses(GRID, RODS) > 20].all()
