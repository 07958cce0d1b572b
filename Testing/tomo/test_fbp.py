import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Rays
from lsr_ct.tomo.fbp import view_shares


@given(st.lists(st.integers(0, 359), min_size=2, max_size=40, unique=True))
def test_views_never_stand_for_more_than_half_a_turn(degrees):
    shares = view_shares(Rays(angles=tuple(np.radians(degrees)), bins=2, bin_mm=1))
    assert (shares > 0).all()
    assert shares.sum() <= np.pi + 1e-6
