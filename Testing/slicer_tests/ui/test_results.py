"""What becomes of a result: its views, segments, surfaces and files. These also run inside the application."""

import dataclasses
import re
import types
import zipfile

import file_samples
import lsr_ct
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicer
import vtk
from lsr_ct.settings import Settings
from lsr_ct.volume.volume import COPIED, Volume
from scipy import ndimage
from slicer_tests import scenes
from slicer_tests import user as sees
from slicer_tests.stand_ins.staging import REPOSITORY
from vtk.util.numpy_support import vtk_to_numpy


def test_the_tutorial(user):
    user.run("sampleButton")
    source = user.ui.inputSelector.currentNode()
    assert user.ui.metalCheckBox.checked and user.ui.truncationCheckBox.checked
    user.click("currentSliceCheckBox")
    user.click("applyButton")
    assert all(map(user.sees_whole, ("applyButton", "cancelButton", "progressBar")))
    user.wait()

    result = user.state.result
    record = user.widget.logic.getRecord(result)
    assert {(entry.index, entry.task) for entry in record.slices} == {(2, "metal"), (2, "truncation")}
    assert user.ui.statusLabel.text.startswith("Anatomy outside the measured field is generated. Corrected 1 slice")
    assert all(map(user.sees_whole, ("findingLabel", "applyButton", "statusLabel", "surfacesButton")))
    assert not user.ui.dicomButton.enabled
    assert sees.shown_views() == ["Before", "After"]
    assert (sees.volume_in("Before"), sees.volume_in("After")) == (source, result)
    assert sees.view("Before").GetSliceOffset() == sees.view("After").GetSliceOffset() == pytest.approx(5)
    assert sees.mm_per_pixel("Before") == pytest.approx(sees.mm_per_pixel("After"))
    width_mm = result.GetImageData().GetDimensions()[0] * result.GetSpacing()[0]
    assert sees.view("After").GetSliceNode().GetFieldOfView()[0] > 0.99 * width_mm

    region, implant = map(result.GetNodeReference, ("LSR.GeneratedRegion", "LSR.Implant"))
    assert sees.shows(region, "Generated", "After") and not sees.shows(region, "Generated", "Before")
    assert sees.red_overlay("Before").any() and not sees.red_overlay("After").any()
    assert not sees.shows(implant, "Implant", "After")
    screws, generated = scenes.segment(implant, "Implant", result), scenes.segment(region, "Generated", result)
    assert 200 < screws.sum() * np.prod(result.GetSpacing()[:2]) < 800  # two of 6 x 43 mm
    assert scenes.volume_of(result).voxels[screws].mean() > 2500
    assert all(generated[np.roll(screws, step, axis)].all() for axis in (1, 2) for step in (-2, 0, 2))
    assert "generated" in user.ui.legendLabel.text and "copied" not in user.ui.legendLabel.text
    user.click("outlinesCheckBox")
    assert not sees.shows(region, "Generated", "After")
    user.click("outlinesCheckBox")

    user.click("boneButton")
    assert [node.GetDisplayNode().GetWindow() for node in (source, result)] == [1800, 1800]
    result.GetDisplayNode().SetWindowLevel(1500, 300)
    user.click("differenceCheckBox")
    assert source.GetDisplayNode().GetWindow() == 1500
    change = scenes.volume_of(sees.volume_in("Difference")).voxels
    assert change.any((1, 2)).tolist() == [False, False, True, False, False]
    user.click("sinogramCheckBox")
    user.click("surfacesButton")
    assert sees.shown_views() == ["Before", "After", "Difference", "1"]
    sees.scroll("After", 7.5)
    assert sees.view("Before").GetSliceOffset() == pytest.approx(7.5)

    user.go_to("Data")
    assert sees.layout_node().GetViewArrangement() == sees.USERS_LAYOUT
    assert sees.volume_in("Red") is result
    assert sees.view("Red").GetSliceOffset() == pytest.approx(7.5)
    assert sees.shows(region, "Generated", "Red")
    assert sees.eye_is_open(result) and not sees.eye_is_open(source)
    made = ["", " bone, partly generated", " generated", " implant", " implant surface"]
    assert scenes.names() == ["Sample CT", *(f"Sample CT LSR{suffix}" for suffix in made)]


