import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import LsrError, Settings, Volume
from lsr_ct.volume.stack import Stack
from lsr_ct.volume.volume import even_slices


def uneven(gaps):
    heights = np.cumsum([0, *gaps])
    even = np.linspace(0, heights[-1], len(heights))
    voxels = np.arange(len(heights))[:, None, None] + np.zeros((2, 2), int)
    return Volume(voxels, np.diag([1, 1, even[1], 1]), np.outer(heights - even, (0, 0, 1))), heights


@given(st.lists(st.floats(0.6, 10), min_size=1, max_size=30))
def test_every_uneven_slice_lands_within_half_a_step_of_its_place(gaps):
    volume, heights = uneven([gap * 0.999 for gap in gaps])
    even = even_slices(volume)
    step = even.spacing[2]
    assert even.slice_shifts is None
    for index, height in enumerate(heights):
        assert abs(np.flatnonzero(even.voxels[:, 0, 0] == index) * step - height).min() <= 0.502 * step


def test_a_long_gap_is_not_filled_with_copies():
    with pytest.raises(LsrError, match="only DICOM"):
        even_slices(uneven([2, 2, 80, 2, 2])[0])


@given(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_a_stack_is_upright_and_knows_where_its_voxels_are_stored(order, signs):
    affine = np.eye(4)
    affine[:3, :3] = np.diag([1.0, 2, 3])[:, order] * signs
    stack = Stack(Volume(np.arange(60).reshape(3, 4, 5), affine), Settings(air=0, water=1))
    np.testing.assert_array_equal(stack.axes, np.eye(3))
    assert stack.grid.pixel_mm == (2, 1)
    i, j, k, _one = (stack.to_ijk @ (2, 1, 0, 1)).astype(int)
    assert stack.volume.voxels[k, j, i] == stack.voxels[2, 1, 0]
