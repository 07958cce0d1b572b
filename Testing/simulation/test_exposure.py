import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsr_ct.simulation.exposure import Exposure, expose_by_curve, split_tissue
from lsr_ct.simulation.materials import BONE_TO_WATER, METALS, MU_WATER_PER_MM


def expose(paths, noise, **settings):
    exposure = Exposure(**settings)
    return exposure.detect(exposure.transmission(paths), noise)


def reading(kvp=120, **paths):
    paths = {name: torch.full((1, 1, 64), float(mm)) for name, mm in paths.items()}
    return float(expose(paths, torch.zeros(1, 1, 64), kvp=kvp)[0, 0, 32])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(mm=st.floats(0, 450), kvp=st.floats(60, 150))
def test_water_reads_its_own_thickness(mm, kvp):
    assert reading(kvp, water=mm) == pytest.approx(mm, abs=0.6)


@pytest.mark.parametrize("metal", METALS)
def test_metal_hardens_the_beam(metal):
    thin, thick = (reading(water=200, **{metal: mm}) - 200 for mm in (0.5, 5))
    assert 4 * thin < thick < 9.6 * thin


def test_a_lower_voltage_makes_titanium_denser():
    assert reading(80, water=200, titanium=2) - 200 > 1.3 * (reading(140, water=200, titanium=2) - 200)


def test_noise_follows_the_counts():
    noise = torch.randn(1, 200, 64, generator=torch.Generator().manual_seed(0))
    thin, thick, dim = (
        expose({"water": torch.full_like(noise, mm)}, noise, photons=photons).std().item()
        for mm, photons in ((100, 1e6), (300, 1e6), (100, 1e4))
    )
    assert thick / thin == pytest.approx(torch.e ** (100 * MU_WATER_PER_MM), rel=0.2)
    assert dim / thin == pytest.approx(10, rel=0.05)


def test_rays_that_count_nothing_stay_finite():
    assert 400 < reading(water=400, amalgam=200) < 1000


def test_tissues_add_up_to_the_image():
    image = torch.linspace(0, 4, 50)
    parts = split_tissue(image)
    assert torch.allclose(parts["water"] + BONE_TO_WATER * parts["bone"], image)
    assert (parts["bone"][image <= 1.1] == 0).all()


def test_the_curves_spare_other_rays_and_saturate():
    tissue, metal = torch.full((4,), 200.0), torch.tensor([0, 1, 10, 1000.0])
    curves = {"density": 20.0, "knee_mm": 500.0, "ceiling_mm": 600.0, "headroom_mm": 0.0, "grain": 0.0}
    read = expose_by_curve(tissue, metal, torch.ones(4), **{k: torch.tensor(v) for k, v in curves.items()}).numpy()
    assert read[0] == pytest.approx(200)
    assert (read[1:] > read[:-1]).all()
    assert read[-1] == pytest.approx(600, abs=1)
