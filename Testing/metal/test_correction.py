import itertools
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from engine_scenes import GRID, anatomy, ellipses, hu, phantom, rms, shared, stored, truncated, with_metal
from lsr_ct import Grid, LsrError, Record, Settings, Volume, correct_metal
from lsr_ct.metal.correction import MetalCorrector
from lsr_ct.metal.reconstruction import Slices
from lsr_ct.metal.refiner import Refiner, save_refiner
from lsr_ct.metal.search import PriorSearch
from lsr_ct.pipelines.batching import load_metal_networks, open_backend
from lsr_ct.prior.model_file import save_model
from lsr_ct.prior.network import Architecture, Network
from lsr_ct.simulation.artifacts import TISSUE_GRID, ArtifactScanner, Protocol
from lsr_ct.simulation.exposure import Exposure
from lsr_ct.simulation.hardware import Part, rod
from lsr_ct.simulation.implants import metal_share
from lsr_ct.simulation.phantom import SPINE_MM, VERTEBRA_MM, torso
from lsr_ct.truncation.field import Field
from lsr_ct.truncation.scan import FieldEdge
from lsr_ct.volume.stack import Stack
from scipy import ndimage

RODS = [(-22, -55, 6, 6, 25), (22, -55, 6, 6, 25)]
METAL = ellipses(GRID, RODS) > 20


@cache
def case():
    """A slice with two rods, and one without."""
    scan, clear = with_metal(anatomy()[:1], RODS)
    return stored(np.concatenate([scan, anatomy()[1:]])), clear[0] & (GRID.distance_mm() < 200)


def by_lsr(*arguments, **keywords):
    """`correct_metal`, for a test that a fall-back to NMAR must not pass."""
    result = correct_metal(*arguments, **keywords)
    assert {entry.method for entry in result.record.slices} == {"lsr"}
    return result


@cache
def corrected():
    return by_lsr(case()[0])


def error(volume):
    return rms((volume.voxels[0] - hu(anatomy()[0]))[case()[1]])


def test_the_streaks_go_and_the_implant_stays():
    volume, result = case()[0], corrected()
    assert error(result.volume) < error(volume) / 3
    assert (result.volume.voxels[0][METAL] == volume.voxels[0][METAL]).all()
    assert (result.volume.voxels[1] == volume.voxels[1]).all()
    assert result.volume.voxels.dtype == volume.voxels.dtype and (result.volume.affine == volume.affine).all()


def test_the_record_and_the_map_say_what_was_done():
    record, generated = corrected().record, corrected().generated.voxels
    assert [(entry.index, entry.method) for entry in record.slices] == [(0, "lsr")]
    assert 0 < record.slices[0].misfit_hu < 20 and len(record.model_sha256) == 64
    assert generated[0, 121, 96] > 30 > 15 > generated[0, 60, 96] > 0
    assert not generated[1].any() and not generated[0][METAL].any()
    assert generated.max() < 100, "100 stands for anatomy outside the field"


@pytest.mark.parametrize("method", ["nmar", "linear"])
def test_classical_methods_help_less_and_load_no_model(method):
    result = correct_metal(case()[0], Settings(method=method))
    assert error(corrected().volume) < error(result.volume) < error(case()[0])
    assert result.record.model_sha256 is None


def test_a_run_repeats_exactly_from_an_array_or_an_image():
    volume = case()[0]
    assert (correct_metal(volume.voxels, spacing_mm=(2.2, 2.2, 3)).volume.voxels == corrected().volume.voxels).all()
    assert (correct_metal(volume.to_image()).volume.voxels == corrected().volume.voxels).all()


def test_every_storage_order_reaches_the_engine_the_same_way_up():
    volume = case()[0]
    for order in itertools.permutations(["LR", "PA", "SI"]):
        for code in itertools.product(*order):
            other = Stack(Volume.from_image(sitk.DICOMOrient(volume.to_image(), "".join(code))), Settings())
            assert (other.voxels[np.argsort(other.positions_mm)] == volume.voxels).all(), code
            assert (other.stored(other.voxels) == other.volume.voxels).all()


