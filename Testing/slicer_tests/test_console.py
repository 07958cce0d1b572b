"""The logic, as scripts use it. These also run inside the application."""

import numpy as np
import pytest
import slicer
from lsr_ct.errors import LsrError, NotHounsfieldError
from lsr_ct.settings import Settings
from lsr_ct.tomo.geometry import Grid
from lsr_ct.volume.volume import Volume
from slicer_tests import scenes


def test_metal_in_a_moved_sagittal_volume(logic, scene):
    from lsr_ct.pipelines.volume import correct

    storage = (2, 0, 1), (True, False, True)
    scan = scenes.restored(scenes.sample(), *storage)
    source = scenes.add(scan)
    scenes.move(source)

    output = logic.correctMetal(source, thresholdHU=np.float32(2500), slices=np.array([1, 2]))

    settings = Settings(metal=True, threshold_hu=2500, slices=(1, 2))
    expected = scenes.restored(correct(scenes.sample(), settings).volume, *storage)
    result = scenes.volume_of(output)
    assert abs(result.voxels.astype(int) - scan.voxels).max() > 100
    np.testing.assert_allclose(result.voxels, expected.voxels, atol=1)
    np.testing.assert_allclose(result.affine, scan.affine, atol=1e-9)
    np.testing.assert_array_equal(scenes.volume_of(source).voxels, scan.voxels)
    assert output.GetTransformNodeID() == source.GetTransformNodeID()
    assert (output.GetDisplayNode().GetWindow(), output.GetDisplayNode().GetLevel()) == (600, 40)
    assert logic.getRecord(output).settings == settings
    assert output.GetAttribute("LSR.Summary").startswith("Corrected 2 slices on ")


def test_a_segment_of_the_users_is_the_metal(logic, scene):
    source = scenes.add(scenes.sample())
    segmentation = scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    screw = scenes.paint(segmentation, "Screw", source, np.s_[3, 90:95, 80:85])
    output = logic.correctMetal(source, segmentation=segmentation, segmentID=screw, method="linear")
    assert [entry.index for entry in logic.getRecord(output).slices] == [3]
    with pytest.raises(LsrError, match="segment is missing"):
        logic.correctMetal(source, segmentation=segmentation, segmentID="Other")


def test_truncation_into_a_clone_survives_the_saved_scene(logic, scene, tmp_path):
    scan = scenes.restored(scenes.sample(truncation=True), (0, 1, 2), (False, True, True))
    source = scenes.add(scan)
    scenes.move(source)
    clone = slicer.vtkSlicerVolumesLogic.CloneVolume(scene, source, "Clone")
    hierarchy = scene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(clone)
    hierarchy.SetItemUID(item, "DICOM", "1.2.3")
    hierarchy.SetItemAttribute(item, "DICOM.SeriesNumber", "4")
    clone.SetAttribute("DICOM.instanceUIDs", "1.2.3.1 1.2.3.2")

    assert logic.correctTruncation(source, clone, fovMm=400, slices=(2, 2)) is clone

    assert not (hierarchy.GetItemUID(item, "DICOM") or clone.GetAttribute("DICOM.instanceUIDs"))
    assert hierarchy.GetItemAttributeNames(item) == ("DICOM.Modality", "DICOM.SeriesDescription")
    record = logic.getRecord(clone)
    assert scene.WriteToMRB(str(tmp_path / "scène.mrb"))
    scene.Clear()
    assert scene.ReadFromMRB(str(tmp_path / "scène.mrb"), True)
    output = slicer.util.getNode("Clone")
    assert logic.getRecord(output) == record

    result = scenes.volume_of(output)
    assert result.voxels.shape[2] * result.spacing[0] == pytest.approx(400, abs=2 * result.spacing[0])
    column, row, _, _ = np.rint(np.linalg.solve(result.affine, scan.affine[:, 3])).astype(int)
    untouched = result.voxels[0, row : row + scan.voxels.shape[1], column : column + scan.voxels.shape[2]]
    np.testing.assert_array_equal(untouched[30:-30, 30:-30], scan.voxels[0, 30:-30, 30:-30])
    region = scenes.segment(output.GetNodeReference("LSR.GeneratedRegion"), "Generated", output)
    assert region.any((1, 2)).tolist() == [False, False, True, False, False]
    distance = Grid(region.shape[1:], tuple(result.spacing[:2])).distance_mm()
    assert not region[2][distance < 130].any()
    assert region[2][(distance > 140) & (result.voxels[2] > -500)].all()


def label_map():
    return slicer.util.addVolumeFromArray(np.ones((2, 8, 8), np.uint8), nodeClassName="vtkMRMLLabelMapVolumeNode")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda ct: (None,), "no input volume"),
        (lambda ct: ("CT",), "not a grey volume node"),
        (lambda ct: (label_map(),), "not a grey volume node"),
        (lambda ct: (slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode"),), "is empty"),
        (lambda ct: (ct, ct), "never overwritten"),
        (lambda ct: (ct, label_map()), "not a grey volume in the scene"),
        (lambda ct: (ct, None, float("nan")), "not a number"),
    ],
)
def test_bad_arguments_are_refused(logic, arguments, cause):
    arguments = arguments(scenes.add(scenes.sample()))
    before = scenes.names()
    with pytest.raises(LsrError, match=cause):
        logic.correctMetal(*arguments)
    assert scenes.names() == before


def test_the_engines_refusal_is_raised_and_the_output_keeps_its_voxels(logic):
    scan = scenes.sample()
    source, target = scenes.add(Volume((scan.voxels + 1024).astype(np.uint16), scan.affine)), scenes.add(scan, "Kept")
    with pytest.raises(NotHounsfieldError, match="give the grey values of air and water"):
        logic.correctMetal(source, target)
    np.testing.assert_array_equal(scenes.volume_of(target).voxels, scan.voxels)
    assert scenes.names() == ["CT", "Kept"]


def test_a_reference_reaches_the_engine_where_the_user_has_put_it(logic):
    whole = scenes.sample(metal=False)
    source, reference = scenes.add(scenes.sample(truncation=True, metal=False)), scenes.add(whole, "Planning")
    away = np.linalg.inv(scenes.move(reference, degrees=170))  # its own coordinates are far off; its transform is right
    reference.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(away @ scenes.FLIP @ whole.affine))
    output = logic.correctTruncation(source, fovMm=420, referenceVolume=reference, method="water-cylinder")
    copied = scenes.segment(output.GetNodeReference("LSR.GeneratedRegion"), "Copied", output)
    body = copied & (whole.voxels > -300)
    assert body.sum() > 1000
    assert np.median(abs(scenes.volume_of(output).voxels - whole.voxels)[body]) < 30
    assert "copied" in output.GetAttribute("LSR.Summary")


def test_a_clone_of_a_result_does_not_take_its_segments_along(logic, scene):
    source = scenes.add(scenes.sample())
    result = logic.correctMetal(source, method="linear")
    clone = slicer.vtkSlicerVolumesLogic.CloneVolume(scene, result, "Clone")
    logic.correctMetal(scenes.add(scenes.sample(metal=False)), clone)
    assert result.GetNodeReference("LSR.Implant").GetScene()
    assert clone.GetNodeReference("LSR.Implant") is clone.GetAttribute("LSR.GeneratedMap") is None
