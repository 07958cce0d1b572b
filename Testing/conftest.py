import pytest
from hypothesis import settings
from lsr_ct.device import tune_process

tune_process()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test on each kind of device that this machine has."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param


@pytest.fixture
def pretend_card(monkeypatch):
    """A pretend CUDA device with 8 GiB free. It exists inside `with pretend_card:`."""
    import torch
    from pretend_cuda import PretendCuda

    card, node = PretendCuda(), torch.autograd.function.BackwardCFunction
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8 * 2**30, 8 * 2**30))
    monkeypatch.setattr(node, "apply", card.watching(node.apply))
    return card
