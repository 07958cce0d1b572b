import numpy as np
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from lsr_ct.tomo.geometry import Rays
from lsr_ct.tomo.inpainting import interpolate_gaps, interpolate_shadow, taper

MASKS = arrays.arrays(bool, (2, 3, 12))


@given(MASKS)
def test_gaps_are_interpolated_linearly(measured):
    values = np.random.default_rng(0).random(measured.shape, np.float32)
    filled = interpolate_gaps(torch.from_numpy(values), torch.from_numpy(measured)).numpy()
    for view, known, result in zip(*(a.reshape(-1, 12) for a in (values, measured, filled)), strict=True):
        expected = np.interp(np.arange(12), np.flatnonzero(known), view[known]) if known.any() else 0
        np.testing.assert_allclose(result, expected, atol=1e-6)


@given(MASKS)
def test_tapering_keeps_the_measured_rays(measured):
    values, measured = 1 + 50 * torch.rand(measured.shape), torch.from_numpy(measured)
    tapered = taper(values, measured, Rays.parallel(3, 12, 2.0))
    assert torch.equal(tapered[measured], values[measured])
    assert (tapered >= 0).all()


def test_a_shadow_is_filled_the_shorter_way():
    values = torch.rand(1, 1, 40, generator=torch.Generator().manual_seed(0)).expand(9, 1, 40)
    trusted = torch.ones(9, 1, 40, dtype=torch.bool)
    trusted[4, :, 5:35] = False
    assert (interpolate_shadow(values * trusted, trusted, (1, 1)) - values).abs().max() < 0.04
    turned = interpolate_shadow((values * trusted).transpose(0, 2), trusted.transpose(0, 2), (1, 1))
    assert (turned.transpose(0, 2) - values).abs().max() < 0.04
