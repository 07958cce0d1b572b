import dataclasses
import json

import numpy as np
import pytest
import SimpleITK as sitk
from engine_scenes import GRID, SHARED, anatomy, hu, phantom, rms, shared, stored, truncated, with_metal
from lsr_ct import Grid, LsrError, Settings, Volume, correct_metal, correct_truncation
from lsr_ct.truncation.cupping import Evidence, is_cupped
from lsr_ct.volume.volume import COPIED, StatedFields
from PIL import Image
from scipy import ndimage

DISTANCE = GRID.distance_mm()
WHOLE = Settings(fov_mm=GRID.size_mm[0])
TRUTH = hu(anatomy())


def cropped(volume, rows=slice(45, -45), columns=slice(45, -45)):
    return Volume.from_image(volume.to_image()[columns, rows])


def on_grid(volume):
    return sitk.GetArrayFromImage(
        sitk.Resample(
            volume.to_image(), stored(anatomy()).to_image(), sitk.Transform(), sitk.sitkNearestNeighbor, -1000
        )
    )


def errors(volume, radius=100):
    error = abs(on_grid(volume).clip(-1000) - TRUTH)
    return error[:, radius - 3 > DISTANCE].mean(), error[:, (radius < DISTANCE) & (DISTANCE < 205)].mean()


@pytest.mark.parametrize("reach", [1e-3, 0.15], ids=["rim", "tapered"])
def test_cupping_goes_and_the_body_is_extended(reach):
    volume = cropped(truncated(anatomy(), 100, reach))
    result = correct_truncation(volume, WHOLE)
    before, after = errors(volume), errors(result.volume)
    assert after[0] < before[0] / 3 and after[1] < before[1] / 2
    assert result.record.found["fom_radius_mm"] == pytest.approx(100, abs=1)
    edge = abs(DISTANCE - 100) < 6
    assert (on_grid(result.volume) - TRUTH)[:, edge].max() < 700, "no speck of the rim is left"
    generated = result.generated.voxels
    assert (generated[:, DISTANCE < 99] == 0).all() and (generated[:, (DISTANCE > 101) & (DISTANCE < 205)] == 100).all()
    assert (result.volume.voxels[:, 0, 0] == -2048).all()


def test_a_volume_cropped_to_a_circle_keeps_its_values():
    volume = truncated(anatomy(), 100, None)
    result = correct_truncation(cropped(volume), WHOLE).volume
    assert (on_grid(result)[:, DISTANCE <= 100] == volume.voxels[:, DISTANCE <= 100]).all()
    assert errors(result)[1] < errors(volume)[1] / 2


@pytest.mark.parametrize("code", ["LPS", "RAI", "ASL"])
def test_a_volume_cropped_to_a_rectangle_keeps_its_values_and_their_places(code):
    volume = cropped(stored(anatomy()), slice(40, 150), slice(50, 135))
    result = correct_truncation(sitk.DICOMOrient(volume.to_image(), code), WHOLE).volume
    assert (on_grid(result)[:, 40:150, 50:135] == volume.voxels).all()
    assert abs(on_grid(result) - TRUTH).mean() < 0.7 * abs(on_grid(volume) - TRUTH).mean()


def test_an_oblique_scan_reaches_the_prior_upright():
    turn = np.radians(35)
    oblique = sitk.Image(stored(anatomy()).to_image())
    oblique.SetDirection([np.cos(turn), -np.sin(turn), 0, np.sin(turn), np.cos(turn), 0, 0, 0, 1])
    oblique.SetOrigin(np.reshape(oblique.GetDirection(), (3, 3)) @ oblique.GetOrigin())
    # ITK's B-splines leave blotches in a volume of two slices.
    turned = Volume.from_image(
        sitk.Resample(stored(anatomy()).to_image(), oblique, sitk.Transform(), sitk.sitkLanczosWindowedSinc, -1000)
    )
    turned.voxels[:, DISTANCE > 100] = -2048
    straight, result = (on_grid(correct_truncation(v, WHOLE).volume) for v in (truncated(anatomy(), 100, None), turned))
    assert abs(result - straight)[:, (DISTANCE > 110) & (DISTANCE < 200)].mean() < 30


