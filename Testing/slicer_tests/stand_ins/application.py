"""`slicer.app`, its modules and the `qt` and `ctk` packages, with the habits that were seen in Slicer 5.12."""

import contextlib
import importlib
import logging
import types
from pathlib import Path
from xml.etree import ElementTree

import pydicom
import slicer
import vtk
from PySide6 import QtCore, QtGui, QtUiTools, QtWidgets

from . import core, widgets
from .pythonqt import Wrapper, unwrap, wrap

VIEW_PIXELS = 320
PANEL_PIXELS = 425, 375  # what a 1366 x 730 window leaves to a module


def start(temporary, complain):
    """Start the application for good. `complain` receives what Slicer would log as a warning or an error."""
    QtWidgets.QApplication.instance() or QtWidgets.QApplication(["Slicer", "-platform", "offscreen"])
    _provide_qt()
    slicer.app = Application(core.new_scene(temporary), complain)
    slicer.qSlicerSingletonViewFactory = lambda: types.SimpleNamespace(setTagName=str, setWidget=unwrap)
    modules = slicer.app.modules
    vars(slicer.util).update(
        loadUI=load_ui,
        mainWindow=lambda: slicer.app.layoutManager() and wrap(modules.window),
        selectModule=modules.select,
        selectedModule=lambda: modules.selected,
        getModuleWidget=modules.widget,
        reloadScriptedModule=modules.reload,
    )
    database = types.SimpleNamespace(TemporaryDICOMDatabase=DicomDatabase.temporary, loadSeriesByUID=DicomDatabase.load)
    database.importDicom = lambda folder, database: database.add(folder)
    core.provide("DICOMLib", DICOMUtils=database)
    path = core.ScriptedLoadableModuleWidget.folder / "LSRCorrection.py"
    slicer.modules.LSRCorrectionInstance = importlib.import_module(path.stem).LSRCorrection(
        types.SimpleNamespace(path=str(path))
    )
    slicer.app.on_startup()


def _provide_qt():
    def wheel_event(place, delta, buttons, modifiers):
        steps = QtCore.QPoint(), QtCore.QPoint(0, delta)
        return QtGui.QWheelEvent(place, place, *steps, buttons, modifiers, QtCore.Qt.NoScrollPhase, False)

    application = types.SimpleNamespace(
        setOverrideCursor=lambda shape: None,
        restoreOverrideCursor=lambda: None,
        sendEvent=lambda receiver, event: QtWidgets.QApplication.sendEvent(unwrap(receiver), event),
    )
    plain = {name: getattr(QtCore, name) for name in ("QByteArray", "QEvent", "QObject", "QPointF", "Qt")}
    core.provide(
        "qt",
        QApplication=application,
        QFileDialog=None,
        QPixmap=QtGui.QPixmap,
        QTimer=lambda: wrap(QtCore.QTimer()),
        QWheelEvent=wheel_event,
        **plain,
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
    for section in form.findChildren(widgets.ctkCollapsibleButton):
        section.fold()
    return Wrapper(form)


class Application:
    def __init__(self, logic, complain):
        self._logic, self._complain = logic, complain
        self._manager, self.modules = LayoutManager(logic), Modules()
        self._vtk_log = vtk.vtkStringOutputWindow()
        self._vtk_log.AddObserver(
            vtk.vtkCommand.ErrorEvent, lambda *_: complain(self._vtk_log.GetOutput().rpartition("ERROR")[2])
        )
        vtk.vtkOutputWindow.SetInstance(self._vtk_log)
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: complain(record.getMessage())
        logging.getLogger().addHandler(handler)
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.NodeAddedEvent, self._file_in_hierarchy)
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.NodeAboutToBeRemovedEvent, self._unfile)

    def applicationLogic(self):
        return self._logic

    def layoutManager(self):
        return self._manager

    def processEvents(self):
        QtWidgets.QApplication.processEvents()

    def connect(self, signature, slot):
        assert signature == "startupCompleted()"
        self.on_startup = slot
        return True

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _file_in_hierarchy(self, scene, event, node):
        """Listed data gets an item by itself. A hidden segmentation gets none, and its plugin then logs errors."""
        if node.IsA("vtkMRMLSegmentationNode") and node.GetHideFromEditors():
            self._complain(f"Unable to find subject hierarchy item for segmentation node {node.GetName()}")
        elif node.IsA("vtkMRMLDisplayableNode") and not node.GetHideFromEditors() and not scene.IsImporting():
            hierarchy = scene.GetSubjectHierarchyNode()
            hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _unfile(self, scene, event, node):
        if node.IsA("vtkMRMLDisplayableNode") and not scene.IsClosing():
            hierarchy = scene.GetSubjectHierarchyNode()
            if item := hierarchy.GetItemByDataNode(node):
                hierarchy.RemoveItem(item, False, False)


