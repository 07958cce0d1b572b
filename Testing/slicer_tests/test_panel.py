"""The real form, clicked and typed into."""

import json
import sys
import types

import numpy as np
import pytest
import slicer
from lsr_ct.volume.volume import Volume
from slicer_tests import scenes
from slicer_tests.stand_ins import core, rendering

USERS_LAYOUT = slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalView


@pytest.fixture
def ct(user):
    node = scenes.add(scenes.sample())
    user.look()
    return node


def state(user):
    from LSRCorrectionLib.state import State

    return State.load(user.widget.logic.getParameterNode())


def layout():
    return slicer.app.layoutManager().layoutLogic().GetLayoutNode().GetViewArrangement()


def overlay(user, ct):
    user.wait_until(lambda: user.look(1) or not user.widget.panel._preview._metal._waiting, seconds=5)
    return scenes.segment(slicer.util.getNode("LSR metal preview"), "Metal", ct)


def scroll(name, offset):
    """As the slider above a view does it, so that linked views follow."""
    view = rendering.view(name)
    view.StartSliceOffsetInteraction()
    view.SetSliceOffset(offset)
    view.EndSliceOffsetInteraction()


def tinted(name, channel):
    """How many pixels of a view are clearly red (0) or blue (2)."""
    pixels = rendering.volume_pixels(name).astype(int)
    return (pixels[..., channel] > pixels[..., 2 - channel] + 50).sum()


