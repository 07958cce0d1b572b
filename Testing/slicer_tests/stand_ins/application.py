"""`slicer.app`, the main window and the `qt` and `ctk` modules, for the panel."""

import os
import types
from xml.etree import ElementTree

import slicer
import vtk
from PySide6 import QtCore, QtUiTools, QtWidgets

from . import core, widgets
from .pythonqt import Wrapper, wrap

VIEW_PIXELS = 320


def qt_application():
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    return QtWidgets.QApplication.instance() or QtWidgets.QApplication([])


def provide_qt():
    qt_application()
    cursor = types.SimpleNamespace(setOverrideCursor=lambda shape: None, restoreOverrideCursor=lambda: None)
    core.provide(
        "qt",
        QTimer=lambda: wrap(QtCore.QTimer()),
        QApplication=cursor,
        Qt=types.SimpleNamespace(WaitCursor=QtCore.Qt.WaitCursor),
    )
    core.provide("ctk", ctkPathLineEdit=types.SimpleNamespace(Files=0x02, Readable=0x10))


def load_ui(path):
    """Qt lets an unknown class and a misspelt property pass; this does not."""
    loader = QtUiTools.QUiLoader()
    for widget in widgets.CUSTOM_WIDGETS:
        loader.registerCustomWidget(widget)
    form = loader.load(path)
    for element in ElementTree.parse(path).iter("widget"):
        name = element.get("name")
        widget = form if form.objectName() == name else form.findChild(QtWidgets.QWidget, name)
        assert type(widget).__name__ == element.get("class"), name
        unknown = [key for key in widget.dynamicPropertyNames() if not key.data().startswith(b"_")]
        assert not unknown, (name, unknown)
    return Wrapper(form)


class LayoutManager:
    """The real layout logic, and a real slice logic for each view that it creates."""

    def __init__(self, application):
        self._application, self._logic = application, slicer.vtkMRMLLayoutLogic()
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.NodeAddedEvent, self._added)
        self._logic.SetMRMLScene(slicer.mrmlScene)
        self._logic.GetLayoutNode().SetViewArrangement(slicer.vtkMRMLLayoutNode.SlicerLayoutConventionalView)

    def layoutLogic(self):
        return self._logic

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _added(self, scene, event, node):
        if node.IsA("vtkMRMLSliceNode"):
            view = slicer.vtkMRMLSliceLogic()
            view.SetMRMLApplicationLogic(self._application)
            view.SetMRMLScene(scene)
            view.SetSliceNode(node)
            view.ResizeSliceNode(VIEW_PIXELS, VIEW_PIXELS)
            self._application.GetSliceLogics().AddItem(view)


class Application:
    def __init__(self, logic, main_window):
        self._logic, self._manager = logic, LayoutManager(logic) if main_window else None
        self.slots = {}

    def applicationLogic(self):
        return self._logic

    def layoutManager(self):
        return self._manager

    def processEvents(self):
        QtWidgets.QApplication.processEvents()

    def connect(self, signature, slot):
        assert signature == "startupCompleted()"
        self.slots[signature] = slot
        return True


class SegmentEditor:
    """Remembers what it is handed."""

    def __init__(self):
        self.handed = {}

    def setSegmentationNode(self, node):
        self.handed["segmentation"] = node

    def setSourceVolumeNode(self, node):
        self.handed["volume"] = node

    def setCurrentSegmentID(self, segment_id):
        self.handed["segment"] = segment_id
