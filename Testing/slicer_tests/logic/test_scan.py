"""The geometry under the previews."""

import numpy as np
import pytest
import slicer
import vtk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lsr_ct.settings import Settings
from lsr_ct.tomo.geometry import Grid, Rays
from lsr_ct.truncation.field import Field, find_field
from lsr_ct.volume.volume import Volume
from slicer_tests import scenes
from vtk.util.numpy_support import vtk_to_numpy


@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(order=st.permutations([0, 1, 2]), flips=st.tuples(*[st.booleans()] * 3), degrees=st.floats(0, 180))
def test_points_and_slices_keep_their_place_in_any_storage_order(scene, order, flips, degrees):
    from LSRCorrectionLib.logic.scan import Scan

    node = scenes.add(scenes.restored(scenes.sample(), order, flips))
    motion = scenes.move(node, degrees)
    scan = Scan(node, Settings())
    index = 3 if flips[order.index(0)] else 1
    right, anterior, superior = -12, 30, 102.5  # the middle of the sample's slice 1
    expected = motion @ (right - 20, anterior - 10, superior, 1)
    np.testing.assert_allclose(scan.world(index, (10, 20)), expected[:3], atol=1e-6)
    assert scan.index_at(expected) == index
    np.testing.assert_allclose(scan.view_axes(index), motion[:3, :3] * (-1, 1, 1), atol=1e-6)


@pytest.mark.parametrize("grid", [Grid((150, 200), (2.0, 1.5)), Grid.square(301, 1.0)])
def test_the_previews_sinogram_is_the_engines(grid):
    import torch
    from lsr_ct.tomo.backends import make_projector
    from LSRCorrectionLib.ui import overlays, sinogram

    image = (grid.distance_mm((30, -50)) < 60) + np.float32(0.5) * (grid.distance_mm((-60, 20)) < 40)
    rays = Rays.parallel(sinogram.VIEWS, sinogram.BINS, 400 / sinogram.BINS)
    expected = make_projector(grid, rays).project(torch.from_numpy(image[None]))[0].numpy()
    assert abs(sinogram.project(image, grid, 400) - expected).mean() < 0.02 * expected.mean()

    disc = grid.distance_mm((30, -50)) < 60
    outside = sinogram.passing_by(overlays.edge_of(Field(60, (30, -50)), grid), 400)
    assert (sinogram.through_metal(disc, grid, 400) == outside).mean() < 0.02


@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(turn=st.floats(-1, 1), sides=st.tuples(st.floats(30, 120), st.floats(30, 120)), circular=st.booleans())
def test_the_drawn_edge_is_the_engines(turn, sides, circular):
    from LSRCorrectionLib.ui.overlays import edge_of

    grid, field = Grid.square(201, 1.0), Field(40, (10, -5), circular, sides_mm=None if circular else sides, turn=turn)
    pixels = np.rint(edge_of(field, grid) + 100).astype(int)
    assert abs(field.depth_mm(grid)[tuple(pixels.T)]).max() < 1


def warp(node):
    """The grid transform that Slicer's DICOM import puts over unevenly spaced slices."""
    shifts = vtk.vtkImageData(dimensions=(2, 2, 2), origin=(-400, -400, 100), spacing=(800, 800, 10))
    shifts.AllocateScalars(vtk.VTK_DOUBLE, 3)
    vtk_to_numpy(shifts.GetPointData().GetScalars())[:] = [(0, 0, 0)] * 4 + [(0, 0, 10)] * 4
    grid = slicer.vtkOrientedGridTransform()
    grid.SetDisplacementGridData(shifts)
    parent = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode")
    parent.SetAndObserveTransformToParent(grid)
    node.SetAndObserveTransformNodeID(parent.GetID())


def test_slices_and_masks_keep_their_place_under_a_grid_transform(scene):
    from LSRCorrectionLib.logic import segments
    from LSRCorrectionLib.logic.scan import Scan

    node = scenes.add(scenes.sample())
    warp(node)
    scan = Scan(node, Settings())
    assert scan.world(3)[2] == pytest.approx(115)
    assert scan.index_at(np.array([0, 0, 110.0])) == 2
    segmentation = scan.editable_metal(2000, find_field(scan.stack))
    mask = segments.read_segment(segmentation, "Metal", node)
    np.testing.assert_array_equal(mask, scenes.sample().voxels >= 2000)


def test_a_segment_may_have_its_own_grid_and_transform(scene):
    from LSRCorrectionLib.logic import segments

    scan = scenes.sample()
    node, metal = scenes.add(scan), scan.voxels >= 2000
    other = scenes.restored(Volume(metal, scan.affine), (2, 1, 0), (True, False, True))
    segmentation = scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    to_ras = scenes.move(node) @ scenes.FLIP @ other.affine
    segments.add_segment(segmentation, segments.Kind("Mine", (1, 0, 0)), other.voxels, to_ras)
    np.testing.assert_array_equal(segments.read_segment(segmentation, "Mine", node), metal)
