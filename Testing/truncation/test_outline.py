import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct.truncation.outline import STEEPEST, anchored, smoothed_along
from scipy import ndimage


@given(st.integers(0, 1000))
def test_an_outline_starts_only_where_the_field_cuts_something(seed):
    random = np.random.default_rng(seed)
    guess, values = ndimage.gaussian_filter1d(random.standard_normal((2, 512)), 12, mode="wrap")
    beyond = anchored(100 * guess, values > 0, 2.0)
    assert (beyond >= 0).all() and not beyond[(values <= 0) & (guess < 0)].any()
    assert (beyond[(ndimage.minimum_filter1d(values, 9, mode="wrap") > 0) & (guess > 0)] > 0).all()
    assert beyond[(np.roll(beyond, 1) == 0) | (np.roll(beyond, -1) == 0)].max(initial=0) <= 2.0 * STEEPEST


def test_a_couch_that_grazes_the_edge_gets_no_skin():
    solid = abs(np.arange(512) - 256) < 20
    assert not anchored(np.full(512, -15.0), solid, 2.0).any()


def test_an_unsure_outline_is_smoothed_farther_along_the_patient():
    positions_mm = np.arange(0, 300, 3.0)
    radii_mm = np.tile(200 + 10 * np.sin(positions_mm * 2 * np.pi / 60)[:, None], 2)
    errors_mm = np.tile([1.0, 15.0], (len(positions_mm), 1))
    sure, unsure = np.ptp(smoothed_along(positions_mm, radii_mm, errors_mm)[20:-20], axis=0)
    assert sure > 14 and unsure < 3


def test_a_taper_keeps_its_ends():
    positions_mm = np.arange(0, 300, 3.0)
    radii_mm = 100 + 0.3 * positions_mm[:, None]
    assert abs(smoothed_along(positions_mm, radii_mm, np.full_like(radii_mm, 10)) - radii_mm).max() < 1.5