def test_a_flipped_and_reordered_scan_gets_the_same_correction():
    result = correct_metal(sitk.DICOMOrient(case()[0].to_image(), "AIR")).volume.to_image()
    assert abs(sitk.GetArrayFromImage(sitk.DICOMOrient(result, "LPS")) - corrected().volume.voxels).max() <= 1


def test_oblong_pixels_and_matrix_are_corrected():
    volume = case()[0]
    squeezed = ndimage.zoom(volume.voxels[:1], (1, 1.5, 1), order=1, grid_mode=True, mode="nearest")[:, :, 8:-8]
    result = by_lsr(squeezed, spacing_mm=(2.2, 2.2 / 1.5, 3)).volume.voxels
    back = np.pad(
        ndimage.zoom(result, (1, 1 / 1.5, 1), order=1, grid_mode=True, mode="nearest"), ((0, 0), (0, 0), (8, 8))
    )
    assert error(Volume(back, volume.affine)) < error(volume) / 1.7


def test_without_metal_the_volume_is_unchanged_and_says_so():
    volume = stored(anatomy())
    result = correct_metal(volume)
    assert (result.volume.voxels == volume.voxels).all()
    assert result.record.summary().startswith("No metal was found")


def test_a_mask_a_threshold_and_a_range_override_the_finder():
    volume = case()[0]
    assert correct_metal(volume, Settings(threshold_hu=4000)).record.slices == []
    assert correct_metal(volume, Settings(slices=(1, 1))).record.slices == []
    assert correct_metal(volume, mask=np.zeros_like(volume.voxels)).record.slices == []
    assert error(by_lsr(volume, mask=volume.voxels > 2800).volume) < error(volume) / 3


@pytest.mark.parametrize(("padding", "dtype"), [(-2000, np.int16), (-32768, np.int16), (-3024, np.float32)])
def test_padding_comes_back_as_it_was(padding, dtype):
    volume, outside = case()[0], GRID.distance_mm() > 205
    result = correct_metal(Volume(np.where(outside, padding, volume.voxels).astype(dtype), volume.affine)).volume
    assert (result.voxels[:, outside] == padding).all()
    assert error(result) < 1.1 * error(corrected().volume)


def test_an_extended_scale_keeps_its_metal():
    scan = np.rint(hu(with_metal(anatomy()[:1], [(-22, -55, 6, 6, 40)])[0])).clip(max=32767).astype(np.int16)
    result = by_lsr(scan, spacing_mm=(2.2, 2.2, 3)).volume.voxels
    assert result.max() == scan.max() > 15000
    assert rms((result - hu(anatomy()[:1]))[0][case()[1]]) < rms((scan - hu(anatomy()[:1]))[0][case()[1]]) / 2.5


def test_other_grey_values_are_calibrated_and_mapped_back():
    volume = case()[0]
    grey = Volume(((volume.voxels + 1024.0) * 2).astype(np.uint16), volume.affine)
    result = correct_metal(grey, Settings(air=48, water=2048)).volume.voxels
    assert result.dtype == np.uint16
    assert abs(result / 2 - 1024 - corrected().volume.voxels).max() <= 1


def test_thin_metal_on_a_thick_implant_stays_in_the_picture():
    wire = [(0, -55, 9, 9, 25), (25, -55, 25, 1.6, 25)]
    scan = stored(with_metal(anatomy()[:1], wire)[0])
    thin = (ellipses(GRID, wire[1:]) > 12) & (scan.voxels[0] > 3000)
    assert thin.sum() > 15 and (by_lsr(scan).volume.voxels[0][thin] > 2000).all()


