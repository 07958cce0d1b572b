import dataclasses
import json

import pytest
import torch
from lsr_ct.errors import LsrError
from lsr_ct.prior.model_file import load_model, save_model
from lsr_ct.prior.network import Network, Residual
from lsr_ct.training.recipes import PRESETS, preset_for
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TINY = PRESETS["tiny"].architecture


def test_the_default_preset_is_the_bundled_models():
    assert preset_for(load_model()[0].architecture) is PRESETS["bundled"]


def test_the_papers_preset_is_as_published():
    recipe = PRESETS["paper"]
    network, image = Network(recipe.architecture), torch.rand(1, 1, 512, 512)
    with torch.no_grad():
        decoded, latents, _ = network.encode(image, torch.nan * image, torch.nan * image)
        assert torch.equal(network.decode(latents), decoded), "the encoder reads the image alone"
    assert decoded.shape == image.shape
    assert [latent.shape[1:] for latent in latents] == recipe.architecture.latent_shapes == [(8, 8, 8)]
    for half in (network.encoder, network.decoder):
        blocks = [module for module in half.modules() if isinstance(module, Residual)]
        assert all(isinstance(block.norm, torch.nn.GroupNorm) for block in blocks)
        widening = [block for block in blocks if block.first.in_channels != block.second.out_channels]
        assert [block.shortcut.kernel_size for block in widening] == [(1, 1)] * 3
    assert network.encoder.heads[0].in_channels == 128
    total = recipe.total_steps(1600)
    assert (recipe.batch, total) == (16, 100 * 100)
    rates = [recipe.rate_at(100 * epoch, total) for epoch in (0, 24, 25, 50, 75, 99)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-6])


def test_a_model_file_gives_its_network_back(tmp_path):
    network = Network(dataclasses.replace(TINY, latent_channels=(4,), norm_groups=4, reads_damage=False))
    save_model(network, tmp_path / "m.safetensors")
    loaded, _ = load_model(tmp_path / "m.safetensors")
    assert loaded.architecture == network.architecture
    assert all(torch.equal(a.half().float(), b) for a, b in zip(network.parameters(), loaded.parameters(), strict=True))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "2"}, "newer release"),
        ({"format": "other"}, "not an LSR model"),
        ({"architecture": "{}"}, "do not match"),
        ({"architecture": "[]"}, "do not match"),
        ({"architecture": json.dumps(dataclasses.asdict(TINY) | {"size": 67})}, "do not match"),
        ({"architecture": json.dumps(dataclasses.asdict(TINY) | {"pixel_mm": 0})}, "do not match"),
    ],
)
def test_a_mismatched_file_is_named(tmp_path, change, cause):
    good, bad = tmp_path / "good.safetensors", tmp_path / "bad.safetensors"
    save_model(Network(TINY), good)
    with safe_open(good, "pt") as file:
        save_file(load_file(good), bad, file.metadata() | change)
    with pytest.raises(LsrError, match=cause):
        load_model(bad)


def test_weights_beyond_half_precision_replace_no_file(tmp_path):
    network, path = Network(TINY), tmp_path / "m.safetensors"
    save_model(network, path)
    before = path.read_bytes()
    network.decoder.constant.data.fill_(1e6)
    with pytest.raises(LsrError, match="too large"):
        save_model(network, path)
    assert path.read_bytes() == before
