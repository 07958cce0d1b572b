"""A scene with its logics, and the base classes of a scripted module. No Qt: this is all that the console may need."""

import importlib.machinery
import importlib.util
import sys
import types
import unittest
from pathlib import Path

import slicer
import vtk

LOGICS = {
    "Colors": slicer.vtkMRMLColorLogic,
    "Volumes": slicer.vtkSlicerVolumesLogic,
    "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic,
    "Cameras": slicer.vtkSlicerCamerasModuleLogic,
}


def provide(name, **contents):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents)
    if name.startswith("slicer."):
        setattr(slicer, name.removeprefix("slicer."), module)
    return module


def new_scene(temporary):
    """Set `slicer.mrmlScene` and `slicer.modules`. The returned application logic must be kept alive."""
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    cache, io = slicer.vtkCacheManager(), slicer.vtkDataIOManager()
    cache.SetRemoteCacheDirectory(str(Path(temporary) / "cache"))
    io.SetCacheManager(cache)
    scene.SetCacheManager(cache)
    scene.SetDataIOManager(io)
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
    application = slicer.vtkSlicerApplicationLogic()
    application.SetMRMLScene(scene)
    application.SetTemporaryPath(str(temporary))
    application.SetSliceLogics(vtk.vtkCollection())
    slicer.modules = types.SimpleNamespace()
    for name, kind in LOGICS.items():
        logic = kind()
        logic.SetMRMLApplicationLogic(application)
        logic.SetMRMLScene(scene)
        application.SetModuleLogic(name, logic)
        setattr(slicer.modules, name.lower(), types.SimpleNamespace(logic=lambda logic=logic: logic))
    return application


def add_module_folder(folder):
    """Make `import LSRCorrection` work as it does in Slicer, which appends the folder to the path."""
    ScriptedLoadableModuleWidget.folder = folder
    provide("slicer.i18n", tr=lambda text: text, translate=lambda context, text: text)
    bases = (
        ScriptedLoadableModule,
        ScriptedLoadableModuleWidget,
        ScriptedLoadableModuleLogic,
        ScriptedLoadableModuleTest,
    )
    provide("slicer.ScriptedLoadableModule", **{base.__name__: base for base in bases})
    sys.path.append(str(folder))
    for name in ("LSRCorrection", "LSRCorrectionLib"):  # an editable install of the engine exposes the checkout's too
        spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent, self.moduleName = parent, type(self).__name__

    def resourcePath(self, filename):
        return str(Path(self.parent.path).parent / "Resources" / filename)


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.moduleName = type(self).__name__.removesuffix("Widget")
        self.parent, self.layout = parent, parent.layout()

    def resourcePath(self, filename):
        return str(self.folder / "Resources" / filename)

    def setup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self, parent=None):
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if node is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node = slicer.mrmlScene.AddNode(node)
        node.SetAttribute("ModuleName", self.moduleName)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message):
        print(message)
