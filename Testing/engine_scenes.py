"""Objects with known truth for the engine's tests."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from lsr_ct.io.read import read_volume
from lsr_ct.simulation.phantom import torso
from lsr_ct.tomo.backends import make_projector
from lsr_ct.tomo.geometry import Grid, Rays, centred
from lsr_ct.tomo.inpainting import taper
from lsr_ct.volume.volume import Volume
from scipy import ndimage

SHARED = Path(__file__).parents[2] / "shared" / "ct"
GRID = Grid.square(192, 2.2)


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip("needs the real scans")
    return read_volume(SHARED / name)


def ellipses(grid, parts):
    """Parts are (x, y, half-width, half-height, value) in ASTRA's frame, where y points up."""
    y = -centred(4 * grid.shape[0], grid.pixel_mm[0] / 4)[:, None]
    x = centred(4 * grid.shape[1], grid.pixel_mm[1] / 4)
    fine = sum(value * (np.hypot((x - x0) / a, (y - y0) / b) < 1) for x0, y0, a, b, value in parts)
    return fine.reshape(grid.shape[0], 4, grid.shape[1], 4).mean((1, 3)).astype(np.float32)


def ellipse_rays(rays, parts):
    """Exact line integrals, from each ray's two ends as ASTRA's documentation places them."""
    angle, u = np.array(rays.angles)[:, None], centred(rays.bins, rays.bin_mm) + rays.offset_mm
    along, toward = np.exp(1j * angle), 1j * np.exp(1j * angle)
    if rays.beam == "parallel":
        start, direction = u * along, toward + 0 * u
    else:
        start, reach = -rays.source_to_centre_mm * toward + 0 * u, rays.source_to_detector_mm
        flat = rays.beam == "fan-flat"
        direction = reach * toward + u * along if flat else np.cos(u / reach) * toward + np.sin(u / reach) * along
        direction = direction / abs(direction)
    total = 0
    for x0, y0, a, b, value in parts:
        p = (start.real - x0) / a + 1j * (start.imag - y0) / b
        d = direction.real / a + 1j * direction.imag / b
        total = total + value * 2 * np.sqrt((abs(d) ** 2 - (p * d.conj()).imag ** 2).clip(0)) / abs(d) ** 2
    return total.astype(np.float32)


@cache
def anatomy(slices=2):
    """Generated abdominal slices on GRID, as attenuation."""
    return (torso(GRID, 120 + 3.0 * np.arange(slices), noise_hu=5) / 1000 + 1).clip(0).astype(np.float32)


def phantom(grid=GRID, radius=140):
    inserts = [
        (0.5 * radius, 0, 0.08 * radius, 0.08 * radius, 0.8),
        (0, 0.4 * radius, 0.08 * radius, 0.08 * radius, -0.2),
    ]
    return ellipses(grid, [(0, 0, radius, radius, 1.0), *inserts])[None]


def stored(images, grid=GRID, ceiling=3071):
    hu = np.rint((np.asarray(images) - 1) * 1000).clip(-1024, ceiling).astype(np.int16)
    return Volume.from_array(hu, (*grid.pixel_mm[::-1], 3.0))


def hu(images):
    return (np.asarray(images) - 1) * 1000


@cache
def scanner(grid=GRID):
    return make_projector(
        grid, Rays.parallel(round(1.6 * grid.shape[0]), round(1.45 * grid.shape[0]), grid.pixel_mm[0])
    )


def spoil(rays, parts, on):
    """Add metal whose attenuation saturates, as beam hardening and scatter make it."""
    scale = 12 * parts[0][2]
    return rays + 2.5 * scale * torch.log1p(torch.from_numpy(ellipse_rays(on, parts)) / scale)


def with_metal(images, parts, grid=GRID):
    """The images as a scanner shows them with these implants, and where tissue lies clear of the implants."""
    projector = scanner(grid)
    images = torch.as_tensor(images)
    clean = projector.project(images)
    scan = images + projector.fbp(spoil(clean, parts, projector.rays) - clean, "hann")
    clear = ndimage.distance_transform_edt(ellipses(grid, parts) == 0) > 2
    return scan.numpy(), clear & (images.numpy() > 0.5)


def truncated(images, radius_mm, reach, grid=GRID, padding=-2048):
    """A finished volume cut to a circle. Its rays were tapered by `reach`; None is a mere crop."""
    projector, images = scanner(grid), torch.as_tensor(images)
    if reach is not None:
        rays = projector.project(images)
        measured = torch.from_numpy(abs(projector.rays.distances_mm) <= radius_mm).expand_as(rays)
        images = images + projector.fbp(taper(rays, measured, projector.rays, reach) - rays, "hann")
    volume = stored(images, grid)
    volume.voxels[:, grid.distance_mm() > radius_mm] = padding
    return volume


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))