def test_metal_without_streaks_is_left_alone():
    volume = stored(np.where(METAL, 9, anatomy()))
    result = correct_metal(volume)
    assert (result.volume.voxels == volume.voxels).all()
    assert "no streaks" in result.record.summary() and result.record.slices_left == {"no-streaks": [0, 1]}
    assert result.metal.voxels[:, METAL].mean() > 0.9


@pytest.mark.parametrize(
    ("artifact_hu", "streaks", "is_left"), [(19, True, True), (25, False, True), (25, True, False), (31, False, False)]
)
def test_a_faint_correction_needs_streaks_to_be_seen(artifact_hu, streaks, is_left, monkeypatch):
    monkeypatch.setattr("lsr_ct.metal.correction._artifact_hu", lambda *_: artifact_hu)
    monkeypatch.setattr("lsr_ct.metal.correction.casts_streaks", lambda *_: streaks)
    result = correct_metal(case()[0])
    assert (result.volume.voxels == case()[0].voxels).all() == is_left
    assert result.record.slices_left == ({"no-streaks": [0]} if is_left else {})


def test_a_given_threshold_or_mask_is_obeyed_without_streaks():
    volume = stored(np.where(METAL, 9, anatomy()[:1]))
    for result in (correct_metal(volume, Settings(threshold_hu=2800)), correct_metal(volume, mask=METAL[None])):
        assert [entry.method for entry in result.record.slices] == ["lsr"] and not result.record.slices_left


def test_all_that_a_given_threshold_marks_is_the_implant():
    scan = screwed("cobalt-chrome")[0]
    marked, result = scan.voxels[0] >= 2000, by_lsr(scan, Settings(threshold_hu=2000, slices=(0, 0)))
    assert (result.metal.voxels[0] == marked).all() and (result.volume.voxels[0] == scan.voxels[0])[marked].all()


@pytest.mark.parametrize(("cupped", "method"), [(True, "lsr"), (False, "nmar")])
def test_the_bias_of_truncated_rays_is_no_misfit(cupped, method, monkeypatch):
    scan = torch.from_numpy(case()[0].voxels[:1] / 1000 + 1).float()
    unbiased, mask = torch.from_numpy(anatomy()[:1]), scan > 3.8
    monkeypatch.setattr(PriorSearch, "prior_images", lambda *_: (unbiased, [0]))
    record = Record(settings=Settings(metal=True, device="cpu"))
    backend = open_backend(record)
    networks = load_metal_networks(record, backend)
    body = unbiased[0].numpy() > 0.5
    corrector = MetalCorrector(
        record.settings, backend, networks, GRID, body, mask[0].numpy(), obey=False, cupped=cupped
    )
    assert corrector(Slices(scan + 0.15, mask, torch.ones_like(mask)), [0]).records[0].method == method


def test_a_calm_slice_between_streaked_ones_is_corrected_with_them():
    streaked, calm = case()[0].voxels[0], stored(np.where(METAL, 9, anatomy()[:1])).voxels[0]
    record = correct_metal(np.stack([streaked, calm, streaked, calm, calm, calm]), spacing_mm=(2.2, 2.2, 3)).record
    assert [entry.index for entry in record.slices] == [0, 1, 2, 3]
    assert "lies in slices 0 to 5" in record.summary() and "Left slices 4 to 5" in record.summary()


def test_without_trusted_rays_the_slice_is_left_and_named():
    grid = Grid.square(128, 0.05)
    struts = [(x, y, 0.25, 0.25, 12) for x in np.arange(-2, 2.1, 0.8) for y in np.arange(-2, 2.1, 0.8)]
    volume = stored(with_metal(ellipses(grid, [(0, 0, 3, 3, 1.3)])[None], struts, grid)[0], grid)
    result = correct_metal(volume, Settings(air=-1000, water=0, threshold_hu=2800))
    assert (result.volume.voxels == volume.voxels).all()
    assert result.record.slices_left == {"no-evidence": [0]} and "Left slice 0" in result.record.summary()


FINE = Grid.square(352, 1.0)


