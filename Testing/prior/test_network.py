import pytest
import torch
from lsr_ct.prior.model_file import load_model
from lsr_ct.prior.network import Network, Residual
from lsr_ct.training.recipes import PRESETS, preset_for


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
