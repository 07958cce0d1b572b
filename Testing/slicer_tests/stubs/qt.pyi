# Qt as PythonQt wraps it, as far as the extension uses it. A property is an attribute, and a signal is a string.
from collections.abc import Callable

class QEvent:
    Wheel: int
    def type(self) -> int: ...
    def ignore(self) -> None: ...

class QObject:
    name: str
    def connect(self, signal: str, slot: Callable[[], None], /) -> bool: ...
    def installEventFilter(self, guard: QObject, /) -> None: ...

class QTimer(QObject):
    interval: int
    def start(self) -> None: ...
    def stop(self) -> None: ...

class QByteArray:
    def __init__(self, content: bytes, /) -> None: ...

class QPixmap:
    def loadFromData(self, content: QByteArray, /) -> bool: ...

class QWidget(QObject):
    enabled: bool
    visible: bool
    styleSheet: str

class QLayout(QObject):
    def addWidget(self, widget: QWidget, /) -> None: ...

class QLabel(QWidget):
    text: str
    def setText(self, text: str, /) -> None: ...
    def setPixmap(self, pixmap: QPixmap, /) -> None: ...

class QPushButton(QWidget): ...

class QCheckBox(QWidget):
    checked: bool

class QLineEdit(QWidget):
    text: str
    placeholderText: str
    def setText(self, text: str, /) -> None: ...

class QComboBox(QWidget):
    count: int
    currentIndex: int
    currentData: str
    def addItem(self, text: str, data: str, /) -> None: ...
    def clear(self) -> None: ...
    def findData(self, data: str, /) -> int: ...
    def itemData(self, index: int, /) -> str: ...
    def itemText(self, index: int, /) -> str: ...

class QSlider(QWidget):
    minimum: int
    maximum: int
    value: int
    sliderDown: bool

class QProgressBar(QWidget):
    maximum: int
    value: int

class QFileDialog:
    @staticmethod
    def getExistingDirectory(parent: QWidget | None, title: str, /) -> str: ...