def test_from_an_empty_scene_to_a_comparison(user, scene):
    assert not user.ui.applyButton.enabled
    assert "no input volume" in user.ui.hintLabel.text
    user.run("sampleButton")
    source = user.ui.inputSelector.currentNode()
    assert user.ui.radiusSlider.value == pytest.approx(135, abs=2)
    scroll("Red", 2.5)
    user.click("currentSliceCheckBox")
    user.run()

    result = state(user).result
    record = user.widget.logic.getRecord(result)
    assert {(entry.index, entry.task) for entry in record.slices} == {(1, "metal"), (1, "truncation")}
    assert user.ui.statusLabel.text == record.summary()
    assert user.ui.outputSelector.currentNode() is None
    assert rendering.shown_views() == ["LSRBefore", "LSRAfter"]
    before, after = rendering.view("LSRBefore"), rendering.view("LSRAfter")
    assert (before.GetBackgroundLayer().GetVolumeNode(), after.GetBackgroundLayer().GetVolumeNode()) == (source, result)
    assert before.GetSliceOffset() == after.GetSliceOffset() == pytest.approx(2.5)
    assert before.GetSliceNode().GetFieldOfView() == pytest.approx(after.GetSliceNode().GetFieldOfView())

    user.click("differenceCheckBox")
    user.click("sinogramCheckBox")
    user.look()
    assert rendering.shown_views() == ["LSRBefore", "LSRAfter", "LSRDifference", "LSRSinogram", "LSRCompleted"]
    change = scenes.volume_of(rendering.view("LSRDifference").GetBackgroundLayer().GetVolumeNode()).voxels
    assert change.any((1, 2)).tolist() == [False, True, False, False, False]
    middle = [
        volume.voxels[1, volume.voxels.shape[1] // 2, volume.voxels.shape[2] // 2]
        for volume in map(scenes.volume_of, (source, result))
    ]
    assert change[1, change.shape[1] // 2, change.shape[2] // 2] == middle[1] - middle[0]
    assert tinted("LSRSinogram", 0) and tinted("LSRSinogram", 2)
    rays_outside = slicer.util.array("LSRSinogram")[0, 0, :, 2] > slicer.util.array("LSRSinogram")[0, 0, :, 0]
    assert slicer.util.array("LSRCompleted")[0, 0, rays_outside, 0].max() > 40

    scroll("LSRAfter", 7.5)
    assert before.GetSliceOffset() == pytest.approx(7.5)
    result.GetDisplayNode().SetWindowLevel(1500, 300)
    user.look()
    assert source.GetDisplayNode().GetWindow() == 1500

    user.select_module("Data")
    assert layout() == USERS_LAYOUT
    assert scenes.names() == ["Sample CT", "Sample CT LSR", "Sample CT LSR generated"]
    user.select_module("LSRCorrection")
    user.look()
    scene.RemoveNode(result)
    user.look()
    assert rendering.shown_views() == ["LSRBefore", "LSRSinogram"]


def test_the_mask_follows_the_threshold_in_a_moved_coronal_volume(user):
    scan = scenes.restored(scenes.sample(), (1, 0, 2), (True, True, False))
    ct = scenes.add(scan)
    scenes.move(ct)
    user.look()
    assert state(user).settings.threshold_hu is None
    assert user.ui.sliceRange.maximumValue == 4
    automatic = overlay(user, ct)
    assert automatic.any()
    assert scan.voxels[automatic].min() >= user.ui.thresholdSlider.value - 1
    user.enter("thresholdSlider", 600)
    assert not user.ui.autoThresholdCheckBox.checked
    np.testing.assert_array_equal(overlay(user, ct), scan.voxels >= 600)
    user.click("autoThresholdCheckBox")
    np.testing.assert_array_equal(overlay(user, ct), automatic)


def test_the_sinogram_follows_the_slice_and_the_sliders(user, ct):
    scroll("Red", 105)
    user.click("sinogramCheckBox")
    user.look()
    screws = tinted("LSRSinogram", 0)
    assert screws > 0
    user.enter("thresholdSlider", 500)
    user.look(1)
    assert tinted("LSRSinogram", 0) > screws
    user.enter("thresholdSlider", 2000)
    scroll("LSRBefore", 100)
    user.look(1)
    assert tinted("LSRSinogram", 0) == 0
    user.click("truncationCheckBox")
    user.enter("radiusSlider", 150)
    user.look(1)
    few = tinted("LSRSinogram", 2)
    user.enter("radiusSlider", 75)
    user.look(1)
    assert tinted("LSRSinogram", 2) > few > 0
    user.click("sinogramCheckBox")
    user.look(1)
    assert layout() == USERS_LAYOUT
    assert rendering.view("Red").GetSliceOffset() == pytest.approx(100)


def test_the_field_is_preset_and_drawn_where_it_is_typed(user):
    scenes.add(scenes.sample(truncation=True))
    user.look()
    user.click("truncationCheckBox")
    assert (user.ui.centreRightSpinBox.value, user.ui.centreAnteriorSpinBox.value) == pytest.approx((-12, 30), abs=1)
    assert state(user).settings.fom_radius_mm is None
    for name, value in (("radiusSlider", 100), ("centreRightSpinBox", 5), ("centreAnteriorSpinBox", -20)):
        user.enter(name, value)
    user.look()
    assert state(user).settings.fom_centre_mm == (-5, 20)
    bounds = slicer.util.getNode("LSR measured field").GetPolyData().GetBounds()
    assert bounds == pytest.approx((-95, 105, -120, 80, 98.75, 111.25))


def test_a_segment_edited_by_the_user_is_what_gets_corrected(user, ct):
    scenes.move(ct)
    mask = overlay(user, ct)
    user.click("editMaskButton")
    assert user.module == "SegmentEditor"
    segmentation, volume, segment_id = user.editor.handed.values()
    assert volume is ct
    assert scenes.names() == ["CT", "CT metal"]
    np.testing.assert_array_equal(scenes.segment(segmentation, segment_id, ct), mask)

    slicer.util.updateSegmentBinaryLabelmapFromArray(np.zeros(mask.shape, np.uint8), segmentation, segment_id, ct)
    user.select_module("LSRCorrection")
    user.click("applyButton")
    assert "segment is empty" in user.ui.statusLabel.text

    mask[:3] = False
    slicer.util.updateSegmentBinaryLabelmapFromArray(mask.astype(np.uint8), segmentation, segment_id, ct)
    user.click("applyButton")
    user.select_module("Data")
    user.wait_until(lambda: not user.ui.cancelButton.enabled)
    assert layout() == USERS_LAYOUT
    changed = (scenes.volume_of(state(user).result).voxels != scenes.sample().voxels).any((1, 2))
    assert changed.tolist() == [False, False, False, True, False]


def test_calibration_a_classical_method_and_the_records_notes_with_no_main_window(open_panel):
    user, scan = open_panel(main_window=False), scenes.sample(metal=False)
    shifted = Volume((scan.voxels + 1024).astype(np.uint16), scan.affine)
    scenes.add(shifted)
    user.look()
    assert "not Hounsfield units" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    assert not user.ui.greySection.collapsed
    user.click("calibrateCheckBox")
    user.enter("airSpinBox", 24)
    user.look()
    assert "not darker than water" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    user.enter("waterSpinBox", 1024)
    user.click("sinogramCheckBox")
    user.choose("methodComboBox", "NMAR")
    user.run()
    record = user.widget.logic.getRecord(state(user).result)
    assert (record.settings.air, record.settings.water, record.settings.method) == (24, 1024, "nmar")
    assert record.notes
    assert all(note in user.ui.statusLabel.text for note in record.notes)
    np.testing.assert_array_equal(scenes.volume_of(state(user).result).voxels, shifted.voxels)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("interrupt", "words", "left"),
    [
        (lambda user, ct: user.click("cancelButton"), "Cancelled", ["CT"]),
        (lambda user, ct: slicer.mrmlScene.RemoveNode(ct), "input was deleted", []),
        (lambda user, ct: slicer.mrmlScene.Clear(), "scene was closed", []),
        (lambda user, ct: user.quit(), "", ["CT"]),
    ],
)
def test_an_interrupted_run_leaves_nothing(user, ct, temporary, interrupt, words, left):
    user.click("applyButton")
    assert user.ui.progressBar.visible
    assert not (user.ui.applyButton.enabled or user.ui.inputSelector.enabled)
    scenes.until(lambda: len(scenes.workers(temporary)) == 2)
    interrupt(user, ct)
    scenes.until(lambda: not scenes.workers(temporary), seconds=1)
    assert words in user.ui.statusLabel.text
    user.look()
    user.select_module("Data")
    assert scenes.names() == left
    if left:
        np.testing.assert_array_equal(scenes.volume_of(ct).voxels, scenes.sample().voxels)


def test_a_wrong_model_file_is_named(user, ct, tmp_path):
    (tmp_path / "modèle <b>.safetensors").write_text("not a model")
    user.control("modelPathEdit").edit.setText(str(tmp_path / "modèle <b>.safetensors"))
    user.run()
    assert "modèle <b>.safetensors" in user.ui.statusLabel.text
    assert user.ui.applyButton.enabled
    assert state(user).result is None


def test_no_volume_is_overwritten_by_accident(user, ct, scene):
    output, _bystander = scenes.add(scenes.sample(), "Output"), scenes.add(scenes.sample(), "Other patient")
    user.choose("outputSelector", "CT")
    assert not user.ui.applyButton.enabled
    assert "never overwritten" in user.ui.hintLabel.text
    user.choose("outputSelector", "Output")
    scene.RemoveNode(output)
    user.look()
    assert user.ui.outputSelector.currentNode() is state(user).target is None


def test_another_scan_does_not_inherit_the_last_ones_settings(user, ct):
    scenes.add(scenes.sample(), "Output")
    other = scenes.add(scenes.sample(truncation=True), "Other")
    user.choose("outputSelector", "Output")
    user.enter("thresholdSlider", 900)
    user.enter("sliceRange", 2, "low")
    user.click("calibrateCheckBox")
    user.choose("deviceComboBox", "CPU")
    user.choose("inputSelector", "Other")
    assert state(user) == type(state(user))(source=other).changed(device="cpu")
    assert rendering.view("Red").GetBackgroundLayer().GetVolumeNode() is other


def test_a_classical_method_stays_classical_when_the_task_changes(user, ct):
    user.choose("methodComboBox", "Linear")
    user.click("metalCheckBox")
    assert "nothing to correct" in user.ui.hintLabel.text
    user.click("truncationCheckBox")
    assert state(user).settings.method == "water-cylinder"
    assert not user.ui.modelPathEdit.enabled


def test_settings_survive_a_saved_scene_and_previews_do_not(user, ct, scene, tmp_path):
    scenes.add(scenes.sample(), "Later")
    user.enter("thresholdSlider", 1800)
    user.enter("sliceRange", 3, "high")
    user.click("truncationCheckBox")
    user.enter("fovSlider", 450)
    user.choose("startComboBox", "Random")
    user.enter("stepsSpinBox", 7)
    user.control("modelPathEdit").edit.setText('C:\\mod & "èles";\\a.safetensors')
    user.click("sinogramCheckBox")
    user.look()
    saved = state(user).settings
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    scene.Clear()
    user.look()
    assert (user.ui.stepsSpinBox.value, user.ui.truncationCheckBox.checked, layout()) == (-1, False, USERS_LAYOUT)
    assert scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    assert scenes.names() == ["CT", "Later"]
    user.look()
    assert state(user).settings == saved
    assert user.ui.inputSelector.currentNode().GetName() == "CT"
    shown = user.ui.thresholdSlider.value, user.ui.sliceRange.maximumValue, user.ui.startComboBox.currentText
    assert shown == (1800, 3, "Random")
    assert tinted("LSRSinogram", 2)


def test_settings_of_a_newer_release_are_refused_and_kept(user, ct):
    node, newer = user.widget.logic.getParameterNode(), json.dumps({"version": 99})
    node.SetParameter("State", newer)
    user.look()
    assert "newer release" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    assert node.GetParameter("State") == newer


def test_start_up_registers_the_layouts_and_the_sample(user, staged, monkeypatch):
    from LSRCorrectionLib.layouts import LAYOUTS, layout_node

    import LSRCorrection

    sources = []
    logic = types.SimpleNamespace(registerCustomSampleDataSource=lambda **source: sources.append(source))
    monkeypatch.setitem(sys.modules, "SampleData", None)
    core.provide("SampleData", SampleDataLogic=logic)
    slicer.modules.sampledata = object()
    LSRCorrection.LSRCorrection(types.SimpleNamespace(path=str(staged / "LSRCorrection.py")))
    slicer.app.slots["startupCompleted()"]()
    assert all(layout_node().IsLayoutDescription(each.id) for each in LAYOUTS)
    assert (staged / sources[0]["thumbnailFileName"]).is_file()
    user.select_module("SampleData")
    sources[0]["customDownloader"](sources[0])
    user.click("cancelButton")


def test_a_single_float_slice_is_previewed(user):
    scan = scenes.sample(truncation=True)
    scenes.add(Volume(scan.voxels[2:3].astype(np.float32), scan.affine))
    user.look()
    for name in ("truncationCheckBox", "sinogramCheckBox"):
        user.click(name)
    user.look()
    assert user.ui.applyButton.enabled
    assert tinted("LSRSinogram", 0) and tinted("LSRSinogram", 2)


def test_a_field_beside_the_scan_is_refused_until_it_is_put_right(user, ct):
    user.click("truncationCheckBox")
    user.enter("centreRightSpinBox", 3000)
    user.look()
    assert "almost none of the scan" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    user.click("autoFieldCheckBox")
    user.look()
    assert user.ui.applyButton.enabled
    assert not user.ui.hintLabel.visible
