"""Someone at the panel, in the application or on its stand-ins. They can reach only what is visible and enabled."""

import os
import time
from unittest import mock

import numpy as np
import slicer
from lsr_ct.volume.volume import Volume, resample_labels

from . import scenes
from .stand_ins.staging import REPLAY

MODULE = "LSRCorrection"
USERS_LAYOUT = slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalView


class User:
    """Opens the module, with every section folded."""

    def __init__(self):
        if slicer.app.layoutManager():
            layout_node().SetViewArrangement(USERS_LAYOUT)
        self.go_to(MODULE)
        for section in self.sections:
            section.collapsed = True

    @property
    def widget(self):
        return slicer.util.getModuleWidget(MODULE)

    @property
    def ui(self):
        return self.widget.ui

    @property
    def sections(self):
        return [section for name, section in vars(self.ui).items() if name.endswith("Section")]

    @property
    def state(self):
        from LSRCorrectionLib.logic.state import State

        return State.load(self.widget.logic.getParameterNode())

    def go_to(self, module):
        slicer.util.selectModule(module)
        self.look()

    def load(self, volume, name="CT"):
        """As Slicer's readers do: the new volume is shown."""
        node = scenes.add(volume, name)
        slicer.app.applicationLogic().GetSelectionNode().SetActiveVolumeID(node.GetID())
        slicer.app.applicationLogic().PropagateVolumeSelection()
        self.look()
        return node

    def control(self, name):
        """A control, after the one click that unfolds its section."""
        control = getattr(self.ui, name)
        for section in self.sections:
            if section.isAncestorOf(control):
                section.collapsed = False
        slicer.app.processEvents()
        assert control.visible and control.enabled, f"{name} is out of reach"
        return control

    def click(self, name):
        self.control(name).click()
        self.look()

    def type(self, name, text):
        """Type over a number, a character at a time."""
        field = self.control(name)
        field.clear()
        for character in str(text):
            field.insert(character)
        self.look()

    def choose(self, name, choice):
        """Pick a node, or the entry that begins with a text."""
        box = self.control(name)
        if isinstance(choice, str):
            box.currentIndex = [text.startswith(choice) for text in self.offered(name)].index(True)
        else:
            box.setCurrentNode(choice)
        self.look()

    def offered(self, name):
        box = getattr(self.ui, name)
        return [box.itemText(index) for index in range(box.count)]

    def look(self, ticks=4):
        """Let the panel's timer fire, if it runs, without waiting for it."""
        for _ in range(ticks):
            slicer.app.processEvents()
            if self.widget.panel._timer.active:
                self.widget.panel._on_tick()

    def wait(self, seconds=300):
        deadline = time.monotonic() + seconds
        while self.ui.cancelButton.enabled:
            assert time.monotonic() < deadline, f"waited in vain; the panel says {self.ui.progressLabel.text!r}"
            slicer.app.processEvents()
            time.sleep(0.01)
        self.look()

    def run(self, button="applyButton"):
        """Press a button and wait. Returns the result that the panel then has."""
        self.click(button)
        self.wait()
        return self.state.result

    def run_quickly(self):
        """Where it does not matter how well the scan is corrected."""
        self.choose("methodComboBox", "Linear" if self.state.settings.metal else "Classical")
        with mock.patch.dict(os.environ, {REPLAY: "1"}):
            result = self.run()
        assert result, self.ui.statusLabel.text
        return result

    def sees_whole(self, name):
        control = getattr(self.ui, name)
        return control.visibleRegion().boundingRect().height() == control.height


def layout_node():
    return slicer.app.layoutManager().layoutLogic().GetLayoutNode()


def shown_views():
    return [node.GetLayoutName() for node in slicer.app.layoutManager().layoutLogic().GetViewNodes()]


def view(name):
    return slicer.app.applicationLogic().GetSliceLogicByLayoutName(name)


def volume_in(name):
    return view(name).GetBackgroundLayer().GetVolumeNode()


def is_black(name):
    producer = view(name).GetBackgroundLayer().GetImageDataConnection().GetProducer()
    producer.Update()
    return producer.GetOutputDataObject(0).GetPointData().GetScalars().GetRange(0)[1] == 0


def eye_is_open(volume):
    """As the Data module decides it: any slice view holds the volume, even one outside the layout."""
    composites = slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode")
    return any(composite.GetBackgroundVolumeID() == volume.GetID() for composite in composites)


def shows(segmentation, segment_id, name):
    display = segmentation.GetDisplayNode()
    return display.GetVisibility(view(name).GetSliceNode().GetID()) and display.GetSegmentVisibility(segment_id)


def red_overlay(name="Red"):
    """The voxels of a view's volume that are drawn as metal."""
    labels, scan = view(name).GetLabelLayer().GetVolumeNode(), scenes.volume_of(volume_in(name))
    if labels is None:
        return np.zeros(scan.voxels.shape, bool)
    return resample_labels(scenes.volume_of(labels), Volume(scan.voxels, scan.affine)) > 0


def scroll(name, offset):
    """As the slider above a view does it, so that linked views follow."""
    view(name).StartSliceOffsetInteraction()
    view(name).SetSliceOffset(offset)
    view(name).EndSliceOffsetInteraction()


def mm_per_pixel(name):
    node = view(name).GetSliceNode()
    return node.GetFieldOfView()[0] / node.GetDimensions()[0]
