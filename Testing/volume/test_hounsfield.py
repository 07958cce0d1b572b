from pathlib import Path

import numpy as np
import pytest
from file_samples import body, outside_field
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.errors import LsrError
from lsr_ct.io.read import read_volume
from lsr_ct.volume.hounsfield import Scale, why_not_hu

HU = body(size=96)
OUTSIDE = outside_field(96)
RADIUS = np.hypot(*np.mgrid[-1:1:96j, -1:1:96j])
NOISE = np.random.default_rng(0).normal(0, 1, (2, *HU.shape))
SHARED = sorted((Path(__file__).parents[3] / "shared/ct").glob("[rv]*/*.nrrd"))


@pytest.mark.parametrize(
    "voxels",
    [
        HU,
        HU[:1].astype(np.float32),
        np.where(HU < -500, -1000, 0),
        np.where(HU > 600, 30000, HU),
        HU[:, 24:72, 14:50],
        HU[:, 35:70, 35:65],
        abs(40 + 6 * NOISE[0]),
        -850 + 40 * NOISE[0] + 900 * (NOISE[1] > 2),
        np.where(OUTSIDE, -1000, 600 + 1500 * RADIUS**6 + 20 * NOISE[0]),
        np.where(OUTSIDE, -3024, 400 + 900 * RADIUS**4 + 20 * NOISE[0]),
    ],
    ids="whole float ideal extended side bone-crop brain-crop lung cupped cupped-padded".split(),  # noqa: SIM905
)
def test_hu_pass(voxels):
    assert why_not_hu(voxels) is None


@pytest.mark.parametrize(
    "voxels",
    [
        (HU // 16 + 64).astype(np.uint8),
        (HU // 16 + 64).astype(np.int16),
        (HU + 1024).astype(np.uint16),
        HU + 1024 + 20 * NOISE[0],
        np.where(OUTSIDE, -2000, HU + 1024),
        np.hypot((HU > -500) * 300 + 15 * NOISE[0], 15 * NOISE[1]),
        HU / 1000 + 1,
        HU.clip(-160, 240),
        HU * 0.6 + 300,
        HU * 0.6 - 400,
        HU * 1.5 + 500,
        HU * 0.7,
        HU * 2,
        HU * 0,
    ],
    ids="8-bit 8-in-16 offset noisy padded mr relative windowed cbct dark bright flat steep blank".split(),  # noqa: SIM905
)
def test_other_scales_are_refused_until_calibrated(voxels):
    with pytest.raises(LsrError, match=r"not Hounsfield units: .*air and water"):
        Scale.of(voxels)
    assert Scale.of(voxels, 10, 110).to_hu(np.array([60])) == pytest.approx(-500)


@pytest.mark.parametrize("path", SHARED, ids=lambda path: path.stem)
def test_real_scans_pass_and_their_rescaled_copies_do_not(path):
    voxels = read_volume(path).voxels[:3]
    assert why_not_hu(voxels) is None and why_not_hu(voxels[:, 176:336, 176:336]) is None
    hu = np.maximum(voxels, -1024)
    assert why_not_hu(hu + 1024) and why_not_hu(hu * 0.6 + 300) and why_not_hu(hu * 0.6 - 400)


@pytest.mark.parametrize("fill", [-2000, -2048, -3024, -32768])
def test_padding_is_air_and_streaks_are_not_padding(fill):
    voxels = np.where(OUTSIDE, fill, HU).astype(np.int16)
    voxels[:, 40, 30:60], voxels[:, 42, 40:50] = -1700, fill
    scale = Scale.of(voxels)
    assert scale.padding == fill
    assert (scale.is_padding(voxels) == OUTSIDE).all()
    assert (scale.to_hu(voxels)[:, OUTSIDE] == -1000).all() and (scale.to_hu(voxels)[:, 40, 30:60] == -1700).all()


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["u1", "i2", "u2", "i4"]), st.integers(0, 120), st.integers(1, 5000))
def test_grey_values_come_back_and_never_wrap(dtype, air, span):
    grey = np.arange(air, 256).astype(dtype)
    scale = Scale(grey.dtype, air, air + span)
    np.testing.assert_array_equal(scale.from_hu(scale.to_hu(grey)), grey)
    assert scale.from_hu(np.float32([-1e15, 1e15])).tolist() == [np.iinfo(dtype).min, np.iinfo(dtype).max]
