import numpy as np
import pytest
from hypothesis import given, strategies
from hypothesis.extra import numpy as arrays
from lsr_ct.errors import LsrError
from lsr_ct.tomo.geometry import Rays, bounding_box, centred, z_interpolation
from scipy import ndimage


@given(strategies.integers(1, 9), strategies.floats(-20, 20), strategies.floats(0, 9))
def test_interpolation_along_z_keeps_a_constant(count, place_mm, thickness_mm):
    weights = z_interpolation(centred(4, 1.3) + place_mm, centred(count, 2.0), thickness_mm)
    assert weights.min() >= 0
    assert weights.sum(1) == pytest.approx(1, abs=1e-5)


@given(arrays.arrays(bool, (4, 5, 6)).filter(np.any), strategies.integers(0, 3))
def test_a_bounding_box_is_that_of_the_dilated_mask(mask, margin):
    dilated = ndimage.maximum_filter(mask, 2 * margin + 1, mode="constant")
    assert [bounding_box(mask, margin)] == ndimage.find_objects(dilated.astype(np.uint8))


def test_a_fan_needs_its_distances():
    with pytest.raises(LsrError, match="source_to_centre_mm"):
        Rays(beam="fan-flat", angles=(0.0,), bins=4, bin_mm=1)
