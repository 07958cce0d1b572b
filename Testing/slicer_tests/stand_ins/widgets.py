"""Slicer's and CTK's widgets: only names that the real ones have, with the habits that trip a module up."""

import itertools

import vtk
from PySide6 import QtCore, QtWidgets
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


class qMRMLWidget(QtWidgets.QWidget):
    API = ("setMRMLScene",)

    def setMRMLScene(self, scene):
        """The real one does not pass the scene on to its children either."""


class ctkCollapsibleButton(QtWidgets.QGroupBox):
    text = Property(str, lambda self: self.title(), lambda self, text: self.setTitle(text))
    collapsed = stored(bool, False, "_fold")

    def _fold(self):
        self.setMaximumHeight(22 if self.collapsed else 2**24 - 1)


class ctkSliderWidget(QtWidgets.QWidget):
    """Its limits start at 0 and 99.99 and clamp in silence; `setRange` cannot be reached."""

    valueChanged = Signal(float)
    value, minimum, maximum, singleStep = (
        forwarded(float, name, "box") for name in ("value", "minimum", "maximum", "singleStep")
    )
    decimals, suffix = forwarded(int, "decimals", "box"), forwarded(str, "suffix", "box")
    pageStep = stored(float, 10.0)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.slider, self.box = QtWidgets.QSlider(Qt.Horizontal), QtWidgets.QDoubleSpinBox(keyboardTracking=False)
        self.box.valueChanged.connect(self.valueChanged)
        row(self, self.slider, self.box)

    def paintEvent(self, event):
        self.slider.setValue(round(99 * (self.value - self.minimum) / (self.maximum - self.minimum)))


class ctkRangeWidget(QtWidgets.QWidget):
    API = ("setValues",)
    valuesChanged = Signal(float, float)
    minimum, maximum, singleStep = (
        forwarded(float, name, "low", "high") for name in ("minimum", "maximum", "singleStep")
    )
    minimumValue, maximumValue = forwarded(float, "value", "low"), forwarded(float, "value", "high")
    decimals = forwarded(int, "decimals", "low", "high")

    def __init__(self, parent=None):
        super().__init__(parent)
        self.low, self.high = (QtWidgets.QDoubleSpinBox(keyboardTracking=False) for _ in range(2))
        for box in (self.low, self.high):
            box.valueChanged.connect(lambda _: self.valuesChanged.emit(self.low.value(), self.high.value()))
        row(self, self.low, QtWidgets.QSlider(Qt.Horizontal, value=99), self.high)

    def setValues(self, low, high):
        self.minimumValue, self.maximumValue = low, high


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
        return self.nodes[self.box.currentIndex()] if self.box.currentIndex() >= 0 else None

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


class qMRMLSegmentSelectorWidget(QtWidgets.QWidget):
    API = ("currentNode", "currentSegmentID", "setCurrentNode", "setCurrentSegmentID", "setMRMLScene")
    SIGNALS = qMRMLNodeComboBox.SIGNALS
    nodeChanged, currentSegmentChanged = Signal(object), Signal(str)
    noneEnabled = stored(bool, False)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.selector, self.box = qMRMLNodeComboBox(), QtWidgets.QComboBox()
        self.selector.nodeTypes = ["vtkMRMLSegmentationNode"]
        self.selector.nodeChanged.connect(self._refill)
        self.box.currentIndexChanged.connect(lambda _: self.currentSegmentChanged.emit(self.currentSegmentID()))
        form = QtWidgets.QFormLayout(self)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Segmentation:", self.selector)
        form.addRow("Segment:", self.box)

    def setMRMLScene(self, scene):
        self.selector.noneEnabled = self.noneEnabled
        self.selector.setMRMLScene(scene)

    def currentNode(self):
        return self.selector.currentNode()

    def setCurrentNode(self, node):
        self.selector.setCurrentNode(node)

    def currentSegmentID(self):
        return self.box.currentData() or ""

    def setCurrentSegmentID(self, segment_id):
        self.box.setCurrentIndex(max(self.box.findData(segment_id), 0))

    def _refill(self, node):
        with QtCore.QSignalBlocker(self.box):
            self.box.clear()
            self.box.addItem("None")
            for segment_id in node.GetSegmentation().GetSegmentIDs() if node else ():
                self.box.addItem(node.GetSegmentation().GetSegment(segment_id).GetName(), segment_id)
        self.nodeChanged.emit(node)


CUSTOM_WIDGETS = (
    qMRMLWidget,
    qMRMLNodeComboBox,
    qMRMLSegmentSelectorWidget,
    ctkCollapsibleButton,
    ctkSliderWidget,
    ctkRangeWidget,
    ctkPathLineEdit,
)