def test_a_patient_inside_the_field_keeps_every_value():
    volume = truncated(anatomy(), 208, None)
    result = correct_truncation(volume, Settings(fov_mm=500))
    assert result.volume.voxels.shape[1] == 228
    assert (on_grid(result.volume) == volume.voxels).all() and not result.generated.voxels.any()
    assert "inside the field" in result.record.summary()
    assert correct_truncation(volume, Settings(fov_mm=400)).volume.voxels is volume.voxels, "no copy is needed"


def test_slices_outside_the_range_are_only_padded():
    volume = truncated(anatomy(), 100, 0.15)
    result = correct_truncation(volume, Settings(fov_mm=400, slices=(1, 1))).volume.voxels
    assert (result[0] == volume.voxels[0]).all() and (result[1] != volume.voxels[1]).any()


def test_both_corrections_together():
    scan, clear = with_metal(anatomy(), [(-22, -55, 6, 6, 25), (22, -55, 6, 6, 25)])
    volume, where = truncated(scan, 110, 1e-3), clear & (DISTANCE < 105)
    both, alone = (correct_truncation(volume, Settings(fov_mm=400, metal=metal)) for metal in (True, False))
    assert rms((both.volume.voxels - TRUTH)[where]) < 0.6 * rms((alone.volume.voxels - TRUTH)[where])
    assert {(entry.task, entry.method) for entry in both.record.slices} == {("metal", "lsr"), ("truncation", "lsr")}
    assert both.generated.voxels[0, 121, 96] > 30 and both.volume.voxels.max() == alone.volume.voxels.max() == 3071


@pytest.mark.parametrize(
    ("scale", "cause"),
    [(1, "phantom"), (0.35, "under 120 mm"), (0.03, "under 120 mm")],
    ids=["phantom", "cat", "mouse"],
)
def test_no_chest_is_invented_around_other_objects(scale, cause):
    grid = Grid.square(192, 2.2 * scale)
    truth, settings = phantom() if scale == 1 else anatomy(), Settings(fov_mm=400 * scale, air=-1000, water=0)
    rim, crop = (truncated(truth, 100 * scale, reach, grid) for reach in (1e-4, None))
    result = correct_truncation(rim, settings)
    assert cause in result.record.summary() and not result.generated.voxels.any()
    assert (result.volume.voxels[:, DISTANCE > 101] == -2048).all()
    before, after = (abs(volume.voxels - hu(truth))[:, DISTANCE < 97].mean() for volume in (rim, result.volume))
    assert after < before / 3
    assert (correct_truncation(crop, settings).volume.voxels == crop.voxels).all()


def test_a_classical_method_flattens_the_rim_and_loads_no_model():
    volume = truncated(anatomy(), 100, 1e-3)
    result = correct_truncation(volume, Settings(fov_mm=400, method="adt"))
    assert errors(result.volume)[0] < errors(volume)[0] / 3 and result.record.model_sha256 is None
    with pytest.raises(LsrError, match="other kind of artifact"):
        correct_truncation(volume, Settings(method="nmar"))


def test_a_field_beside_the_scan_is_refused():
    with pytest.raises(LsrError, match="almost none"):
        correct_truncation(stored(anatomy()), Settings(fom_radius_mm=50, fom_centre_mm=(900, 0)))


def test_the_rim_of_a_real_arm_goes():
    volume = shared("real/arm-past-field.nrrd")
    result = correct_truncation(volume, Settings(slices=(2, 2), fov_mm=500)).volume.voxels
    before, after = (ndimage.maximum_filter(voxels[2], 3)[140:190, :35].max() for voxels in (volume.voxels, result))
    assert before > 400 and after < 150
    assert abs(result[2].astype(int) - volume.voxels[2])[150:300, 180:330].mean() < 5


@pytest.mark.parametrize(("gain", "noise"), [(0.85, 0), (1.1, 0.04)])
def test_a_crop_on_another_scale_or_with_noise_keeps_its_values(gain, noise):
    images = anatomy()[:1] * gain + noise * np.random.default_rng(0).standard_normal(GRID.shape)
    volume = truncated(images, 110, None)
    result = correct_truncation(volume, Settings(fov_mm=400, air=-1000, water=0))
    assert (result.volume.voxels == volume.voxels)[:, DISTANCE <= 110].all()