def test_the_views_keep_the_users_zoom_and_their_own_volumes(user, ct, scene):
    other = scenes.add(scenes.sample(), "Other")
    sees.scroll("Red", 100)
    red = sees.view("Red").GetSliceNode()
    red.SetFieldOfView(*np.multiply(red.GetFieldOfView(), (0.3, 0.3, 1)))
    red.JumpSliceByCentering(-20, -10, 100)
    zoom = sees.mm_per_pixel("Red")
    user.run_quickly()
    user.click("differenceCheckBox")
    for name in ("Before", "After", "Difference"):
        assert sees.mm_per_pixel(name) == pytest.approx(zoom, rel=0.01)
        centre = slicer.util.arrayFromVTKMatrix(sees.view(name).GetSliceNode().GetSliceToRAS())[:3, 3]
        assert centre == pytest.approx((-20, -10, 100), abs=0.5)

    after = sees.view("After")  # as its own selector does it
    after.StartSliceCompositeNodeInteraction(slicer.vtkMRMLSliceCompositeNode.BackgroundVolumeFlag)
    after.GetSliceCompositeNode().SetBackgroundVolumeID(other.GetID())
    after.EndSliceCompositeNodeInteraction()
    user.look()
    assert (sees.volume_in("Before"), sees.volume_in("After")) == (ct, other)

    sees.layout_node().SetViewArrangement(slicer.vtkMRMLLayoutNode.SlicerLayoutOneUpRedSliceView)
    user.look()
    assert sees.shown_views() == ["Red"]
    assert not user.ui.comparisonCheckBox.checked


@pytest.mark.parametrize("deleted", ["source", "result"])
def test_deleting_one_of_the_compared_volumes_leaves_the_other_in_view(user, ct, scene, deleted):
    result = user.run_quickly()
    scene.RemoveNode(getattr(user.state, deleted))
    user.look()
    assert sees.layout_node().GetViewArrangement() == sees.USERS_LAYOUT
    assert sees.volume_in("Red") is (result if deleted == "source" else ct)
    assert user.ui.inputSelector.currentNode() is (None if deleted == "source" else ct)
    assert not user.ui.statusLabel.text


@pytest.mark.parametrize("way", ["selected", "loaded", "loaded in another module"])
def test_the_next_scan_is_shown_without_anything_of_the_last(user, ct, way):
    far = dataclasses.replace(scenes.sample(truncation=True), affine=scenes.sample().affine.copy())
    far.affine[:3, 3] += 300, 300, -700
    region = user.run_quickly().GetNodeReference("LSR.GeneratedRegion")
    if way == "selected":
        user.choose("inputSelector", other := scenes.add(far, "Other"))
    else:
        user.go_to("LSRCorrection" if way == "loaded" else "Data")
        other = user.load(far, "Other")
        user.go_to("LSRCorrection")
    assert user.ui.inputSelector.currentNode() is sees.volume_in("Red") is other
    assert "Red" in sees.shown_views()
    assert not any(map(sees.is_black, ("Red", "Green", "Yellow")))
    assert "cuts the patient" in user.ui.findingLabel.text
    assert not (user.ui.statusLabel.text or user.ui.surfacesButton.visible or sees.shows(region, "Generated", "Red"))


def test_the_outcome_names_no_option_of_the_command_and_claims_nothing_that_was_not_done(user):
    user.load(scenes.sample(truncation=True))
    user.click("truncationCheckBox")
    user.click("metalCheckBox")
    user.run_quickly()
    assert "Metal is in the way" in user.ui.statusLabel.text
    assert "--" not in user.ui.statusLabel.text
    assert "nothing was generated" in user.ui.statusLabel.text and "is generated" not in user.ui.statusLabel.text


