"""Slice views as pictures, drawn by Slicer's own slice logic and displayable managers."""

import slicer
import vtk
from vtk.util import numpy_support

MANAGERS = ("vtkMRMLSegmentationsDisplayableManager2D", "vtkMRMLModelSliceDisplayableManager")


def view(name):
    return slicer.app.applicationLogic().GetSliceLogicByLayoutName(name)


def shown_views():
    return [node.GetLayoutName() for node in slicer.app.layoutManager().layoutLogic().GetViewNodes()]


def volume_pixels(name):
    """RGB `[row, column]` of the volume layers alone, which needs no OpenGL."""
    producer = view(name).GetImageDataConnection().GetProducer()
    producer.Update()
    return _rgb(producer.GetOutputDataObject(0))


def pixels(name):
    """The same with segments and models on top."""
    node = view(name).GetSliceNode()
    renderer, window, interactor = vtk.vtkRenderer(), vtk.vtkRenderWindow(), vtk.vtkRenderWindowInteractor()
    window.SetOffScreenRendering(True)
    window.SetSize(*node.GetDimensions()[:2])
    window.AddRenderer(renderer)
    interactor.SetRenderWindow(window)
    mapper, layers = vtk.vtkImageMapper(), vtk.vtkActor2D()
    mapper.SetInputConnection(view(name).GetImageDataConnection())
    mapper.SetColorWindow(255)
    mapper.SetColorLevel(127.5)
    layers.SetMapper(mapper)
    renderer.AddViewProp(layers)
    factory = slicer.vtkMRMLSliceViewDisplayableManagerFactory.GetInstance()
    factory.SetMRMLApplicationLogic(slicer.app.applicationLogic())
    for manager in MANAGERS:
        if not factory.IsDisplayableManagerRegistered(manager):
            factory.RegisterDisplayableManager(manager)
    group = factory.InstantiateDisplayableManagers(renderer)
    group.UnRegister(None)
    group.SetMRMLDisplayableNode(node)
    window.Render()
    grab = vtk.vtkWindowToImageFilter()
    grab.SetInput(window)
    grab.ReadFrontBufferOff()
    grab.Update()
    return _rgb(grab.GetOutput())


def _rgb(image):
    width, height, _ = image.GetDimensions()
    return numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(height, width, -1)[::-1, :, :3].copy()
