import torch
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct.prior.descent import Schedule, minimise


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
