import numpy as np
import pytest
from lsr_ct.simulation.phantom import torso
from lsr_ct.simulation.sample import on_grid_of, sample_with_truth
from lsr_ct.tomo.geometry import Grid

GRID = Grid.square(128, 3.5)


def test_the_abdomen_has_a_liver_and_the_chest_has_lungs():
    abdomen, chest = torso(GRID, [128, 288], noise_hu=0)
    right_side = np.s_[55:70, 35:48]
    assert np.median(abdomen[right_side]) == pytest.approx(108, abs=5)
    assert np.median(chest[right_side]) < -800
    for hu in (abdomen, chest):
        assert hu[0, 0] == -1000
        assert hu[70:90, 58:70].max() > 400, "the spine lies behind the middle"


def test_neighbours_are_alike_and_people_differ():
    first, near, far = torso(GRID, [90, 92, 150], noise_hu=0)
    assert 0 < abs(near - first).mean() < abs(far - first).mean() / 3
    assert np.array_equal(torso(GRID, [90]), torso(GRID, [90]))
    assert abs(torso(GRID, [90], seed=1, noise_hu=0) - first).mean() > 5


def test_every_grid_shows_the_same_person():
    fine = torso(Grid((200, 256), (1.75, 1.75)), [96], noise_hu=0)[0].reshape(100, 2, 128, 2).mean((1, 3))
    assert abs(fine - torso(GRID, [96], noise_hu=0)[0, 14:-14]).mean() < 8


def test_the_noise_is_as_strong_as_asked():
    quiet, noisy = (torso(GRID, [96], noise_hu=noise) for noise in (0, 20))
    assert (noisy - quiet)[quiet > -200].std() == pytest.approx(20, rel=0.1)


def test_the_sample_has_screws_a_rim_and_padding():
    sample = sample_with_truth(5, 128)
    hu, truth = on_grid_of(sample.scan, sample.truth), sample.truth.voxels
    assert sample.scan.voxels.dtype == np.int16
    assert [(one == 3071).any() for one in hu] == [False, True, True, True, False]
    assert truth.max() < 1000
    distance = Grid.square(128, sample.truth.spacing[0]).distance_mm()
    assert (hu[:, distance > 135] == -1024).all()
    assert (hu - truth)[0, (distance > 128) & (distance < 134) & (truth[0] > -200)].mean() > 300


def test_an_undamaged_sample_is_its_truth():
    sample = sample_with_truth(1, 64, metal=False, truncation=False)
    assert np.array_equal(sample.scan.voxels, sample.truth.voxels.clip(min=-1024))
