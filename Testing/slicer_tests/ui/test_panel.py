"""Choosing a scan and its settings. These scenarios also run inside the application."""

import json
import sys

import numpy as np
import pytest
import slicer
from lsr_ct.volume.volume import Volume
from slicer_tests import scenes
from slicer_tests import user as sees


def test_the_usual_job_is_one_line_and_apply(user):
    assert not user.ui.applyButton.enabled
    assert "press Sample" in user.ui.hintLabel.text
    found = {
        (True, False): ("Metal in 3 slices (S 102.5 to 107.5 mm). The patient lies inside the field.", True, False),
        (False, True): ("No metal was found. The field cuts the patient in 5 slices.", False, True),
        (True, True): ("Metal in 3 slices (S 102.5 to 107.5 mm). The field cuts the patient in 5 slices.", True, False),
    }
    for (metal, truncation), expected in found.items():
        node = user.load(scenes.sample(metal=metal, truncation=truncation))
        assert user.ui.inputSelector.currentNode() is node
        assert (
            user.ui.findingLabel.text,
            user.ui.metalCheckBox.checked,
            user.ui.truncationCheckBox.checked,
        ) == expected
        assert user.ui.applyButton.enabled


def test_the_mask_follows_the_threshold_in_a_moved_coronal_volume(user):
    scan = scenes.restored(scenes.sample(), (1, 0, 2), (True, True, False))
    scenes.move(user.load(scan))
    user.look()
    assert user.state.settings.threshold_hu is None
    automatic = sees.red_overlay()
    assert automatic.any()
    assert scan.voxels[automatic].mean() > 2500
    user.type("thresholdEdit", 600)
    np.testing.assert_array_equal(sees.red_overlay(), scan.voxels >= 600)
    user.control("thresholdSlider").value = 1500
    user.look()
    assert user.ui.thresholdEdit.text == "1500"
    np.testing.assert_array_equal(sees.red_overlay(), scan.voxels >= 1500)
    user.type("thresholdEdit", "")
    np.testing.assert_array_equal(sees.red_overlay(), automatic)


def test_the_red_overlay_is_what_apply_corrects(user, ct):
    def red_slices():
        return np.flatnonzero(sees.red_overlay().any((1, 2))).tolist()

    user.control("sliceSlider").setValues(0, 1)
    user.look()
    assert red_slices() == [1]
    assert (user.ui.lastSliceEdit.text, user.ui.sliceRangeLabel.text) == ("1", "S 100 to 102.5 mm")
    sees.scroll("Red", 107.5)
    user.click("currentSliceCheckBox")
    assert red_slices() == [3]
    changed = scenes.volume_of(user.run_quickly()).voxels != scenes.sample().voxels
    assert np.flatnonzero(changed.any((1, 2))).tolist() == [3]


def test_the_users_label_map_keeps_its_layer(user, ct):
    labels = slicer.util.addVolumeFromArray(np.ones((2, 8, 8), np.uint8), nodeClassName="vtkMRMLLabelMapVolumeNode")
    sees.view("Green").GetSliceCompositeNode().SetLabelVolumeID(labels.GetID())
    user.type("thresholdEdit", 900)
    user.go_to("Data")
    assert [sees.view(name).GetSliceCompositeNode().GetLabelVolumeID() for name in ("Red", "Green")] == [
        None,
        labels.GetID(),
    ]


def test_the_field_is_found_and_drawn_where_it_is_typed(user):
    user.load(scenes.sample(truncation=True, metal=False))
    shown = [getattr(user.ui, name).placeholderText for name in ("radiusEdit", "centreRightEdit", "centreAnteriorEdit")]
    assert [float(text.removeprefix("Auto: ")) for text in shown] == pytest.approx([135, -12, 30], abs=1.5)
    assert user.state.settings.fom_radius_mm is None
    for name, value in (("radiusEdit", 100), ("centreRightEdit", 5), ("centreAnteriorEdit", -20), ("fovEdit", 300)):
        user.type(name, value)
    assert user.state.settings.fom_centre_mm == (-5, 20)
    measured, extended = (slicer.util.getNode(f"{name} field").GetPolyData() for name in ("Measured", "Extended"))
    assert measured.GetBounds() == pytest.approx((-95, 105, -120, 80, 98.75, 111.25))
    assert extended.GetBounds()[:4] == pytest.approx((-145, 155, -170, 130))
    user.type("centreRightEdit", 3000)
    assert "almost none of the scan" in user.ui.hintLabel.text
    assert not (user.ui.applyButton.enabled or user.ui.editMaskButton.enabled)
    user.type("centreRightEdit", 5)
    assert user.ui.applyButton.enabled
    user.type("centreRightEdit", "")
    assert user.ui.applyButton.enabled
    assert not user.ui.hintLabel.visible


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("lastSliceEdit", "450", "Slice 450 does not exist"),
        ("thresholdEdit", "1,800", '"1,800" is not a number'),
        ("firstSliceEdit", "2.5", "not a whole number"),
        ("radiusEdit", "-3", "above zero"),
    ],
)
def test_a_wrong_number_stays_as_typed_and_is_named(user, ct, name, text, words):
    user.type(name, text)
    user.click("sinogramCheckBox")
    assert getattr(user.ui, name).text == text
    assert words in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    user.load(scenes.sample(), "Other")
    assert getattr(user.ui, name).text == ""
    assert user.ui.applyButton.enabled