def test_a_second_run_replaces_only_what_lsr_made(user, ct, scene, tmp_path):
    user.choose("outputSelector", scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "Output"))
    output = user.run_quickly()
    user.click("surfacesButton")
    user.go_to("SegmentEditor")
    painted_in = slicer.util.getModuleWidget("SegmentEditor").editor.segmentationNode()
    assert painted_in is output.GetNodeReference("LSR.GeneratedRegion")
    tumour = scenes.paint(painted_in, "Tumour", ct, np.s_[1:3, 50:60, 50:60])
    output.GetNodeReference("LSR.BoneSurface").SetName("My bone")
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb")) and scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    painted_in, ct = map(slicer.util.getNode, ("Output generated", "CT"))
    user.go_to("LSRCorrection")
    assert sees.shows(painted_in, tumour, "Before")

    user.click("applyButton")
    user.go_to("Data")
    user.wait()
    assert "Corrected 3 slices" in slicer.util.mainWindow().statusBar().currentMessage()
    user.go_to("LSRCorrection")
    assert painted_in.GetSegmentation().GetSegmentIDs() == (tumour,)
    assert scenes.segment(painted_in, tumour, ct).sum() == 200
    assert sees.shows(painted_in, tumour, "Before") and sees.shows(painted_in, tumour, "After")
    user.go_to("Data")
    kept = [re.sub(r"_\d+$", "", name) for name in scenes.names()]
    assert kept == ["CT", "My bone", "Output", "Output generated", "Output generated", "Output implant"]


def test_a_scene_saved_while_comparing_needs_nothing_of_the_extension(user, ct, scene, tmp_path):
    user.run_quickly()
    user.click("differenceCheckBox")
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    with zipfile.ZipFile(tmp_path / "scene.mrb") as bundle:
        text = bundle.read("scene/scene.mrml").decode()
    assert not re.search(r'layoutName="(Before|After|Difference)"', text)
    plain, layouts = slicer.vtkMRMLScene(), slicer.vtkMRMLLayoutLogic()
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(plain)
    layouts.SetMRMLScene(plain)
    assert layouts.GetLayoutNode().GetLayoutDescription(int(re.search(r'currentViewArrangement="(\d+)"', text)[1]))

    user.go_to("Data")
    assert scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    slicer.app.processEvents()
    assert "Red" in sees.shown_views()
    assert sees.volume_in("Red").GetName() == "CT LSR"
    assert not sees.is_black("Red")
    assert sees.shows(slicer.util.getNode("CT LSR generated"), "Generated", "Red")


def test_a_scene_of_version_1_opens_whole(user, scene):
    """Release 0.1 saved it from its own layout, with a hand mask, a chosen output and a result."""
    user.go_to("Data")
    assert scene.ReadFromMRB(str(REPOSITORY / "Testing/version_1/scene.mrb"), True)
    slicer.app.processEvents()
    assert "Red" in sees.shown_views() and not sees.is_black("Red")
    assert scenes.names() == ["CT", "CT metal", "Output", "Output generated"]
    user.go_to("LSRCorrection")
    state = user.state
    assert state.settings == Settings(
        metal=True,
        truncation=True,
        threshold_hu=1800,
        fom_radius_mm=133,
        fom_centre_mm=(0, 0),
        fov_mm=420,
        slices=(1, 2),
        steps=2,
        device="cpu",
    )
    assert [node.GetName() for node in (state.source, state.target, state.result)] == ["CT", "Output", "Output"]
    assert user.ui.maskComboBox.currentText == "CT metal: Metal"
    assert user.ui.statusLabel.text.startswith("Corrected 2 slices")
    assert sees.shown_views() == ["Before", "After", "Difference"]
    old_outline = state.result.GetNodeReference("LSR.GeneratedRegion")
    assert sees.shows(old_outline, "Generated", "After")
    assert user.run_quickly() is state.target
    assert state.target.GetNodeReference("LSR.Implant")
    assert not sees.shows(old_outline, "Generated", "After")


