"""Fields as they really come. The plain padded circle is in test_shapes.py."""

import dataclasses

import numpy as np
import pytest
from engine_scenes import GRID, anatomy, stored, truncated
from lsr_ct import Grid, Settings, Volume
from lsr_ct.truncation.cupping import stated_rays
from lsr_ct.truncation.field import cut_slices, find_field
from lsr_ct.volume.stack import Stack
from lsr_ct.volume.volume import StatedFields
from scipy import ndimage

DISTANCE = GRID.distance_mm()


def stack(voxels, **more):
    volume = Volume.from_array(voxels, (2.2, 2.2, 3))
    return Stack(dataclasses.replace(volume, **more), Settings(air=-1000, water=0))


@pytest.mark.parametrize("reach", [None, 1e-3], ids=["crop", "rim"])
@pytest.mark.parametrize(("order", "fill"), [(1, -1000), (3, -1000), (1, 0)])
def test_a_registered_field_is_found_without_its_blended_edge(reach, order, fill):
    voxels = truncated(anatomy(), 100, reach, padding=-1000).voxels
    moved = np.stack([ndimage.shift(one, (4.4, -6.3), order=order, cval=fill) for one in voxels])
    field = find_field(stack(moved))
    assert field.centre == pytest.approx((4.4 * 2.2, -6.3 * 2.2), abs=1)
    assert 94 < field.radius_mm < 101
    assert cut_slices(stack(moved), field, range(2)) == [0, 1]


def test_a_cone_narrows_toward_its_ends_and_may_leave_slices_empty():
    radii = np.array([0, 0, 55, 80, 110, 110, 110, 110, 110, 110, 70, 0])
    voxels = np.where(radii[:, None, None] >= DISTANCE, stored(anatomy()[:1] + 0.01).voxels, np.int16(-1000))
    field = find_field(stack(voxels))
    assert [field.at(index).radius_mm for index in range(2, 11)] == pytest.approx(radii[2:11], abs=1)
    assert cut_slices(stack(voxels), field, range(12)) == list(range(2, 11))
    assert "narrows" in field.describe(stack(voxels))


def test_a_tilted_field_is_followed_from_slice_to_slice():
    image = stored(anatomy()[:1] + 0.01).voxels[0]
    voxels = np.stack([np.where(GRID.distance_mm((index, 0)) <= 100, image, np.int16(-1024)) for index in range(12)])
    field = find_field(stack(voxels))
    assert [field.at(index).centre[0] for index in (0, 11)] == pytest.approx([0, 11], abs=0.7)


@pytest.mark.parametrize("fill", [-1000, -3024])
def test_a_padded_square_is_a_field(fill):
    voxels = np.pad(stored(anatomy()).voxels[:, 60:130, 50:140], ((0, 0), (30, 20), (10, 40)), constant_values=fill)
    field = find_field(stack(voxels))
    assert (field.inside(stack(voxels).grid) == np.pad(np.ones((70, 90), bool), ((30, 20), (10, 40)))).all()


def test_an_unpadded_square_that_shows_the_rim_has_that_circle_for_its_field():
    image = anatomy() + np.where(DISTANCE < 100, 0.15 / np.sqrt((1.01 - (DISTANCE / 100) ** 2).clip(0.01)), -1.2)
    field = find_field(stack(1000 * (image[:, 56:136, 56:136] - 1)))
    assert field.source == "rim" and field.radius_mm == pytest.approx(100, abs=4)


def test_a_body_in_masked_air_has_no_edge():
    body = ndimage.binary_fill_holes(ndimage.binary_opening(anatomy()[0] > 0.5, iterations=3))
    masked = stack(stored(anatomy() * body).voxels)
    field = find_field(masked)
    assert field.describe(masked).startswith("No edge") and not cut_slices(masked, field, range(2))


def test_the_header_gives_an_edge_that_the_image_hides():
    voxels = stored(np.ones((1, *GRID.shape)) * (DISTANCE <= 90)).voxels
    assert find_field(stack(voxels)).source == "image"
    field = find_field(stack(voxels, fields=StatedFields(reconstruction_diameter_mm=180)))
    assert (field.source, field.radius_mm) == ("header", 90)
    assert find_field(stack(voxels, fields=StatedFields(reconstruction_diameter_mm=120))).source == "image"


@pytest.mark.parametrize(
    ("diameter_mm", "centre_mm", "rays"),
    [(500, None, "complete"), (200, None, "truncated"), (500, (160, 0), None), (None, None, None)],
)
def test_the_header_says_whether_the_rays_were_complete(diameter_mm, centre_mm, rays):
    stated = StatedFields(data_collection_diameter_mm=diameter_mm, data_collection_centre_mm=centre_mm)
    scan = stack(truncated(anatomy(), 100, None, Grid.square(192, 2.2)).voxels, fields=stated)
    assert stated_rays(scan, find_field(scan)) == rays
