"""PySide6 objects that behave as PythonQt's do, and are stricter wherever PythonQt would fail in silence."""

import inspect

import numpy as np
from PySide6 import QtCore

# Qt's methods that Slicer is known to wrap. A stand-in widget lists its own under `API`.
QT_METHODS = """addItem addWidget children clear click currentMessage findData insert installEventFilter isAncestorOf
    itemData itemText layout setPixmap setText showMessage start stop visibleRegion""".split()  # noqa: SIM905


def wrap(value):
    if isinstance(value, list | tuple):
        return tuple(map(wrap, value))
    return Wrapper(value) if isinstance(value, QtCore.QObject) else value


def unwrap(value):
    if isinstance(value, np.generic):
        raise TypeError(f"PythonQt does not convert {type(value)}")
    return object.__getattribute__(value, "qobject") if isinstance(value, Wrapper) else value


class Wrapper:
    """Properties are attributes, arguments are positional, signals are strings, and nothing can be added."""

    def __init__(self, qobject):
        object.__setattr__(self, "qobject", qobject)

    def _property(self, name):
        meta = self.qobject.metaObject()
        index = meta.indexOfProperty("objectName" if name == "name" else name)
        return meta.property(index) if index >= 0 else None

    def __getattr__(self, name):
        if found := self._property(name):
            return wrap(found.read(self.qobject))
        if name not in QT_METHODS and name not in getattr(self.qobject, "API", ()):
            raise AttributeError(f"{type(self.qobject).__name__} has no attribute {name} in Slicer")
        method = getattr(self.qobject, name)
        return lambda *arguments: wrap(method(*map(unwrap, arguments)))

    def __setattr__(self, name, value):
        found = self._property(name)
        if value is None or not (found and found.isWritable() and found.write(self.qobject, unwrap(value))):
            raise AttributeError(f"{type(self.qobject).__name__}.{name} cannot be set to {value!r} in Slicer")

    def connect(self, signature, slot):
        count = len(inspect.signature(slot).parameters)  # those with a default receive arguments too

        def call(*arguments):
            slot(*arguments[:count])

        if alias := getattr(self.qobject, "SIGNALS", {}).get(signature):
            return bool(getattr(self.qobject, alias).connect(call))
        if self.qobject.metaObject().indexOfSignal(signature) < 0:
            return False
        return bool(QtCore.QObject.connect(self.qobject, QtCore.SIGNAL(signature), call))
