# CTK as PythonQt wraps it, as far as the extension uses it.
from qt import QObject, QSlider, QWidget

class ctkCollapsibleButton(QWidget):
    collapsed: bool

class ctkRangeSlider(QSlider):
    minimumValue: int
    maximumValue: int
    def setValues(self, low: int, high: int, /) -> None: ...

class ctkPathLineEdit(QWidget):
    Files: int
    Readable: int
    currentPath: str
    filters: int

class ctkDICOMDatabase(QObject):
    isOpen: bool
    def fileForInstance(self, uid: str, /) -> str: ...
