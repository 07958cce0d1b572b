"""Someone at the panel. They can reach only what is visible and enabled."""

import time
import types

import slicer
from PySide6 import QtCore, QtWidgets
from PySide6.QtTest import QTest

from . import application, widgets
from .pythonqt import unwrap, wrap


class User:
    """Opens the module. `replace(object, name, value)` is how `slicer`'s Qt-bound functions are swapped."""

    def __init__(self, application_logic, replace, main_window=True):
        import LSRCorrection

        application.provide_qt()
        self.questions, self.agrees = [], True
        self.editor = application.SegmentEditor()
        self.window = QtWidgets.QWidget()
        QtWidgets.QVBoxLayout(self.window)
        replace(slicer, "app", application.Application(application_logic, main_window))
        replace(slicer.util, "loadUI", application.load_ui)
        replace(slicer.util, "mainWindow", lambda: self.window if main_window else None)
        replace(slicer.util, "selectModule", self.select_module)
        replace(slicer.util, "getModuleWidget", self._module_widget)
        replace(slicer.util, "confirmOkCancelDisplay", self._answer)
        self.widget = LSRCorrection.LSRCorrectionWidget(wrap(self.window))
        self.widget.setup()
        self.ui, self.module = self.widget.ui, None
        self.window.show()
        self.select_module("LSRCorrection")

    def quit(self):
        self.widget.cleanup()
        self.window.close()
        for selector in self.window.findChildren(widgets.qMRMLNodeComboBox):
            for tag in selector.observers:
                slicer.mrmlScene.RemoveObserver(tag)

    def select_module(self, name):
        if name != self.module:
            if self.module == "LSRCorrection":
                self.widget.exit()
            if name == "LSRCorrection":
                self.widget.enter()
        self.module = name

    def control(self, name):
        widget = unwrap(getattr(self.ui, name))
        application.qt_application().processEvents()
        assert widget.isVisible() and widget.isEnabled(), f"{name} is out of reach"
        return widget

    def click(self, name):
        button = self.control(name)
        QTest.mouseClick(button, QtCore.Qt.LeftButton, pos=QtCore.QPoint(8, button.height() // 2))

    def enter(self, name, text, part="box"):
        """Type over a number or a path, and press Return."""
        control = self.control(name)
        field = getattr(control, part, control)
        field.selectAll()
        QTest.keyClicks(field, str(text))
        QTest.keyClick(field, QtCore.Qt.Key_Return)

    def choose(self, name, text, *path):
        control = self.control(name)
        for part in path:
            control = getattr(control, part)
        box = getattr(control, "box", control)
        index = box.findText(text, QtCore.Qt.MatchStartsWith)
        assert index >= 0, f"{name} does not offer {text}"
        box.setCurrentIndex(index)

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain; the panel says {self.ui.statusLabel.text!r}"
            application.qt_application().processEvents()
            time.sleep(0.005)

    def look(self, ticks=2):
        """Let the panel's own timer fire, without waiting for it."""
        for _ in range(ticks):
            unwrap(self.widget.panel._timer).timeout.emit()

    def run(self, button="applyButton"):
        self.click(button)
        self.wait_until(lambda: not self.ui.cancelButton.enabled)
        self.look()

    def _answer(self, question):
        self.questions.append(question)
        return self.agrees

    def _module_widget(self, name):
        return {"LSRCorrection": self.widget, "SegmentEditor": types.SimpleNamespace(editor=self.editor)}[name]
