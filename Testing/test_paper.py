"""`recipe="paper"` is Equations 2 to 4 and nothing else."""

import numpy as np
import pytest
import torch
from engine_scenes import GRID, anatomy, ellipse_rays, hu
from lsr_ct import (
    ConeGeometry,
    LsrError,
    Rays,
    ScanGeometry,
    Settings,
    correct_metal,
    correct_projections,
    correct_sinogram,
    make_projector,
    paper,
)
from lsr_ct.metal.trace import virtual_rays
from lsr_ct.prior.prior import Prior
from lsr_ct.simulation.scanner import paper_rays
from lsr_ct.tomo.fbp import EXACT
from lsr_ct.tomo.geometry import Grid, even_angles
from lsr_ct.tomo.projector import metal_trace
from lsr_ct.tomo.units import attenuation
from scipy import ndimage

MU = 0.02
RAYS = Rays.parallel(180, 232, 2.2)
GEOMETRY = ScanGeometry(RAYS, 2.0, MU)
PROJECTOR = make_projector(GRID, RAYS)
SINOGRAM = PROJECTOR.project(torch.from_numpy(anatomy()[:2])).numpy() * MU
MEASURED = np.broadcast_to(abs(RAYS.distances_mm) < 75, RAYS.shape)


def run(sinogram, measured=None, **settings):
    chosen = Settings(recipe="paper", fov_mm=GRID.size_mm[0], **settings)
    return correct_sinogram(sinogram, GEOMETRY, chosen, size=GRID.shape[0], measured=measured, keep_sinogram=True)


def test_the_result_is_that_of_the_equations_written_out():
    prior = Prior(None, torch.device("cpu"))
    project = make_projector(prior.canvas(), RAYS).project
    mask, q = torch.tensor(MEASURED), torch.from_numpy(SINOGRAM[:1] * MEASURED / MU)
    z = paper.random_latents(prior, [7, 0]).requires_grad_()
    adam = torch.optim.Adam([z], lr=0.1)
    for _ in range(3):
        adam.zero_grad()
        (mask * project(prior.decode(z)) - q).square().mean().backward()
        adam.step()
    p = (mask * q + ~mask * project(prior.decode(z))).detach()

    result = run(SINOGRAM[:1] * MEASURED, MEASURED, steps=3, seed=7)
    np.testing.assert_allclose(result.sinogram, p.numpy() * MU, atol=1e-3)
    assert (result.sinogram[0][MEASURED] == SINOGRAM[0][MEASURED]).all()
    inside = GRID.distance_mm() < 250
    np.testing.assert_allclose(result.volume.voxels[0][inside], hu(PROJECTOR.fbp(p))[0][inside], atol=1)


def test_a_slice_takes_500_steps_from_noise_or_30_from_its_neighbour(monkeypatch):
    searches = []

    def fit(generate, sinogram, mask, start, steps):
        searches.append((start, steps))
        return start / 2

    monkeypatch.setattr(paper, "fit_latents", fit)
    result = run(SINOGRAM * MEASURED, MEASURED)
    (first, first_steps), (second, second_steps) = searches
    assert [first_steps, second_steps] == [entry.steps for entry in result.record.slices] == [500, 30]
    assert first.std().item() == pytest.approx(1, abs=0.02) and torch.equal(second, first / 2)


def test_lbfgs_ends_the_search_and_unmeasured_rays_do_not_count():
    matrix = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    truth, mask = torch.tensor([[30.0, -20.0, 10.0]]), torch.arange(12) < 8  # too far for 90 steps of Adam
    sinogram = torch.where(mask, truth @ matrix.T, 1e3)
    found = paper.fit_latents(lambda z: z @ matrix.T, sinogram, mask, torch.zeros(1, 3), 100)
    torch.testing.assert_close(found, truth, atol=1e-2, rtol=0)


def test_only_the_metals_trace_is_replaced_and_the_metal_stays():
    through, near = (ellipse_rays(RAYS, [(0, 0, radius, radius, 10)]) for radius in (6, 12))
    sinogram = SINOGRAM[:1] + through * MU
    result = run(sinogram, metal=True, steps=1)
    changed = (result.sinogram != sinogram.astype(np.float32))[0]
    assert changed[through > 0].all() and not changed[near == 0].any()
    assert (result.volume.voxels[0][GRID.distance_mm() < 4] > 3000).all() and result.metal.voxels.any()


def test_a_volume_with_metal_is_reprojected():
    metal = GRID.distance_mm() < 6
    scan = hu(torch.from_numpy(anatomy()[:2]))
    scan[1][metal] = 3071
    settings = Settings(recipe="paper", steps=0, threshold_hu=3000)
    result = correct_metal(scan, settings, spacing_mm=(*GRID.pixel_mm, 2))
    assert [entry.index for entry in result.record.slices] == [1] and result.record.refiner_sha256 is None
    changed = result.volume.voxels != scan
    assert not changed[0].any() and not changed[1][metal].any()

    prior, rays = Prior(None, torch.device("cpu")), virtual_rays(GRID)
    projector = make_projector(GRID, rays)
    trace = metal_trace(torch.from_numpy(result.metal.voxels[1:]).float(), projector)
    q = projector.project(attenuation(torch.from_numpy(scan[1:]).float()))
    generated = make_projector(prior.canvas(), rays).project(prior.decode(paper.random_latents(prior, [0, 1])))
    expected = scan[1] + 1000 * projector.fbp(trace * (generated - q), EXACT)[0].numpy()
    np.testing.assert_allclose(result.volume.voxels[1][~metal], expected.clip(-1000, 3071)[~metal], atol=1)


def test_the_papers_fan_is_reconstructed_whole():
    rays = paper_rays()
    assert rays.shape == (720, 500) and np.ptp(rays.angles) + np.diff(rays.angles)[0] > np.pi + np.ptp(rays.fan_angles)
    disc = ellipse_rays(rays, [(120, -60, 90, 90, 1)])[None] * MU
    result = correct_sinogram(disc, ScanGeometry(rays, 2.0, MU), Settings(recipe="paper", fov_mm=500), size=125)
    assert not result.record.slices, "no ray is missing"
    shading = ndimage.gaussian_filter(result.volume.voxels[0], 1)  # The disc's edge rings at 4 mm, in any geometry.
    assert abs(shading[Grid.square(125, 4).distance_mm((60, 120)) < 70]).max() < 5


def test_a_cone_is_refused():
    fan = Rays(
        beam="fan-flat",
        angles=even_angles(8, 360),
        bins=8,
        bin_mm=4,
        source_to_centre_mm=600,
        source_to_detector_mm=900,
    )
    geometry = ConeGeometry(rays=fan, row_mm=2, slice_mm=2, mu_water_per_mm=MU)
    with pytest.raises(LsrError, match="default recipe"):
        correct_projections(np.ones((4, 8, 8)), geometry, Settings(recipe="paper"))
