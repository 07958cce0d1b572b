import copy

import torch
from lsr_ct.metal.refiner import load_refiner
from lsr_ct.prior.adapter import Adapter
from lsr_ct.prior.prior import Prior
from torch import nn

CPU = torch.device("cpu")


def test_merging_computes_what_training_did():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 1))
    images = torch.randn(1, 2, 6, 6)
    adapter = Adapter.untrained(network, "", rank=4)
    attached = copy.deepcopy(network)
    adapter.attach_to(attached)
    assert torch.equal(attached(images), network(images))

    for change in adapter.changes:
        nn.init.normal_(change.up)
    assert not torch.allclose(attached(images), network(images))
    adapter.merge_into(network)
    torch.testing.assert_close(network(images), attached(images))


def test_the_bundled_adapter_changes_only_the_model_that_it_was_trained_on():
    def air(prior):
        nothing = torch.zeros(1, *prior.canvas().shape)
        return prior.encode(nothing, nothing + 1, nothing).images

    adapter = load_refiner(None, CPU)[0].adapter
    plain = air(Prior(None, CPU))
    assert not torch.equal(air(Prior(None, CPU, adapter)), plain)
    adapter.model_sha256 = "another"
    assert torch.equal(air(Prior(None, CPU, adapter)), plain)
