"""Slicer's and CTK's widgets: only names that the real ones have, with the habits that trip a module up."""

import itertools

import slicer
import vtk
from PySide6 import QtWidgets
from PySide6.QtCore import Property, Qt, Signal

_keys = itertools.count()
NODE_CHANGED = "currentNodeChanged(vtkMRMLNode*)"


def stored(kind, default, then=None):
    """A Qt property that holds its value, and calls the method named `then` when it is set."""
    key = f"_stored_{next(_keys)}"

    def write(self, value):
        vars(self)[key] = value
        if then:
            getattr(self, then)()

    return Property(kind, lambda self: vars(self).get(key, default), write)


def forwarded(kind, name, *children):
    """A Qt property that belongs to inner widgets."""

    def write(self, value):
        for child in children:
            getattr(getattr(self, child), f"set{name[0].upper()}{name[1:]}")(value)

    return Property(kind, lambda self: getattr(getattr(self, children[0]), name)(), write)


def row(parent, *children):
    layout = QtWidgets.QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for child in children:
        layout.addWidget(child)


class ModulePanel(QtWidgets.QWidget):
    isEntered = stored(bool, False)


class MainWindow(QtWidgets.QMainWindow):
    """Holds only a module's panel, which scrolls within the given size."""

    API = ("statusBar",)

    def __init__(self, width, height):
        super().__init__()
        self.panel, area = ModulePanel(), QtWidgets.QScrollArea(widgetResizable=True)
        QtWidgets.QVBoxLayout(self.panel).setContentsMargins(0, 0, 0, 0)
        area.setWidget(self.panel)
        area.setFixedSize(width, height)
        self.setCentralWidget(area)
        self.show()


class qMRMLWidget(QtWidgets.QWidget):
    API = ("setMRMLScene",)

    def setMRMLScene(self, scene):
        """The real one does not pass the scene on to its children either."""


class ctkCollapsibleButton(QtWidgets.QGroupBox):
    text = Property(str, lambda self: self.title(), lambda self, text: self.setTitle(text))
    collapsed, collapsedHeight = stored(bool, False, "fold"), stored(int, 14)

    def fold(self):
        self.setMaximumHeight(25 + self.collapsedHeight if self.collapsed else 2**24 - 1)
        for child in self.findChildren(QtWidgets.QWidget, options=Qt.FindDirectChildrenOnly):
            child.setVisible(not self.collapsed)


class ctkRangeSlider(QtWidgets.QSlider):
    """Clamps its values in silence."""

    API = ("setValues",)
    valuesChanged = Signal(int, int)
    minimumValue, maximumValue = stored(int, 0), stored(int, 99)

    def setValues(self, *values):
        values = [min(max(value, self.minimum()), self.maximum()) for value in sorted(values)]
        if values != [self.minimumValue, self.maximumValue]:
            self.minimumValue, self.maximumValue = values
            self.valuesChanged.emit(*values)


class ctkPathLineEdit(QtWidgets.QWidget):
    Files, Readable = 0x02, 0x10
    currentPathChanged = Signal(str)
    currentPath = forwarded(str, "text", "edit")
    filters, nameFilters, showHistoryButton = stored(int, 0x77), stored("QStringList", []), stored(bool, True)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.edit = QtWidgets.QLineEdit()
        self.edit.textChanged.connect(self.currentPathChanged)
        row(self, self.edit, QtWidgets.QToolButton(text="..."))


class qMRMLNodeComboBox(QtWidgets.QWidget):
    """Signals changes made from code too, and jumps to a neighbour when its node is removed."""

    API = ("currentNode", "setCurrentNode", "setMRMLScene")
    SIGNALS = {NODE_CHANGED: "nodeChanged"}  # noqa: RUF012
    nodeChanged = Signal(object)
    nodeTypes, baseName, noneDisplay = stored("QStringList", []), stored(str, ""), stored(str, "None")
    addEnabled, removeEnabled, showChildNodeTypes = (stored(bool, True) for _ in range(3))
    noneEnabled, renameEnabled = (stored(bool, False) for _ in range(2))

    def __init__(self, parent=None):
        super().__init__(parent, enabled=False)
        self.box, self.nodes, self.observers = QtWidgets.QComboBox(), [], ()
        self.box.currentIndexChanged.connect(lambda _: self.nodeChanged.emit(self.currentNode()))
        row(self, self.box)

    def setMRMLScene(self, scene):
        for tag in self.observers:
            slicer.mrmlScene.RemoveObserver(tag)
        self.nodes, self.observers = [], ()
        self.box.clear()
        if scene is None:
            return
        if self.noneEnabled:
            self._append(None, self.noneDisplay)
        for node in scene.GetNodes():
            self._added(scene, "", node)
        self.observers = (
            scene.AddObserver(scene.NodeAddedEvent, self._added, 10),
            scene.AddObserver(scene.NodeAboutToBeRemovedEvent, self._leaving, -10),
        )
        self.setEnabled(True)

    def currentNode(self):
        return self.nodes[self.box.currentIndex()] if self.nodes and self.box.currentIndex() >= 0 else None

    def setCurrentNode(self, node):
        self.box.setCurrentIndex(self.nodes.index(node) if node in self.nodes else self.noneEnabled - 1)

    def _append(self, node, name):
        self.nodes.append(node)
        self.box.addItem(name)

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _added(self, scene, event, node):
        fits = any(map(node.IsA, self.nodeTypes)) if self.showChildNodeTypes else node.GetClassName() in self.nodeTypes
        if fits and not node.GetHideFromEditors():
            self._append(node, node.GetName())

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _leaving(self, scene, event, node):
        if node in self.nodes:
            index = self.nodes.index(node)
            del self.nodes[index]
            self.box.removeItem(index)


CUSTOM_WIDGETS = qMRMLWidget, qMRMLNodeComboBox, ctkCollapsibleButton, ctkRangeSlider, ctkPathLineEdit
