"""Cone-beam scans of ellipsoids, whose line integrals are exact and owe nothing to the product's projectors."""

import dataclasses

import numpy as np
from lsr_ct.tomo.geometry import ConeGeometry, Rays, centred, even_angles
from scipy import ndimage

MU, SOURCE_MM, LONG = 0.02, 500.0, 1e4
# The centre (x, y, z) in ASTRA's axes, the half axes, and the attenuation that each adds, relative to water.
HEAD = [((0, 0, 0), (80, 64, LONG), 1.0), ((40, 20, 22), (14, 14, 9), 0.5), ((-30, -25, -8), (16, 12, 12), -0.3)]
BONE, METAL = ((25, -22, 24), (16, 16, 14), 0.6), ((45, 12, 26), (5, 5, 5), 12.0)


def scanner(angles=None, bins=72, bin_mm=6.0, offset_mm=0.0, **cone):
    distances = {"source_to_centre_mm": SOURCE_MM, "source_to_detector_mm": 2 * SOURCE_MM}
    angles = angles or even_angles(200, 360)
    rays = Rays(beam="fan-flat", angles=angles, bins=bins, bin_mm=bin_mm, offset_mm=offset_mm, **distances)
    return ConeGeometry(**{"rays": rays, "row_mm": 6.0, "slice_mm": 3.0, "mu_water_per_mm": MU} | cone)


def narrowed(cone, bins):
    return dataclasses.replace(cone, rays=dataclasses.replace(cone.rays, bins=bins))


def scan(ellipsoids, cone, rows=28):
    angle, rays = np.array(cone.rays.angles)[:, None], cone.rays
    u, v = centred(rays.bins, rays.bin_mm) + rays.offset_mm, centred(rows, cone.row_mm) + cone.row_offset_mm
    sin, cos, far = np.sin(angle), np.cos(angle), rays.source_to_detector_mm
    source = np.stack([sin, -cos, 0 * sin], -1) * SOURCE_MM
    way = np.stack(np.broadcast_arrays(u * cos - far * sin, u * sin + far * cos, v[:, None, None]), -1)
    way, total = way / np.linalg.norm(way, axis=-1, keepdims=True), 0
    for centre, axes, value in ellipsoids:
        start, step = (source - centre) / axes, way / axes
        a, b, c = (np.einsum("...i,...i", *pair) for pair in ((step, step), (step, start), (start, start)))
        total = total + value * 2 * np.sqrt((b * b - a * (c - 1)).clip(0)) / a
    return (total * MU).astype(np.float32)


def draw(ellipsoids, x, y, z):
    return sum(
        value * (sum(((p - c) / a) ** 2 for p, c, a in zip((x, y, z), centre, axes, strict=True)) < 1)
        for centre, axes, value in ellipsoids
    )


def truth(ellipsoids, volume):
    """HU where the volume says that its voxels lie, and the voxels of the body that are clear of any edge."""
    x, posterior, z = np.tensordot(volume.affine[:3, :3], np.indices(volume.voxels.shape)[::-1], 1)
    hu = draw(ellipsoids, *(np.array([x, posterior, z]).T + volume.affine[:3, 3]).T * [[[[1]]], [[[-1]]], [[[1]]]])
    flat = ndimage.maximum_filter(hu, 3) == ndimage.minimum_filter(hu, 3)
    return (hu - 1) * 1000, flat & (hu > 0.5)