class LayoutManager:
    """The real layout logic, and a real slice logic for each view that it creates."""

    def __init__(self, application):
        self._application, self._logic = application, slicer.vtkMRMLLayoutLogic()
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.NodeAddedEvent, self._added)
        self._logic.SetMRMLScene(slicer.mrmlScene)

    def layoutLogic(self):
        return self._logic

    def registerViewFactory(self, factory):
        pass

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _added(self, scene, event, node):
        if node.IsA("vtkMRMLSliceNode"):
            view = slicer.vtkMRMLSliceLogic()
            view.SetMRMLApplicationLogic(self._application)
            view.SetMRMLScene(scene)
            view.SetSliceNode(node)
            view.ResizeSliceNode(VIEW_PIXELS, VIEW_PIXELS)
            self._application.GetSliceLogics().AddItem(view)


class Modules:
    """The module panel, in a main window. Of the other modules, only Segment Editor does anything."""

    def __init__(self):
        self.selected, self._widget, self._editor = "Data", None, SegmentEditor()
        self.window = widgets.MainWindow(*PANEL_PIXELS)

    def widget(self, name):
        if name == "SegmentEditor":
            return types.SimpleNamespace(editor=self._editor)
        if self._widget is None:
            self._widget = importlib.import_module(name).LSRCorrectionWidget(wrap(self.window.panel))
            self._widget.setup()
        return self._widget

    def select(self, name):
        if name == self.selected:
            return
        if self.selected == "LSRCorrection":
            self.window.panel.isEntered = False
            self._widget.exit()
        self.selected = name
        if name == "LSRCorrection":
            widget = self.widget(name)
            self.window.panel.isEntered = True
            widget.enter()
        elif name == "SegmentEditor":
            self._editor.enter()

    def reload(self, name):
        """The old form is only hidden, and the new one is set up but not entered."""
        for child in self.window.panel.findChildren(widgets.qMRMLWidget):
            child.hide()
        self._widget.cleanup()
        self._widget = None
        self.widget(name)


class SegmentEditor:
    def __init__(self):
        self._segmentation = self._volume = self._segment_id = None

    def enter(self):
        """It takes the scene's first segmentation, whoever made that."""
        if self._segmentation is None or self._segmentation.GetScene() is None:
            self._segmentation = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSegmentationNode")

    def segmentationNode(self):
        return self._segmentation

    def sourceVolumeNode(self):
        return self._volume

    def currentSegmentID(self):
        return self._segment_id

    def setSegmentationNode(self, node):
        self._segmentation = node

    def setSourceVolumeNode(self, node):
        self._volume = node

    def setCurrentSegmentID(self, segment_id):
        self._segment_id = segment_id


class DicomDatabase:
    """Holds one series, which the real volumes logic loads."""

    isOpen = True

    def add(self, folder):
        headers = {str(path): pydicom.dcmread(path, stop_before_pixels=True) for path in Path(folder).iterdir()}
        ordered = sorted(headers, key=lambda path: headers[path].ImagePositionPatient[2])
        self._files = {headers[path].SOPInstanceUID: path for path in ordered}

    def fileForInstance(self, uid):
        return self._files.get(uid, "")

    @staticmethod
    @contextlib.contextmanager
    def temporary(folder):
        slicer.dicomDatabase = DicomDatabase()
        yield slicer.dicomDatabase
        del slicer.dicomDatabase

    @staticmethod
    def load(series_uids):
        files, names = slicer.dicomDatabase._files, vtk.vtkStringArray()
        for path in files.values():
            names.InsertNextValue(path)
        node = slicer.modules.volumes.logic().AddArchetypeScalarVolume(names.GetValue(0), "2: Thorax", 0, names)
        node.SetAttribute("DICOM.instanceUIDs", " ".join(files))
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Patient"), "Study")
        item = hierarchy.GetItemByDataNode(node)
        hierarchy.SetItemParent(item, study)
        hierarchy.SetItemUID(item, "DICOM", series_uids[0])
        hierarchy.SetItemAttribute(item, "DICOM.SeriesNumber", "2")
        slicer.app.applicationLogic().GetSelectionNode().SetActiveVolumeID(node.GetID())
        slicer.app.applicationLogic().PropagateVolumeSelection()
        return [node.GetID()]
