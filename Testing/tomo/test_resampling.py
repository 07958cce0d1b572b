import numpy as np
import pytest
import torch
from engine_scenes import GRID, ellipses, scanner
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from lsr_ct import Grid, Rays
from lsr_ct.tomo.completion import Completion
from lsr_ct.tomo.fbp import view_shares
from lsr_ct.tomo.geometry import even_angles
from lsr_ct.tomo.inpainting import interpolate_gaps, taper
from lsr_ct.tomo.interior import InteriorBiases
from lsr_ct.tomo.resampling import Resampler, blur, dilate
from scipy import ndimage

CPU = torch.device("cpu")
MASKS = arrays.arrays(bool, (2, 3, 12))


@given(MASKS)
def test_bridging_is_linear_interpolation(measured):
    values = np.random.default_rng(0).random(measured.shape, np.float32)
    bridged = interpolate_gaps(torch.from_numpy(values), torch.from_numpy(measured)).numpy()
    for view, known, result in zip(*(a.reshape(-1, 12) for a in (values, measured, bridged)), strict=True):
        expected = np.interp(np.arange(12), np.flatnonzero(known), view[known]) if known.any() else 0
        np.testing.assert_allclose(result, expected, atol=1e-6)


@given(MASKS)
def test_tapering_keeps_the_measured_rays(measured):
    values, measured = 1 + 50 * torch.rand(measured.shape), torch.from_numpy(measured)
    tapered = taper(values, measured, Rays.parallel(3, 12, 2.0))
    assert torch.equal(tapered[measured], values[measured])
    assert (tapered >= 0).all()


@given(MASKS, st.integers(1, 3))
def test_growing_is_dilation(mask, pixels):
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


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(-0.7, 0.7))
def test_resampling_there_and_back_returns_a_smooth_image(down, right, roll):
    image = blur(torch.from_numpy(ellipses(GRID, [(10, 20, 80, 50, 1.0)]))[None], 3.0)
    resampler = Resampler(GRID, Grid.square(128, 3.0), CPU, (down, right), roll)
    assert (resampler.to_source(resampler.to_target(image)) - image).abs().max() < 0.02


@given(st.lists(st.integers(0, 359), min_size=2, max_size=40, unique=True))
def test_views_never_stand_for_more_than_half_a_turn(degrees):
    shares = view_shares(Rays(angles=tuple(np.radians(degrees)), bins=2, bin_mm=1))
    assert (shares > 0).all()
    assert shares.sum() <= np.pi + 1e-6


@pytest.mark.parametrize(("views", "arc", "full"), [(120, 120, 180), (30, 180, 180), (400, 180, 400)])
def test_completion_adds_the_missing_views_and_bins(views, arc, full):
    scanned = Rays(angles=even_angles(views, arc), bins=50, bin_mm=2.0)
    completion = Completion(scanned, 100, np.radians(1))
    assert len(completion.rays.angles) == full
    assert completion.rays.distances_mm.min() <= -100 and completion.rays.distances_mm.max() >= 100
    places = torch.tensor(completion.rays.distances_mm).expand(1, full, -1)
    np.testing.assert_allclose(completion.scanned(places)[0, 0], scanned.distances_mm)


def test_the_biases_span_an_error_in_the_outer_rays_but_not_anatomy():
    projector, inside = scanner(), torch.from_numpy(GRID.distance_mm() < 100)[None]
    place, angle = projector.rays.distances_mm, np.array(projector.rays.angles)[:, None]
    error = (30 + 15 * np.cos(2 * angle) + 9 * np.sign(place) * np.sin(angle)) * np.exp(
        -(((abs(place) - 135) / 15) ** 2)
    )
    bias = projector.fbp(torch.tensor(error[None]).float())
    lesion = torch.from_numpy(ellipses(GRID, [(40, 30, 10, 10, 0.2)]))
    biases = InteriorBiases(GRID, (0, 0), 100, CPU)
    fitted = biases.draw(biases.fit(bias + lesion, inside))
    assert bias[inside].abs().mean() > 0.02
    assert (fitted - bias)[inside].abs().mean() < 0.05 * bias[inside].abs().mean()
