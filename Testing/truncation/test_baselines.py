import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.metal.baselines import nmar
from lsr_ct.simulation.implants import Implant
from lsr_ct.simulation.scanner import Damage, Scanner, scanner_rays
from lsr_ct.tomo.backends import make_projector
from lsr_ct.tomo.extrapolation import water_cylinder
from lsr_ct.tomo.inpainting import interpolate_gaps
from lsr_ct.tomo.projector import metal_trace
from lsr_ct.truncation.baselines import Ellipse, adt
from research_scans import GRID, person

BEAMS = ["parallel", "fan-flat", "fan-curved"]


def disc(rays, radius, x, y):
    angles = np.array(rays.angles)[:, None] - rays.fan_angles
    from_axis = rays.distances_mm - x * np.cos(angles) - y * np.sin(angles)
    return torch.tensor(2 * np.sqrt(np.maximum(radius**2 - from_axis**2, 0)), dtype=torch.float32)[None]


def window(rays, low, high):
    return torch.from_numpy((rays.distances_mm > low) & (rays.distances_mm < high))


@pytest.mark.parametrize("beam", BEAMS)
@pytest.mark.parametrize(("method", "allowed"), [(water_cylinder, 0.1), (adt, 0.25)])
def test_a_water_disc_is_continued_past_a_lopsided_field(method, allowed, beam):
    rays = scanner_rays(beam, 90, 250, 500)
    true, measured = disc(rays, 140, 15, -10), window(rays, -70, 105)
    error = (method(true * measured, measured, rays) - true).abs().sum()
    assert error < allowed * (true * ~measured).sum()


@pytest.mark.parametrize("method", [water_cylinder, adt])
def test_the_order_of_the_views_does_not_matter(method):
    rays = scanner_rays("parallel", 60, 125, 500)
    order = np.random.default_rng(0).permutation(60)
    shuffled = dataclasses.replace(rays, angles=tuple(np.array(rays.angles)[order]))
    true, measured = disc(rays, 130, 30, 0), window(rays, -80, 80)
    assert (method(true[:, order], measured, shuffled) - method(true, measured, rays)[:, order]).abs().mean() < 0.2


@pytest.mark.parametrize("method", [water_cylinder, adt])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(seed=st.integers(0, 99), share=st.sampled_from([0, 0.02, 0.5, 0.95, 1]), radius=st.sampled_from([0, 40, 200]))
def test_any_mask_keeps_its_rays_and_ignores_the_others(method, seed, share, radius):
    rays = scanner_rays("fan-flat", 12, 40, 500)
    true = disc(rays, radius, 10, 0)
    measured = torch.from_numpy(np.random.default_rng(seed).random(true.shape) < share)
    whole = method(torch.where(measured, true, torch.nan), measured, rays)
    assert torch.equal(whole[measured], true[measured])
    assert whole.isfinite().all()
    assert (whole >= 0).all()
    assert (whole[~measured.any(-1)] == 0).all()


def test_the_hull_is_found_from_central_rays():
    rays, true = scanner_rays("parallel", 90, 100, 240), Ellipse(170, 110, 12, -20, 0.2, 0.9)
    angles, distances = (a.ravel() for a in np.meshgrid(rays.angles, rays.distances_mm))
    found = Ellipse.fit(true.project(angles, distances), angles, distances)
    assert np.allclose(found.shadow(angles), true.shadow(angles), atol=1)


def test_adt_makes_the_views_agree_on_the_mass():
    rays = scanner_rays("parallel", 90, 96, 500)
    true = make_projector(GRID, rays).project(torch.from_numpy(person()[:1] / 1000 + 1))
    measured = window(rays, -110, 110)
    masses = {method: method(true * measured, measured, rays).sum(-1) for method in (water_cylinder, adt)}
    assert masses[adt].std() < masses[water_cylinder].std() / 2
    assert abs(masses[adt].mean() / true.sum(-1).mean() - 1) < 0.05


@pytest.mark.parametrize("beam", BEAMS[:2])
def test_nmar_beats_linear_interpolation_which_beats_nothing(beam):
    projector = make_projector(GRID, scanner_rays(beam, 160, 128, 500))
    scanner = Scanner(projector, Damage(implants=(Implant((-90, 0), (-90, 0), 20, "steel"),)))
    discs = [GRID.distance_mm(centre) < radius for centre, radius in (((0, -40), 20), ((55, -80), 25), ((0, 0), 150))]
    bone_air_and_water = np.select(discs, [2.0, 0.0, 1.0])
    scan = scanner.scan(torch.from_numpy(bone_air_and_water).float()[None], np.random.default_rng(0))
    measured = ~metal_trace(scan.metal > 0, projector)
    normalised = nmar(scan.sinogram, measured, scan.metal > 0, projector)
    errors = [
        (s - scan.true_sinogram).abs().mean()
        for s in (normalised, interpolate_gaps(scan.sinogram, measured), scan.sinogram)
    ]
    assert errors[0] < 0.8 * errors[1] < 0.2 * errors[2]
    assert torch.equal(normalised[measured], scan.sinogram[measured])
