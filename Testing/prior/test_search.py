import numpy as np
import pytest
import torch
from engine_scenes import GRID, anatomy
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Settings
from lsr_ct.prior.descent import Schedule, minimise
from lsr_ct.prior.prior import Prior
from lsr_ct.prior.search import SearchBudget, Searcher, chain_batches, pixel_misfit
from lsr_ct.tomo.resampling import Resampler


def test_each_row_finds_its_own_minimum_and_the_search_stops():
    goal, scale = torch.linspace(-1, 1, 24).view(3, 8), torch.logspace(0, 2, 8)
    best, steps = minimise(lambda x: 1e-3 + (scale * (x - goal) ** 2).sum(1), torch.zeros(3, 8), Schedule(steps=100))
    torch.testing.assert_close(best, goal, atol=0.005, rtol=0)
    assert steps < 100


@given(st.integers(0, 1000), st.floats(0.01, 100), st.integers(0, 12))
def test_a_search_never_ends_worse_than_it_began(seed, rate, steps):
    start = torch.randn(3, 5, generator=torch.Generator().manual_seed(seed))

    def rugged(x):
        return (torch.sin(9 * x) + x**4 + (9 - x).sqrt()).sum(1)  # not a number beyond 9

    best, _ = minimise(rugged, start, Schedule(steps=steps, rate=rate))
    assert (rugged(best) <= rugged(start)).all()


@given(st.sets(st.integers(0, 40)), st.integers(1, 9), st.integers(1, 5))
def test_chains_hold_each_slice_once_and_in_order(chosen, length, width):
    batches = list(chain_batches(sorted(chosen), np.arange(41.0), length, width))
    assert sorted(index for batch in batches for index in batch) == sorted(chosen)
    assert all(len(batch) <= width for batch in batches)


def test_a_chain_ends_at_a_gap():
    assert list(chain_batches(range(4), np.array([0, 2, 50, 52]), 8, 4)) == [[0, 2], [1, 3]]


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
