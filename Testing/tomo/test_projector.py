import weakref

import numpy as np
import pytest
import torch
from cone_scenes import scanner
from engine_scenes import ellipse_rays, ellipses, rms
from hypothesis import given
from hypothesis import strategies as st
from lsr_ct import Grid, LsrError, Rays, make_cone_projector, make_projector
from lsr_ct.settings import CHOICES
from lsr_ct.tomo.geometry import BEAMS, even_angles
from lsr_ct.tomo.projector import metal_trace
from scipy import ndimage

GRID = Grid((72, 81), (2.0, 2.0))
PARTS = [(5, -4, 62, 50, 1.0), (30, 15, 14, 9, 0.6), (-25, -20, 10, 16, -0.7)]
FAN = {"bins": 128, "bin_mm": 3.2, "source_to_centre_mm": 300, "source_to_detector_mm": 540}
SHUFFLED = np.random.default_rng(0).permutation(np.arange(240) + np.random.default_rng(1).uniform(-0.3, 0.3, 240))
SCANS = {
    "parallel": Rays.parallel(150, 120, 1.8),
    "parallel, full turn": Rays(angles=even_angles(240, 360), bins=120, bin_mm=1.8),
    "parallel, offset": Rays(angles=even_angles(150, 180), bins=140, bin_mm=1.8, offset_mm=9.5),
    "parallel, any angles": Rays(angles=tuple(SHUFFLED * np.pi / 240 - 1), bins=120, bin_mm=1.8),
    "flat": Rays(beam="fan-flat", angles=even_angles(240, 360), **FAN),
    "flat, backward": Rays(beam="fan-flat", angles=even_angles(240, -360), **FAN),
    "flat, short": Rays(beam="fan-flat", angles=tuple(np.add(even_angles(160, 224), 5)), **FAN),
    "flat, half fan": Rays(beam="fan-flat", angles=even_angles(240, 360), **FAN | {"bins": 80}, offset_mm=80),
    "flat, any angles": Rays(beam="fan-flat", angles=tuple(SHUFFLED * np.pi / 120), **FAN),
    "curved": Rays(beam="fan-curved", angles=even_angles(240, 360), **FAN, offset_mm=0.8),
    "curved, short": Rays(beam="fan-curved", angles=even_angles(180, 250), **FAN),
}


@pytest.fixture(params=["torch", "astra"])
def backend(request):
    if request.param == "astra":
        pytest.importorskip("astra")
    return request.param


@pytest.mark.parametrize("name", SCANS)
def test_projection_and_reconstruction_match_analytic_ellipses(name, backend, device):
    projector, image, exact = (
        make_projector(GRID, SCANS[name], backend, device),
        ellipses(GRID, PARTS),
        ellipse_rays(SCANS[name], PARTS),
    )
    projected = projector.project(torch.from_numpy(image)[None].to(device))[0].cpu().numpy()
    assert abs(projected - exact).mean() < 0.005 * exact.max()
    reconstructed = projector.fbp(torch.from_numpy(exact)[None].to(device))[0].cpu().numpy()
    flat = (ndimage.maximum_filter(image, 5) == ndimage.minimum_filter(image, 5)) & (image > 0)
    assert rms((reconstructed - image)[flat]) < 0.008
    assert abs((reconstructed - image)[flat].mean()) < 0.002


@pytest.mark.parametrize("name", SCANS)
def test_the_back_ends_agree(name):
    pytest.importorskip("astra")
    image = torch.from_numpy(ndimage.gaussian_filter(ellipses(GRID, PARTS), 1))[None]
    ours, theirs = (make_projector(GRID, SCANS[name], backend).project(image) for backend in ("torch", "astra"))
    assert (ours - theirs).abs().mean() < 0.002 * theirs.max()


def assert_adjoint(projector):
    generator = torch.Generator().manual_seed(0)
    image, rays = (
        torch.randn(3, *shape, generator=generator) for shape in (projector.grid.shape, projector.rays.shape)
    )
    projected = projector.project(image.requires_grad_())
    assert (projected * rays).sum().item() == pytest.approx(
        (image * projector.adjoint(rays)).sum().item(), abs=1e-4 * projected.norm().item()
    )
    (projected * rays).sum().backward()
    torch.testing.assert_close(image.grad, projector.adjoint(rays))


@pytest.mark.parametrize("name", SCANS)
def test_the_adjoint_is_exact_and_is_the_gradient(name, backend):
    assert_adjoint(make_projector(GRID, SCANS[name], backend))


