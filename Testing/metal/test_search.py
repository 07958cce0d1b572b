import numpy as np
import pytest
import torch
from engine_scenes import GRID, anatomy, ellipses, rms, with_metal
from lsr_ct import Grid, Settings
from lsr_ct.metal.refiner import load_refiner
from lsr_ct.metal.search import IMPLANT_MARGIN_MM, PriorSearch, body_canvas, implant_canvas
from lsr_ct.metal.trace import Trace, virtual_rays
from lsr_ct.prior.network import Architecture
from lsr_ct.prior.prior import Prior
from lsr_ct.tomo.backends import Backend
from lsr_ct.tomo.geometry import centred

CPU = Backend(torch.device("cpu"))


@pytest.mark.parametrize("seed", range(20))
def test_both_canvases_hold_every_implant(seed):
    random = np.random.default_rng(seed)
    grid = Grid.square(128, random.uniform(1, 5))
    reach_mm = 0.45 * grid.size_mm[0]
    body = grid.distance_mm(tuple(random.normal(0, 0.1 * reach_mm, 2))) < random.uniform(0.3, 1) * reach_mm
    places = random.uniform(-reach_mm, reach_mm, (random.integers(1, 4), 2))
    metal = np.any([grid.distance_mm(tuple(place)) < 5 for place in places], 0)
    metal_mm = centred(128, grid.pixel_mm[0])[np.argwhere(metal)]
    placing = Architecture(), grid, body, metal
    for canvas in (body_canvas(*placing), implant_canvas(*placing, 192)):
        assert abs(metal_mm - canvas.centre).max() <= canvas.grid.size_mm[0] / 2 - IMPLANT_MARGIN_MM + 1e-6


def test_the_canvas_on_the_implants_changes_the_image_around_them_alone(monkeypatch):
    rods = [(40, -55, 6, 6, 25)]
    scan = torch.from_numpy(with_metal(anatomy()[:1], rods)[0]).float().clamp(0, 4)
    mask = torch.from_numpy(ellipses(GRID, rods) > 5)[None]
    trace = Trace(CPU.projector(GRID, virtual_rays(GRID)), mask)
    prior = Prior(None, CPU.device, load_refiner(None, CPU.device)[0].adapter)
    searching = PriorSearch(prior, Settings(), CPU, GRID, anatomy()[0] > 0.5, mask[0].numpy())
    close = implant_canvas(prior.architecture, GRID, anatomy()[0] > 0.5, mask[0].numpy(), 192)
    both = searching.prior_images(scan, mask, trace.inpaint(scan), trace.lost(), [0])[0][0].numpy()
    monkeypatch.setattr(searching, "_close", None)
    one = searching.prior_images(scan, mask, trace.inpaint(scan), trace.lost(), [0])[0][0].numpy()
    near = GRID.distance_mm(close.centre) < 80
    far = GRID.distance_mm(close.centre) > 0.75 * close.grid.size_mm[0]
    assert (both != one)[near].mean() > 0.99 and abs(both - one)[far].max() < 1e-3
    second = 2 * both - one
    assert rms((second - anatomy()[0])[near]) < 1.3 * rms((one - anatomy()[0])[near]), "it lies in place, mirrored back"


@pytest.mark.parametrize(("apart_mm", "sizes"), [(100, [256, 192]), (380, [256])])
def test_implants_far_apart_get_no_second_canvas(apart_mm, sizes, monkeypatch):
    metal = ellipses(GRID, [(side * apart_mm / 2, 0, 4, 4, 1) for side in (-1, 1)]) > 0
    prior = Prior(None, CPU.device)
    shown = []
    encode = prior.encode
    monkeypatch.setattr(prior, "encode", lambda image, *rest: shown.append(image.shape[-1]) or encode(image, *rest))
    scan = torch.from_numpy(anatomy()[:1])
    search = PriorSearch(prior, Settings(), CPU, GRID, anatomy()[0] > 0.5, metal)
    search.prior_images(scan, torch.from_numpy(metal)[None], scan, torch.zeros_like(scan), [0])
    assert shown == sizes