def test_a_number_beyond_its_slider_is_kept(user, ct):
    user.type("thresholdEdit", 12000)
    user.type("radiusEdit", 7000.25)
    assert (user.state.settings.threshold_hu, user.state.settings.fom_radius_mm) == (12000, 7000.25)


def test_the_wheel_changes_nothing(user, ct):
    import qt

    scenes.add(scenes.sample(), "Other")
    user.click("truncationCheckBox")
    before = user.state
    for section in user.sections:
        section.collapsed = False
    controls = [control for name, control in vars(user.ui).items() if name.endswith(("Selector", "Box", "Slider"))]
    for control in (part for whole in controls for part in slicer.util.findChildren(whole)):
        for delta in (-120, -120, 120):
            qt.QApplication.sendEvent(
                control, qt.QWheelEvent(qt.QPointF(5, 5), delta, qt.Qt.NoButton, qt.Qt.NoModifier)
            )
            assert user.state == before


def test_a_hand_mask_is_corrected_while_it_is_chosen_and_shown_only_then(user, ct):
    scenes.move(ct)
    user.look()
    mask = sees.red_overlay()
    user.click("editMaskButton")
    assert slicer.util.selectedModule() == "SegmentEditor"
    editor = slicer.util.getModuleWidget("SegmentEditor").editor
    segmentation, segment_id = editor.segmentationNode(), editor.currentSegmentID()
    assert editor.sourceVolumeNode() is ct
    assert scenes.names() == ["CT", "CT metal"]
    assert sees.shows(segmentation, segment_id, "Red")
    np.testing.assert_array_equal(scenes.segment(segmentation, segment_id, ct), mask)

    edited = mask & (np.arange(5) == 3)[:, None, None]
    slicer.util.updateSegmentBinaryLabelmapFromArray(edited.astype(np.uint8), segmentation, segment_id, ct)
    user.go_to("LSRCorrection")
    np.testing.assert_array_equal(sees.red_overlay(), edited)
    changed = scenes.volume_of(user.run_quickly()).voxels != scenes.sample().voxels
    assert changed.any((1, 2)).tolist() == [False, False, False, True, False]

    user.choose("maskComboBox", "Threshold")
    np.testing.assert_array_equal(sees.red_overlay("Before"), mask)
    assert not sees.shows(segmentation, segment_id, "Before")
    user.go_to("Data")
    assert not sees.shows(segmentation, segment_id, "Red")


def test_no_neighbour_takes_the_place_of_a_deleted_segment(user, ct, scene):
    segmentation = scene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Mine")
    segmentation.CreateDefaultDisplayNodes()
    scenes.paint(segmentation, "Liver", ct, np.s_[:, 40:60, 40:60])
    screw = scenes.paint(segmentation, "Screw", ct, np.s_[2, 90:95, 80:85])
    user.look()
    user.choose("maskComboBox", "Mine: Screw")
    assert user.ui.findingLabel.text.startswith("Metal in 1 slice (S 105 mm)")
    assert sees.shows(segmentation, screw, "Red")
    user.go_to("Data")
    segmentation.RemoveSegment(screw)
    segmentation.GetSegmentation().AddEmptySegment("", "Spleen")
    user.go_to("LSRCorrection")
    assert "segment is missing" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    assert not sees.red_overlay().any()
    user.choose("maskComboBox", "Mine: Spleen")
    assert "segment is empty" in user.ui.hintLabel.text


@pytest.mark.parametrize("module", ["LSRCorrection", "Data"])
def test_no_neighbour_takes_the_place_of_a_deleted_volume(user, scene, module):
    roles = {"outputSelector": "target", "referenceSelector": "reference", "inputSelector": "source"}
    chosen = [scenes.add(scenes.sample(), name) for role in roles.values() for name in (role, "Other patient")][::2]
    user.look()
    user.choose("inputSelector", chosen[2])
    user.click("truncationCheckBox")
    for selector, node in zip(roles, chosen, strict=True):
        user.choose(selector, node)
    for (selector, role), node in zip(roles.items(), chosen, strict=True):
        user.go_to(module)
        scene.RemoveNode(node)
        user.go_to("LSRCorrection")
        assert getattr(user.ui, selector).currentNode() is getattr(user.state, role) is None


