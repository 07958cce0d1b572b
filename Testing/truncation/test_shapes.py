import numpy as np
import pytest
from engine_scenes import GRID, anatomy, phantom, stored, truncated
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Grid, Settings, Volume
from lsr_ct.truncation.field import find_field
from lsr_ct.volume.stack import Stack


def stack(volume):
    return Stack(volume, Settings(air=-1000, water=0))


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