def test_the_surfaces_are_closed_and_lie_where_the_bone_and_the_implant_are(logic):
    scan = scenes.restored(scenes.sample(), (0, 1, 2), (True, False, False))  # left-handed
    source = scenes.add(scan)
    scenes.move(source)
    result = logic.correctMetal(source, method="linear")
    logic.makeSurfaces(result, boneHU=350)
    bone, implant = logic.makeSurfaces(result)
    made = "", " bone", " generated", " implant", " implant surface"
    assert scenes.names() == ["CT", *(f"CT LSR{suffix}" for suffix in made)]
    assert "generated" not in result.GetAttribute("LSR.Summary")
    metal = scenes.segment(result.GetNodeReference("LSR.Implant"), "Implant", result)
    for model, mask in ((bone, (scenes.volume_of(result).voxels >= 250) & ~metal), (implant, metal)):
        mesh, edges = model.GetPolyData(), vtk.vtkFeatureEdges()
        edges.SetInputData(mesh)
        edges.ExtractAllEdgeTypesOff()
        edges.BoundaryEdgesOn()
        edges.Update()
        assert edges.GetOutput().GetNumberOfCells() == 0
        points = slicer.util.arrayFromModelPoints(model).astype(float)
        corners = points[vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)]
        enclosed_mm3 = np.linalg.det(corners).sum() / 6  # positive if the faces look outward
        assert enclosed_mm3 == pytest.approx(mask.sum() * np.prod(result.GetSpacing()), rel=0.35)
        voxels = np.linalg.solve(scenes.FLIP @ scan.affine, np.c_[points, np.ones(len(points))].T)[2::-1]
        assert ndimage.maximum_filter(mask, 3)[tuple(np.rint(voxels).astype(int).clip(0, [[4], [159], [159]]))].all()
        assert (voxels.min(1)[0], voxels.max(1)[0]) == pytest.approx(np.flatnonzero(mask.any((1, 2)))[[0, -1]], abs=1)
        assert model.GetTransformNodeID() == source.GetTransformNodeID()

    wire = np.zeros(metal.shape, np.uint8)
    wire[2, 80, 50:110] = 1  # the user's own edit of the implant
    slicer.util.updateSegmentBinaryLabelmapFromArray(wire, result.GetNodeReference("LSR.Implant"), "Implant", result)
    measures = vtk.vtkMassProperties()
    measures.SetInputData(logic.makeSurfaces(result)[1].GetPolyData())
    assert 0.4 < measures.GetVolume() / (wire.sum() * np.prod(result.GetSpacing())) < 1


def test_save_as_dicom_writes_the_derived_series_on_the_scanners_geometry(user, tmp_path, monkeypatch):
    import qt

    scan = scenes.sample(truncation=True)
    positions = scan.affine[:3, 3] + np.outer(np.arange(5), (0, 0.5, 2.5))  # a tilted gantry, which Slicer straightens
    monkeypatch.setattr(qt, "QFileDialog", types.SimpleNamespace(getExistingDirectory=lambda *_: str(tmp_path)))
    (tmp_path / "LSR DICOM").mkdir()
    with scenes.from_dicom(scan, tmp_path, positions=positions) as source:
        user.look()
        user.click("truncationCheckBox")
        user.type("fovEdit", 400)
        user.type("sizeEdit", 128)  # too few for the scan's pixels, so the result is resampled
        user.click("currentSliceCheckBox")
        result = user.run()
        user.click("differenceCheckBox")
        after = scenes.volume_of(result)
        before = sitk.GetArrayFromImage(sitk.Resample(scenes.volume_of(source).to_image(), after.to_image()))
        middle = np.s_[2, 44:84, 44:84]
        difference = scenes.volume_of(sees.volume_in("Difference")).voxels
        np.testing.assert_allclose(difference[middle], (after.voxels - before)[middle], atol=2)
        user.run("dicomButton")
    assert str(tmp_path / "LSR DICOM 2") in user.ui.newsLabel.text

    written, original = lsr_ct.read(tmp_path / "LSR DICOM 2"), lsr_ct.read(tmp_path / "series")
    np.testing.assert_array_equal(written.voxels, scenes.volume_of(result).voxels)
    assert written.voxels.shape == (5, 128, 128)
    np.testing.assert_allclose(written.affine[:, 2], original.affine[:, 2], atol=1e-3)
    middles = [volume.affine @ (*(np.array(volume.voxels.shape[::-1]) - 1) / 2, 1) for volume in (written, original)]
    np.testing.assert_allclose(*middles, atol=written.spacing[0])
    assert 128 * written.spacing[0] == pytest.approx(400, abs=8)
    assert written.extended and written.generated.max() == 100
    headers = [pydicom.dcmread(path) for path in (tmp_path / "LSR DICOM 2").rglob("*.dcm")]
    assert {header.StudyInstanceUID for header in headers} == {original.frames[0].get("StudyInstanceUID")}
    assert {header.ImageType[0] for header in headers if header.Modality == "CT"} == {"DERIVED"}
    (structures,) = (header.StructureSetROISequence for header in headers if header.Modality == "RTSTRUCT")
    assert "LSR Implant" in [structure.ROIName for structure in structures]

    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(result)
    assert hierarchy.GetItemParent(item) == hierarchy.GetItemParent(hierarchy.GetItemByDataNode(source))
    assert "anatomy generated" in hierarchy.GetItemAttribute(item, "DICOM.SeriesDescription")


