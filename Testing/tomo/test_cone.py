import torch
from cone_scenes import HEAD, MU, draw, scan, scanner
from lsr_ct import make_cone_projector
from lsr_ct.tomo.cone import ConeProjector
from lsr_ct.tomo.geometry import Grid, centred, even_angles


def test_layers_of_depth_draw_no_rings(monkeypatch):
    projector = make_cone_projector(Grid.square(64, 3.0), scanner(), 28)
    projections = torch.from_numpy(scan(HEAD, scanner()) / MU)
    usual = projector.fbp(projections)
    monkeypatch.setattr("lsr_ct.tomo.cone.layer_count", lambda *_: 100)
    assert 0 < 1000 * (usual - projector.fbp(projections))[18:24].abs().mean() < 0.25


def test_forward_projection_matches_the_exact_integrals(device):
    cone, grid, z_mm = scanner(even_angles(9, 360), row_offset_mm=40), Grid.square(96, 2.0), centred(60, 2.0) + 20
    balls = [((45, 20, 30), (25, 20, 12), 1.0), ((-40, -10, 5), (18, 25, 20), 1.0)]
    images = torch.tensor(draw(balls, centred(96, 2.0), -centred(96, 2.0)[:, None], z_mm[:, None, None]))
    projector = ConeProjector(grid, z_mm, 2.0, cone.rays, cone.heights_mm(28), torch.device(device))
    exact = scan(balls, cone) / MU
    error = projector.project(images).cpu().numpy() - exact
    assert abs(error).sum() < 0.04 * exact.sum()
    assert abs(error.sum()) < 0.01 * exact.sum()