def test_what_is_read_is_never_the_output(user, ct):
    earlier = scenes.add(scenes.sample(), "Planning")
    user.click("truncationCheckBox")
    user.choose("referenceSelector", earlier)
    for node in (ct, earlier):
        user.choose("outputSelector", node)
        assert not user.ui.applyButton.enabled
        assert "never overwritten" in user.ui.hintLabel.text


def test_another_scan_does_not_inherit_the_last_ones_settings(user, ct):
    other = scenes.add(scenes.sample(truncation=True), "Other")
    user.choose("outputSelector", scenes.add(scenes.sample(), "Output"))
    user.type("thresholdEdit", 900)
    user.type("firstSliceEdit", 2)
    user.choose("deviceComboBox", "CPU")
    user.choose("inputSelector", other)
    assert user.state == type(user.state)(source=other).changed(device="cpu")
    assert sees.volume_in("Red") is other


def test_only_methods_that_differ_are_offered_and_a_classical_one_stays_classical(user, ct):
    user.choose("methodComboBox", "Linear")
    user.click("truncationCheckBox")
    assert len(user.offered("methodComboBox")) == 3
    user.click("metalCheckBox")
    assert user.offered("methodComboBox") == ["LSR (learned prior)", "Classical (generates nothing)"]
    assert user.state.settings.method == "water-cylinder"
    assert not user.ui.modelPathEdit.enabled
    user.click("truncationCheckBox")
    assert "nothing to correct" in user.ui.hintLabel.text


def test_other_grey_values_must_be_typed_and_then_count_for_the_windows(user):
    scan = scenes.sample(metal=False)
    shifted = Volume(((scan.voxels + 1024) * 2).astype(np.uint16), scan.affine)
    node = user.load(shifted)
    assert "not Hounsfield units" in user.ui.hintLabel.text
    assert "Grey values" in user.ui.hintLabel.text and "--" not in user.ui.hintLabel.text
    assert not user.ui.greySection.collapsed
    assert (user.ui.airEdit.text, user.ui.waterEdit.text, user.ui.applyButton.enabled) == ("", "", False)
    user.type("airEdit", 48)
    assert "Give both" in user.ui.hintLabel.text
    user.type("waterEdit", 20)
    assert "not darker than water" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    user.type("waterEdit", 2048)
    windows = {"softTissueButton": (800, 2128), "boneButton": (3600, 2848), "ownWindowButton": (600, 40)}
    for button, window in windows.items():
        user.click(button)
        assert (node.GetDisplayNode().GetWindow(), node.GetDisplayNode().GetLevel()) == window
    result = user.run()
    record = user.widget.logic.getRecord(result)
    assert (record.settings.air, record.settings.water) == (48, 2048)
    assert record.notes and user.ui.statusLabel.text == record.summary()
    np.testing.assert_array_equal(scenes.volume_of(result).voxels, shifted.voxels)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("interrupt", "words", "left"),
    [
        (lambda user, ct: user.click("cancelButton"), "Cancelled", ["CT"]),
        (lambda user, ct: slicer.mrmlScene.RemoveNode(ct), "scan was deleted", []),
        (lambda user, ct: slicer.mrmlScene.Clear(), "scene was closed", []),
        (lambda user, ct: slicer.util.reloadScriptedModule("LSRCorrection"), "", ["CT"]),
    ],
)
def test_an_interrupted_run_leaves_nothing(user, ct, temporary, interrupt, words, left):
    user.control("applyButton").click()
    assert user.ui.progressBar.visible
    assert not (user.ui.applyButton.enabled or user.ui.inputSelector.enabled)
    scenes.until(lambda: len(scenes.workers(temporary)) == 2)
    interrupt(user, ct)
    scenes.until(lambda: not scenes.workers(temporary), seconds=5)
    user.look()
    assert words in user.ui.statusLabel.text
    user.go_to("Data")
    assert scenes.names() == left
    if left:
        np.testing.assert_array_equal(scenes.volume_of(ct).voxels, scenes.sample().voxels)


