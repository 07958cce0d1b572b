import math

import numpy as np
import pytest
import torch
from engine_scenes import GRID, anatomy
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Settings
from lsr_ct.prior.prior import Prior
from lsr_ct.prior.search import SearchBudget, Searcher, chain_batches, pixel_misfit
from lsr_ct.tomo.resampling import Resampler


@given(st.sets(st.integers(0, 40)), st.integers(1, 9), st.integers(1, 5))
def test_chains_hold_each_slice_once_and_in_order(chosen, length, width):
    batches = list(chain_batches(sorted(chosen), np.arange(41.0), length, width))
    assert sorted(index for batch in batches for index in batch) == sorted(chosen)
    assert all(len(batch) <= width for batch in batches)
    when = {index: place for place, batch in enumerate(batches) for index in batch}
    starts = [index for index in chosen if when.get(index - 1) != when[index] - 1]
    runs = np.split(sorted(chosen), np.flatnonzero(np.diff(sorted(chosen)) > 1) + 1)
    assert len(starts) <= sum(math.ceil(len(run) / length) for run in runs), "a slice does not follow its predecessor"
    assert len(list(chain_batches(sorted(chosen), np.arange(41.0), length, 41))) <= length


@pytest.fixture(scope="module")
def scene():
    prior = Prior(None, torch.device("cpu"))
    image = Resampler(GRID, prior.canvas(), torch.device("cpu")).to_target(torch.from_numpy(anatomy()[:1]))
    return prior, image


def solve(searcher, index, image):
    misfit = pixel_misfit(image.roll(2, 2), torch.ones(1))
    found, steps = searcher.solve([index], searcher.prior.encode(image, torch.ones(1)), lambda: misfit)
    return misfit(found, [0]).item(), steps[0]


def test_a_slice_starts_from_its_predecessor_unless_the_anatomy_jumps(scene):
    prior, image = scene
    searcher = Searcher(prior, Settings(), SearchBudget(first_steps=6, next_steps=2, regularisation=0))
    first, second, jumped = solve(searcher, 0, image), solve(searcher, 1, image), solve(searcher, 2, image.roll(90, 1))
    assert [first[1], second[1], jumped[1]] == [6, 2, 6]
    assert second[0] <= first[0]
    apart = Searcher(prior, Settings(start="encoder"), SearchBudget(first_steps=6, next_steps=2, regularisation=0))
    assert solve(apart, 0, image) == solve(apart, 1, image) == first


def test_a_random_start_follows_its_seed(scene):
    prior, image = scene
    effort = SearchBudget(first_steps=0, next_steps=0, regularisation=0)
    a, b, c = (solve(Searcher(prior, Settings(start="random", steps=2, seed=s), effort), 0, image) for s in (1, 1, 2))
    assert a == b != c