@cache
def screwed(metal):
    """A vertebra with pedicle screws, without and with a lesion of 60 HU; the truth; the screws; the lesion."""
    truth, tissues = (torso(grid, [3 * VERTEBRA_MM] * 2, noise_hu=10) / 1000 + 1 for grid in (FINE, TISSUE_GRID))
    lesion, coarse = (grid.distance_mm((SPINE_MM + 20, -42)) < 4 for grid in (FINE, TISSUE_GRID))
    truth[1, lesion] += 0.06
    tissues[1, coarse] += 0.06
    ends = [[side * 8 + 1j * (SPINE_MM - 6), side * 18 + 1j * (SPINE_MM + 36)] for side in (-1, 1)]
    parts = [Part(rod(line, 6), metal) for line in ends]
    artifacts = ArtifactScanner(FINE, 600).artifacts(
        torch.from_numpy(tissues), parts, Protocol(exposure=Exposure()), np.random.default_rng(0)
    )
    return stored(truth + artifacts.numpy(), FINE), hu(truth[0]), metal_share(parts, FINE).numpy(), lesion


@pytest.mark.parametrize(("metal", "ratio", "dice"), [("titanium", 0.4, 0.85), ("cobalt-chrome", 0.6, 0.4)])
def test_lsr_beats_nmar_and_keeps_bone_lesion_and_implant(metal, ratio, dice):
    scan, truth, share, lesion = screwed(metal)
    result, classical = correct_metal(scan), correct_metal(scan, Settings(method="nmar", slices=(0, 0)))
    assert [entry.method for entry in result.record.slices] == ["lsr", "lsr"]
    plain, marked = result.volume.voxels.astype(float)
    away_mm = ndimage.distance_transform_edt(share == 0)
    tissue = (truth > -500) & (away_mm > 2)
    assert rms((plain - truth)[tissue]) < ratio * rms((classical.volume.voxels[0] - truth)[tissue])
    bone, true_bone = ((image > 250) & tissue & (away_mm < 40) for image in (plain, truth))
    assert 2 * (bone & true_bone).sum() / (bone.sum() + true_bone.sum()) > dice
    assert 45 < (marked - plain)[lesion].mean() < 70
    implant = result.metal.voxels[0] > 0
    assert implant[share == 1].mean() > 0.9 and (plain[implant] == scan.voxels[0][implant]).all()
    assert (implant & (away_mm > 1.5)).sum() <= 0.1 * ((scan.voxels[0] > 2800) & (away_mm > 1.5)).sum()


def test_another_refiner_is_used_and_a_wrong_file_refused(tmp_path):
    save_refiner(Refiner((8, 8, 8)), tmp_path / "untrained.safetensors", {})
    result = correct_metal(case()[0], Settings(refiner=tmp_path / "untrained.safetensors"))
    assert result.record.refiner_sha256 != corrected().record.refiner_sha256
    assert (result.volume.voxels != corrected().volume.voxels).any()
    with pytest.raises(LsrError, match="not an LSR model"):
        correct_metal(case()[0], Settings(model=tmp_path / "untrained.safetensors"))


def test_streaks_in_the_air_are_not_taken_for_a_rim():
    streaks = np.random.default_rng(0).normal(0, 0.6, (1, 192, 1)).astype(np.float32)
    field, scan = Field(205), torch.from_numpy(anatomy()[:1] + streaks).clamp(min=-0.024)
    assert not FieldEdge(GRID, field, torch.from_numpy(field.inside(GRID))).has_rim(scan)


def test_a_dark_bias_is_not_taken_for_a_rim():
    field = Field(110)
    edge = FieldEdge(GRID, field, torch.from_numpy(field.inside(GRID)))
    distance_mm = torch.from_numpy(GRID.distance_mm()).float()
    shading = 0.9 * (distance_mm.clamp(max=110) / 110) ** 10
    streak = 1.2 * (distance_mm > 102) * (torch.arange(192) > 140)
    assert edge.has_rim((1.5 + shading + streak)[None])
    assert not edge.has_rim((1.5 - shading + streak)[None])


