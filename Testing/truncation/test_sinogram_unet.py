import torch
from lsr_ct.simulation.scanner import paper_rays, within_field
from lsr_ct.truncation.sinogram_unet import SinogramUNet, UNetArchitecture


def test_measured_rays_are_kept_and_joined_and_no_other_is_read():
    torch.manual_seed(0)
    network, rays = SinogramUNet(UNetArchitecture(widths=(4, 4))), paper_rays(100, 300)
    torch.nn.init.constant_(network.head[0].bias, 0.3)  # an error of 60 mm, which must not show as a step
    whole = 2 * (150**2 - torch.tensor(rays.distances_mm).float() ** 2).clamp(min=0).sqrt().expand(1, *rays.shape)
    measured = within_field(rays, 75, whole.device).expand_as(whole)
    extended = network.extend(whole * measured, measured, rays)
    assert torch.equal(extended[measured], whole[measured])
    assert torch.equal(extended, network.extend(whole, measured, rays))
    assert extended.diff()[measured.diff()].abs().max() < 10

    torch.nn.init.normal_(network.head[0].weight, std=0.01)
    coarse = paper_rays(96, 128)
    seen = within_field(coarse, 75, whole.device)
    sinogram = 100 + torch.rand(1, *coarse.shape)
    assert torch.equal(network(sinogram, coarse), network(sinogram * seen, coarse)), "training hides the answer"
