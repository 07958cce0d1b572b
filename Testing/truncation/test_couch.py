import numpy as np
import pytest
from lsr_ct import Grid
from lsr_ct.truncation.couch import find_couch
from lsr_ct.truncation.scan import places

AT = places(Grid.square(500, 1.0))
FIELD_MM = 150
BEYOND = (abs(AT) > FIELD_MM) & (abs(AT.real) < 180)


def patient(at):
    return (np.hypot(at.real / 130, at.imag / 100) < 1).astype(float)


def shell(at, level_mm, radius_mm):
    distance_mm = abs(at.astype(complex) - (10 + 1j * (level_mm - radius_mm))) - radius_mm
    return 0.9 * np.exp(-(distance_mm**2) / 3)


def in_field(scene):
    return lambda at: np.where(abs(at) < FIELD_MM, patient(at) + scene(at), np.nan)


def continued(scene, in_slice=None):
    couch = find_couch(in_field(scene), FIELD_MM)
    within, layer, to_right = couch.locate(AT)
    left, right = couch.densities_in(in_field(in_slice or scene))[:, layer]
    drawn = np.zeros(AT.shape)
    drawn[within] = left + to_right * (right - left)
    return drawn[BEYOND]


@pytest.mark.parametrize("radius_mm", [320, 450, 1e6], ids=["tight cradle", "cradle", "flat"])
def test_a_shell_goes_on_as_it_came(radius_mm):
    truth = shell(AT, 120, radius_mm)[BEYOND]
    assert abs(continued(lambda at: shell(at, 120, radius_mm)) - truth).sum() < 0.3 * truth.sum()


def test_a_cradle_below_a_flat_top_is_not_drawn_flat():
    drawn = continued(lambda at: shell(at, 104, 1e6) + shell(at, 147, 450))
    assert drawn[AT[BEYOND].imag < 110].max() > 0.7
    assert not drawn[AT[BEYOND].imag > 110].any()


def test_a_board_that_a_slice_lacks_is_not_drawn_in_it():
    drawn = continued(lambda at: shell(at, 108, 1e6) + shell(at, 120, 1e6), lambda at: shell(at, 120, 1e6))
    assert not drawn[AT[BEYOND].imag < 113].any() and drawn.max() > 0.7


def test_noise_in_the_air_makes_no_couch():
    random = np.random.default_rng(0)
    assert continued(lambda at: random.normal(0, 0.02, at.shape)).mean() < 0.001


def sandwich(at, pad_mm=0):
    """A flat top of foam between two shells, under a pad."""
    top_mm = 80 + pad_mm
    shells = sum(0.45 * np.exp(-((at.imag - level_mm) ** 2) / 3.4) for level_mm in (top_mm, top_mm + 30))
    return shells + 0.05 * ((at.imag > 80) & (at.imag < top_mm + 30))


@pytest.mark.parametrize("pad_mm", [0, 9])
def test_the_shell_that_a_broad_back_hides_is_drawn_unless_a_pad_lies_between(pad_mm):
    def read(at):
        return np.where(abs(at) < FIELD_MM, np.where(at.imag < 80, 0.9, sandwich(at, pad_mm)), np.nan)

    couch = find_couch(read, FIELD_MM)
    levels_mm = np.arange(couch.densities.shape[1]) / 2
    near_back = abs(levels_mm - 80) < 4
    water_mm = couch.densities[:, near_back].sum(1) / 2
    assert water_mm == pytest.approx([sandwich(1j * levels_mm[near_back], pad_mm).sum() / 2] * 2, abs=0.3)