def test_a_bright_rim_does_not_spoil_the_correction():
    scan = with_metal(anatomy()[:1], RODS)[0]
    spoiled, clean = truncated(scan, 110, 1e-3), truncated(anatomy()[:1], 110, 1e-3)
    result, where = correct_metal(spoiled), case()[1] & (GRID.distance_mm() < 100)
    assert result.record.slices[0].method == "lsr"
    assert rms((result.volume.voxels - clean.voxels)[0][where]) < rms((spoiled.voxels - clean.voxels)[0][where]) / 3


@pytest.mark.parametrize("scale", [1, 0.3, 0.03], ids=["phantom", "limb-sized", "micro-CT"])
def test_objects_that_the_prior_never_saw_get_better(scale):
    grid = Grid.square(192, 2.2 * scale)
    truth = phantom(grid, 140 * scale) if scale == 1 else anatomy()[:1]
    scan, clear = with_metal(truth, [tuple(scale * v for v in rod[:4]) + rod[4:] for rod in RODS], grid)
    result = correct_metal(stored(scan, grid)).volume.voxels
    assert rms((result - hu(truth))[clear]) < rms((stored(scan, grid).voxels - hu(truth))[clear]) / 1.5


def test_a_crop_around_the_implant_gets_better():
    window = np.s_[:1, 95:145, 65:127]
    crop, truth, clear = case()[0].voxels[window], hu(anatomy()[window]), case()[1][None][window]
    result = by_lsr(crop, Settings(air=-1000, water=0), spacing_mm=(2.2, 2.2, 3)).volume.voxels
    assert rms((result - truth)[clear]) < rms((crop - truth)[clear]) / 2


def test_a_model_that_does_not_fit_gives_way_to_nmar(tmp_path):
    torch.manual_seed(0)
    save_model(Network(Architecture(size=64, pixel_mm=8)), tmp_path / "untrained.safetensors")
    result = correct_metal(case()[0], Settings(model=str(tmp_path / "untrained.safetensors")))
    assert result.record.slices[0].method == "nmar" and "does not fit" in result.record.summary()
    assert error(result.volume) < error(case()[0])


def test_a_sagittal_reformat_is_refused():
    affine = np.array([[0, 0, 7.0, 0], [2.2, 0, 0, 0], [0, -2.2, 0, 0], [0, 0, 0, 1]])
    with pytest.raises(LsrError, match="sagittal or coronal"):
        correct_metal(Volume(np.repeat(case()[0].voxels, 10, 0), affine))


def test_an_exception_in_the_progress_callback_cancels():
    def cancel(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        correct_metal(case()[0], progress=cancel)


def roughness(voxels, where, sigma):
    return ndimage.gaussian_gradient_magnitude(voxels.astype(float), sigma)[where].mean()


@pytest.mark.parametrize(("name", "index"), [("spine-hardware", 4), ("dental-fillings", 3), ("contrast-not-metal", 2)])
def test_real_scans_get_calmer_around_the_bright_object(name, index):
    volume = shared(f"real/{name}.nrrd")
    before, after = volume.voxels[index], by_lsr(volume, Settings(slices=(index, index))).volume.voxels[index]
    away = ndimage.distance_transform_edt(before < 2900)
    around = (away > 3) & (away < 30) & (ndimage.minimum_filter(ndimage.uniform_filter(before, 9), 9) > -500)
    assert roughness(after, around, 1) < 0.95 * roughness(before, around, 1)


def test_a_sharp_noisy_scan_keeps_its_texture():
    volume = shared("real/metal-on-skin.nrrd")
    after = by_lsr(volume, Settings(slices=(2, 2))).volume.voxels
    noise = [np.diff(voxels[2, 200:260, 120:200]).std() for voxels in (volume.voxels, after)]
    assert noise[1] == pytest.approx(noise[0], rel=0.06)