def test_the_header_reaches_the_engine_and_a_changed_input_is_not_exported(logic, tmp_path):
    from LSRCorrectionLib.logic.handover import volume_of

    with scenes.from_dicom(scenes.sample(metal=False), tmp_path, DataCollectionDiameter=500) as source:
        assert volume_of(source).fields.data_collection_diameter_mm == 500
        result = logic.correctMetal(source)
        assert volume_of(result).fields == volume_of(source).fields
        slicer.util.arrayFromVolume(source)[2] += 50
        with pytest.raises(lsr_ct.LsrError, match="changed after it was loaded"):
            logic.saveAsDICOM(result, tmp_path / "out")
        source.SetOrigin(3, 4, 5)
        assert volume_of(source).fields is None
    with pytest.raises(lsr_ct.LsrError, match="DICOM database"):
        logic.saveAsDICOM(result, tmp_path / "out")
    assert not (tmp_path / "out").exists()


MARKS = np.zeros((5, 160, 160), np.uint8)
MARKS[1:, 60:100, 10:30], MARKS[1:, 60:100, 130:150] = 100, COPIED


def load_earlier_result(path):
    """Write a result as the command does, and load it as Add Data does."""
    slices = file_samples.slices_of(scenes.sample(metal=False).voxels, PixelSpacing=[2.5, 2.5])
    scan = lsr_ct.read(file_samples.write_slices(slices, path.with_name("source")))
    record = lsr_ct.Record(settings=Settings())
    lsr_ct.write(lsr_ct.Result(volume=scan, generated=Volume(MARKS, scan.affine), record=record), path, source=scan)
    first = path / "lsr-00001.dcm" if path.is_dir() else path
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(first), "Earlier", 0)


@pytest.mark.parametrize("name", ["earlier.nii.gz", "earlier.mha", "dicom"])
def test_the_marks_are_found_in_any_file_that_the_command_wrote(scene, tmp_path, name):
    from LSRCorrectionLib.logic.handover import marked_volume_of

    volume = marked_volume_of(load_earlier_result(tmp_path / name))
    np.testing.assert_array_equal(volume.generated, MARKS)
    assert volume.extended


def test_an_overwritten_volume_does_not_keep_the_marks_of_its_file(logic, tmp_path):
    from LSRCorrectionLib.logic.handover import marked_volume_of

    output = logic.correctMetal(scenes.add(scenes.sample(metal=False)), load_earlier_result(tmp_path / "earlier.nrrd"))
    assert (marked_volume_of(output).generated, marked_volume_of(output).extended) == (None, False)


def test_what_an_earlier_run_generated_or_copied_stays_marked(user, scene, tmp_path):
    load_earlier_result(tmp_path / "earlier.nrrd")
    user.look()
    first = user.run()
    assert "generated" in user.ui.statusLabel.text and "copied" in user.ui.legendLabel.text
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb")) and scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)

    second = user.widget.logic.correctMetal(slicer.util.getNode(first.GetName()))
    region = second.GetNodeReference("LSR.GeneratedRegion")
    np.testing.assert_array_equal(scenes.segment(region, "Generated", second), MARKS == 100)
    np.testing.assert_array_equal(scenes.segment(region, "Copied", second), MARKS == COPIED)
    assert "copied from an earlier scan" in second.GetAttribute("LSR.Summary")
