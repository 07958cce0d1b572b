import numpy as np
import pytest
from engine_scenes import GRID, anatomy, ellipses, phantom, shared, stored, truncated
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Grid, Settings, Volume
from lsr_ct.metal.segmentation import MetalFinder
from lsr_ct.truncation.field import find_field
from lsr_ct.volume.stack import Stack

ROD = ellipses(GRID, [(20, -40, 9, 9, 1)]) > 0.5


def stack(volume):
    return Stack(volume, Settings(air=-1000, water=0))


@pytest.mark.parametrize("ceiling", [2047, 2976, 3071, 30000])
def test_metal_is_found_wherever_the_scale_ends(ceiling):
    finder = MetalFinder(stack(stored(np.where(ROD & [[[True]], [[False]]], 9, anatomy()), ceiling=ceiling)))
    assert finder.slices(range(2)) == [0]
    assert (finder.mask(0) == ROD).mean() > 0.9999


def test_enamel_and_streaks_are_not_metal_but_a_lone_clip_is():
    image = np.where(ROD, 9, anatomy()[:1])
    image[0, 114, 105:135] = 5
    image[0, 60:64, 60:64] = 3.9 + 0.001 * np.arange(16).reshape(4, 4)
    image[0, 80, 120:123] = 9
    mask = MetalFinder(stack(stored(image))).mask(0)
    assert mask[114, 105] and mask[80, 120:123].all()
    assert not mask[114, 112:135].any() and not mask[60:64, 60:64].any()
    assert MetalFinder(stack(stored(image)), 2500).mask(0)[60:64, 60:64].all()


def test_a_saturated_rim_is_not_metal():
    volume = truncated(anatomy(), 80, None)
    volume.voxels[:, (GRID.distance_mm() > 76) & (GRID.distance_mm() <= 80)] = 3071
    assert MetalFinder(stack(volume)).slices(range(2)) == []


@given(
    st.floats(60, 150), st.floats(-40, 40), st.floats(-40, 40), st.sampled_from([-1000, -1024, -2048, -3024, -32768])
)
def test_the_field_is_found_from_any_padding(radius, down, right, padding):
    volume = stored(anatomy() + 0.01)
    volume.voxels[:, GRID.distance_mm((down, right)) > radius] = padding
    field = find_field(stack(volume))
    assert field.circular
    assert np.hypot(*np.subtract(field.centre, (down, right))) < 1.5
    assert field.radius_mm == pytest.approx(radius, abs=1.5)


def test_a_ring_of_air_inside_the_padding_is_not_part_of_the_field():
    volume = truncated(anatomy(), 100, None)
    volume.voxels[:, (GRID.distance_mm() > 98) & (GRID.distance_mm() <= 100)] = -1024
    assert 95 < find_field(stack(volume)).radius_mm <= 98


def test_a_round_phantom_in_clean_air_is_not_the_field():
    assert find_field(stack(stored(phantom()))).radius_mm > 200


def test_a_rectangular_crop_has_no_circle():
    assert not find_field(stack(stored(anatomy()[:, 70:120, 60:130], Grid((50, 70), GRID.pixel_mm)))).circular


def test_a_given_centre_is_in_the_patients_coordinates():
    volume = stored(anatomy())
    flipped = Volume(volume.voxels, np.diag([-1, -1, 1, 1]) @ volume.affine)
    assert find_field(stack(volume), 90, (10, -20)).centre == pytest.approx((-20, 10))
    assert find_field(stack(flipped), 90, (10, -20)).centre == pytest.approx((-20, 10))


def test_the_real_spine_has_metal_in_64_slices():
    assert MetalFinder(stack(shared("real/spine-hardware.nrrd"))).slices(range(99)) == list(range(64))