def test_the_header_and_the_user_overrule_the_image():
    cupped, crop = (truncated(anatomy()[:1], 100, reach) for reach in (0.15, None))
    complete = dataclasses.replace(cupped, fields=StatedFields(data_collection_diameter_mm=500))
    for volume, inside, kept in ((complete, "auto", True), (cupped, "keep", True), (crop, "correct", False)):
        result = correct_truncation(volume, Settings(fov_mm=400, inside=inside))
        change = abs(result.volume.voxels - volume.voxels)[(DISTANCE <= 100) & (volume.voxels > -500)]
        assert change.any() != kept
        assert result.record.found.get("inside_change_hu", 0) == pytest.approx(change.mean(), abs=0.5)


def test_metal_in_the_way_is_named():
    scan, _ = with_metal(anatomy()[:1], [(-22, -55, 6, 6, 25), (22, -55, 6, 6, 25)])
    volume = truncated(scan, 110, None)
    result = correct_truncation(volume, Settings(fov_mm=400))
    assert "--metal" in result.record.summary()
    assert (result.volume.voxels == volume.voxels)[:, DISTANCE <= 110].all()


def test_the_grid_grows_to_hold_a_sharp_attached_patient_and_the_marks_outlive_later_runs():
    first = correct_truncation(cropped(truncated(anatomy(), 135, None), slice(34, -34), slice(34, -34)))
    voxels = first.volume.voxels[0]
    body = ndimage.binary_opening(voxels > -500, iterations=2)
    assert ndimage.label(body)[1] == 1 and not body[:, [0, -1]].any()
    assert body.sum() == pytest.approx(ndimage.binary_opening(TRUTH[0] > -500, iterations=2).sum(), rel=0.04)
    row = voxels[len(voxels) // 2][first.generated.voxels[0, len(voxels) // 2] > 0]
    assert ((row > -990) & (row < -200)).sum() <= 4, "two skins of two pixels each, and no haze"
    for again in (correct_truncation(first.volume, Settings(fov_mm=500)), correct_metal(first.volume)):
        assert again.generated.voxels.sum() == first.generated.voxels.sum() > 0


@pytest.mark.parametrize("size", [128, 256])
def test_a_square_matrix_keeps_every_map_in_place(size):
    volume = cropped(stored(anatomy()), slice(10, -10), slice(0, None))
    marks = np.where(volume.voxels > 200, COPIED, 0).astype(np.uint8)
    result = correct_truncation(dataclasses.replace(volume, generated=marks), Settings(size=size, metal=True))
    assert result.volume.voxels.shape == result.generated.voxels.shape == result.metal.voxels.shape == (2, size, size)
    assert result.volume.voxels[result.generated.voxels == COPIED].mean() > 200
    error = abs(on_grid(result.volume) - on_grid(volume)).mean()
    assert error == 0 if size == 256 else error < 25
    assert ("resampled" in result.record.summary()) == (size == 128)


def test_the_papers_recipe_is_refused_for_want_of_rays():
    with pytest.raises(LsrError, match="needs measured rays"):
        correct_truncation(truncated(anatomy(), 100, None), Settings(recipe="paper"))


@pytest.mark.parametrize(
    ("name", "radius_mm"), [("vhadditionalhead-05-head.jp2", 68), ("vhadditionalhead-09-head.jp2", 85)]
)
def test_a_cropped_head_keeps_its_values(name, radius_mm):
    if not (SHARED / "native" / name).exists():
        pytest.skip("needs the real scans")
    slab = next(one for one in json.loads((SHARED / "native/index.json").read_text())["slabs"] if one["file"] == name)
    (width, height), (left, top) = slab["crop_size_xy"], slab["crop_offset_xy"]
    middle = np.asarray(Image.open(SHARED / "native" / name)).astype(np.int16)[height : 2 * height] * 4 - 1024
    voxels = np.pad(middle, ((top, 512 - top - height), (left, 512 - left - width)), constant_values=-1000)[None]
    voxels[:, Grid.square(512, slab["pixel_mm"]).distance_mm() > radius_mm] = -2048
    result = correct_truncation(Volume.from_array(voxels, (slab["pixel_mm"], slab["pixel_mm"], 3.0)))
    assert "inside_change_hu" not in result.record.found


@pytest.mark.parametrize(
    ("soft_mm2", "doubted", "cupped"), [(3e4, False, True), (5e3, False, False), (3e4, True, False)]
)
def test_faint_evidence_counts_only_in_ample_tissue_of_a_trunk(soft_mm2, doubted, cupped):
    evidence = Evidence(spread_hu=30, gain=0.12, soft_mm2=soft_mm2, air=0, rim=False, unbiased=None)
    assert is_cupped([evidence], None, doubted=doubted) == cupped
