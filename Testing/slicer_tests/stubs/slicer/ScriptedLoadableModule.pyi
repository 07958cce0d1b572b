import unittest

import qt
import slicer

class ScriptedLoadableModule:
    parent: slicer.qSlicerScriptedLoadableModule
    moduleName: str
    def __init__(self, parent: slicer.qSlicerScriptedLoadableModule) -> None: ...
    def resourcePath(self, filename: str) -> str: ...

class ScriptedLoadableModuleWidget:
    parent: slicer.qSlicerScriptedLoadableModuleWidget
    layout: qt.QLayout
    def resourcePath(self, filename: str) -> str: ...
    def setup(self) -> None: ...

class ScriptedLoadableModuleLogic:
    def getParameterNode(self) -> slicer.vtkMRMLScriptedModuleNode: ...

class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message: str) -> None: ...
