import numpy as np
import torch
from engine_scenes import GRID, ellipses, scanner
from lsr_ct.tomo.interior import InteriorBiases


def test_the_biases_span_an_error_in_the_outer_rays_but_not_anatomy():
    projector, inside = scanner(), torch.from_numpy(GRID.distance_mm() < 100)[None]
    place, angle = projector.rays.distances_mm, np.array(projector.rays.angles)[:, None]
    error = (30 + 15 * np.cos(2 * angle) + 9 * np.sign(place) * np.sin(angle)) * np.exp(
        -(((abs(place) - 135) / 15) ** 2)
    )
    bias = projector.fbp(torch.tensor(error[None]).float())
    lesion = torch.from_numpy(ellipses(GRID, [(40, 30, 10, 10, 0.2)]))
    biases = InteriorBiases(GRID, (0, 0), 100, torch.device("cpu"))
    fitted = biases.draw(biases.fit(bias + lesion, inside))
    assert bias[inside].abs().mean() > 0.02
    assert (fitted - bias)[inside].abs().mean() < 0.05 * bias[inside].abs().mean()
