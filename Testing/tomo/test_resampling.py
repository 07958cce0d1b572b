import numpy as np
import torch
from engine_scenes import GRID, ellipses
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from lsr_ct import Grid
from lsr_ct.tomo.resampling import Resampler, blur, dilate, masked_blur
from scipy import ndimage

CPU = torch.device("cpu")
MASKS = arrays.arrays(bool, (2, 3, 12))


@given(MASKS, st.integers(1, 3))
def test_dilation_is_by_a_square(mask, pixels):
    expected = ndimage.maximum_filter(mask, (1, 2 * pixels + 1, 2 * pixels + 1), mode="constant")
    assert (dilate(torch.from_numpy(mask), pixels).numpy() == expected).all()


@given(st.floats(0.5, 4))
def test_blur_is_gaussian_and_keeps_a_constant(sigma):
    image = np.random.default_rng(0).random((1, 50, 60), np.float32)
    expected = ndimage.gaussian_filter(image, (0, sigma, sigma))
    np.testing.assert_allclose(
        blur(torch.from_numpy(image), sigma)[:, 17:-17, 17:-17], expected[:, 17:-17, 17:-17], atol=0.003
    )
    torch.testing.assert_close(blur(torch.ones(1, 5, 60), sigma), torch.ones(1, 5, 60))


@given(MASKS, st.floats(0.5, 4))
def test_a_masked_blur_takes_nothing_from_outside_its_mask(mask, sigma):
    mask = torch.from_numpy(mask)
    mean = masked_blur(torch.where(mask, 2.0, 99.0), mask, sigma)
    torch.testing.assert_close(mean[mask], torch.full_like(mean[mask], 2))
    assert mean.max() < 2.001


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(-0.7, 0.7))
def test_resampling_to_the_target_and_back_returns_a_smooth_image(down, right, roll):
    image = blur(torch.from_numpy(ellipses(GRID, [(10, 20, 80, 50, 1.0)]))[None], 3.0)
    resampler = Resampler(GRID, Grid.square(128, 3.0), CPU, (down, right), roll)
    assert (resampler.to_source(resampler.to_target(image)) - image).abs().max() < 0.02
