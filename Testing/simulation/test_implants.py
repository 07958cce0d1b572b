import numpy as np
import pytest
import torch
from lsr_ct.simulation.hardware import Part, rod
from lsr_ct.simulation.implants import Implant, metal_paths
from lsr_ct.simulation.scanner import paper_rays, scanner_rays


@pytest.mark.parametrize(
    "rays",
    [scanner_rays("parallel", 90, 250, 500), scanner_rays("fan-flat", 360, 250, 500), paper_rays(360, 250)],
    ids=["parallel", "fan", "short scan"],
)
def test_a_ray_crosses_a_disc_along_its_chord(rays):
    right, down, radius = 70, -40, 15
    angles = np.array(rays.angles)[:, None] - rays.fan_angles
    from_centre = abs(rays.distances_mm - right * np.cos(angles) + down * np.sin(angles))
    disc = Implant((right, down), (right, down), 2 * radius, "steel")
    found = metal_paths([disc.part], rays)["steel"].mean(-1).numpy()
    through = from_centre < radius - 4
    np.testing.assert_allclose(found[through], 2 * np.sqrt(radius**2 - from_centre[through] ** 2), atol=0.7)
    assert found[from_centre > radius + 2].max() < 1e-3


def test_a_batch_of_parts_gives_each_slice_its_own():
    rays = scanner_rays("parallel", 20, 64, 200)
    ends, widths, densities = np.array([[0, 30j], [-40, 10 + 5j]]), np.array([[4.0], [9.0]]), np.array([1.0, 0.5])
    together = metal_paths([Part(rod(ends, widths), "steel", densities[:, None, None])], rays)["steel"]
    for paths, line, (width,), density in zip(together, ends, widths, densities, strict=True):
        torch.testing.assert_close(paths, metal_paths([Part(rod(line, width), "steel", density)], rays)["steel"])