@given(
    shape=st.tuples(st.integers(2, 30), st.integers(2, 30)),
    pixel_mm=st.tuples(st.floats(0.5, 2), st.floats(0.5, 2)),
    beam=st.sampled_from(BEAMS),
    angles=st.lists(st.floats(-7, 7), min_size=1, max_size=9),
    bins=st.integers(2, 50),
    bin_mm=st.floats(0.5, 3),
    offset_mm=st.floats(-5, 5),
)
def test_the_adjoint_is_exact_for_any_geometry(shape, pixel_mm, angles, **detector):
    rays = Rays(angles=tuple(angles), source_to_centre_mm=200, source_to_detector_mm=300, **detector)
    assert_adjoint(make_projector(Grid(shape, pixel_mm), rays))


@pytest.mark.parametrize("beam", ["parallel", "flat", "curved", "cone"])
def test_the_verbs_mean_the_same_for_every_geometry(beam, device):
    grid = Grid.square(48, 3.0)
    if beam == "cone":
        projector = make_cone_projector(grid, scanner(even_angles(90, 360)), 3, device)
    else:
        projector = make_projector(grid, SCANS[beam], device=device)
    disc = torch.from_numpy(ellipses(grid, [(0, 0, 50, 50, 1.0)])).to(device).expand(3, -1, -1)
    middle = np.s_[:, 16:32, 16:32]
    rays = projector.project(disc)
    assert rays.shape == (3, *projector.rays.shape) and rays.amax(2).mean().item() == pytest.approx(100, rel=0.01)
    assert (projector.fbp(rays)[middle] - 1).abs().mean() < 0.01
    assert (projector.back_project(torch.ones_like(rays))[middle] / np.pi - 1).abs().max() < 0.02
    image, other = (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x) ** 8 for x in (disc, rays))
    product = (projector.project(image) * other).sum().item()
    assert (image * projector.adjoint(other)).sum().item() == pytest.approx(product, rel=1e-4)


def test_oblong_pixels_project_as_the_object_does():
    grid = Grid((110, 61), (1.3, 2.6))
    exact = ellipse_rays(SCANS["parallel"], PARTS)
    projected = make_projector(grid, SCANS["parallel"]).project(torch.from_numpy(ellipses(grid, PARTS))[None])
    assert abs(projected[0].numpy() - exact).mean() < 0.005 * exact.max()


@pytest.mark.parametrize("name", ["parallel", "flat, short"])
def test_reconstruction_is_differentiable_and_batched(name):
    projector = make_projector(GRID, SCANS[name])
    rays = torch.randn(11, *SCANS[name].shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    images = projector.fbp(rays)
    torch.testing.assert_close(images[9], projector.fbp(rays[9:10])[0], atol=1e-5, rtol=1e-4)
    images.square().sum().backward()
    assert (rays.grad * rays).sum().item() == pytest.approx(2 * images.square().sum().item(), rel=1e-3)


def test_softer_filters_pass_less_noise():
    projector = make_projector(GRID, SCANS["parallel"])
    noise = torch.randn(1, *SCANS["parallel"].shape, generator=torch.Generator().manual_seed(0))
    order = sorted(CHOICES["filter"], key=lambda name: -projector.fbp(noise, name).std())
    assert order == ["ram-lak", "shepp-logan", "cosine", "hamming", "hann"]


@pytest.mark.parametrize("name", ["parallel", "flat"])
def test_the_trace_holds_every_ray_through_the_metal_and_few_others(name, backend):
    metal, wider = [(20, 10, 5, 5, 1)], [(20, 10, 10, 10, 1)]
    mask = torch.from_numpy(ellipses(GRID, metal) > 0.3)[None]
    trace = metal_trace(mask, make_projector(GRID, SCANS[name], backend))[0].numpy()
    assert trace[ellipse_rays(SCANS[name], metal) > 0].all()
    assert not trace[ellipse_rays(SCANS[name], wider) == 0].any()


def test_astra_refuses_oblong_pixels_but_not_rounded_ones():
    pytest.importorskip("astra")
    rays = Rays.parallel(8, 32, 1.0)
    with pytest.raises(LsrError, match="square pixels"):
        make_projector(Grid((16, 16), (1.0, 1.2)), rays, "astra")
    assert make_projector(Grid((16, 16), (1.0, 1.00005)), rays, "astra").project(torch.ones(1, 16, 16)).max() > 15


@pytest.mark.parametrize("name", ["parallel", "flat"])
def test_a_projectors_tables_are_freed_without_the_garbage_collector(name):
    projector = make_projector(GRID, SCANS[name])
    projector.fbp(projector.project(torch.ones(1, *GRID.shape)))
    alive = weakref.ref(projector.parallel)
    del projector
    assert alive() is None