def test_a_failure_behind_another_module_is_announced_in_the_panels_words(user, ct, tmp_path, log):
    (tmp_path / "modèle <b>.safetensors").write_text("not a model")
    user.control("modelPathEdit").currentPath = str(tmp_path / "modèle <b>.safetensors")
    user.click("applyButton")
    user.go_to("Data")
    user.wait()
    assert "modèle <b>.safetensors" in slicer.util.mainWindow().statusBar().currentMessage()
    user.go_to("LSRCorrection")
    assert "modèle <b>.safetensors" in user.ui.statusLabel.text
    assert user.ui.applyButton.enabled
    assert user.state.result is None
    log.clear()


def test_after_reload_apply_works_and_the_old_form_is_dead(user, ct, scene):
    output, bystander = scenes.add(scenes.sample(), "Output"), scenes.add(scenes.sample(), "Other patient")
    user.choose("outputSelector", output)
    old = user.ui
    slicer.util.reloadScriptedModule("LSRCorrection")
    user.look()
    assert user.ui is not old
    assert user.ui.applyButton.enabled
    assert sees.red_overlay().any()
    old.outputSelector.setCurrentNode(bystander)
    assert user.state.target is output
    scene.RemoveNode(output)
    user.look()
    assert user.state.target is None


def test_settings_survive_a_saved_scene_and_previews_do_not(user, ct, scene, tmp_path):
    later = scenes.add(scenes.sample(), "Later")
    user.type("thresholdEdit", 1800)
    user.type("lastSliceEdit", 3)
    user.click("truncationCheckBox")
    user.type("fovEdit", 450)
    user.type("sizeEdit", 512)
    user.choose("insideComboBox", "Keep")
    user.choose("referenceSelector", later)
    user.choose("startComboBox", "Random")
    user.type("stepsEdit", 7)
    user.control("modelPathEdit").currentPath = 'C:\\mod & "èles";\\a.safetensors'
    user.click("sinogramCheckBox")
    saved = user.state.settings
    assert (saved.size, saved.inside, saved.slices) == (512, "keep", (0, 3))
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    scene.Clear()
    user.look()
    assert (user.ui.stepsEdit.text, user.ui.truncationCheckBox.checked) == ("", False)
    assert "Red" in sees.shown_views()
    assert scene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    assert scenes.names() == ["CT", "Later"]
    user.look()
    assert user.state.settings == saved
    assert [box.currentNode().GetName() for box in (user.ui.inputSelector, user.ui.referenceSelector)] == [
        "CT",
        "Later",
    ]
    shown = user.ui.thresholdEdit.text, user.ui.sliceSlider.maximumValue, user.ui.startComboBox.currentText
    assert shown == ("1800", 3, "Random")
    assert sees.shown_views() == ["Before"]


def test_settings_of_a_newer_release_are_refused_and_kept(user, ct):
    node, newer = user.widget.logic.getParameterNode(), json.dumps({"version": 99})
    node.SetParameter("State", newer)
    user.look()
    assert "newer release" in user.ui.hintLabel.text
    assert not user.ui.applyButton.enabled
    assert node.GetParameter("State") == newer


def test_the_sinogram_follows_the_slice_and_the_settings(user, monkeypatch):
    from LSRCorrectionLib.ui.sinogram import SinogramView

    pictures, show = [], SinogramView.show
    monkeypatch.setattr(SinogramView, "show", lambda *given: (pictures.append(given[1].astype(int)), show(*given)))

    def tinted(channel):
        """How many rays are clearly red (0) or blue (2)."""
        return (pictures[-1][..., channel] > pictures[-1][..., 2 - channel] + 50).sum()

    scan = scenes.sample()
    user.load(Volume(scan.voxels.astype(np.float32), scan.affine))
    sees.scroll("Red", 105)
    user.click("sinogramCheckBox")
    screws = tinted(0)
    user.type("thresholdEdit", 500)
    assert tinted(0) > screws > 0
    user.type("thresholdEdit", 2000)
    sees.scroll("Before", 100)
    user.look()
    assert tinted(0) == 0
    user.click("truncationCheckBox")
    user.type("radiusEdit", 150)
    few = tinted(2)
    user.type("radiusEdit", 75)
    assert tinted(2) > few > 0
    user.click("sinogramCheckBox")
    assert sees.layout_node().GetViewArrangement() == sees.USERS_LAYOUT
    assert sees.view("Red").GetSliceOffset() == pytest.approx(100)


def test_a_single_slice_is_previewed(user):
    scan = scenes.sample(truncation=True)
    user.load(Volume(scan.voxels[2:3], scan.affine))
    for name in ("truncationCheckBox", "sinogramCheckBox"):
        user.click(name)
    assert user.ui.applyButton.enabled
    assert not user.ui.hintLabel.visible
    assert sees.red_overlay("Before").any()
