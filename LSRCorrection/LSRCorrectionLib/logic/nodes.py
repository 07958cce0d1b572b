"""Between MRML nodes, which are in RAS, and the engine's arrays, which are in LPS."""

from __future__ import annotations

from typing import Protocol, TypeVar

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.volume.volume import FLIP_RAS_LPS
from slicer import vtkMRMLDisplayableNode, vtkMRMLNode, vtkMRMLScalarVolumeNode, vtkMRMLTransformNode
from vtkmodules.util import numpy_support

Node = TypeVar("Node", bound=vtkMRMLNode)
Shown = TypeVar("Shown", bound=vtkMRMLDisplayableNode)
Display = TypeVar("Display", covariant=True)


class _Displayable(Protocol[Display]):
    def CreateDefaultDisplayNodes(self) -> None: ...
    def GetDisplayNode(self) -> Display | None: ...


def is_scalar_volume(node: object) -> bool:
    """Label maps and colour volumes derive from the scalar volume, so only the class name tells them apart."""
    return isinstance(node, vtkMRMLNode) and node.GetClassName() == vtkMRMLScalarVolumeNode.__name__


def voxels_of(node: vtkMRMLScalarVolumeNode | None, role: str = "input") -> np.ndarray:
    """A read-only view of a volume's voxels, `[k, j, i]`. `role` names the volume in a refusal."""
    if node is None:
        raise LsrError(f"There is no {role} volume. Load a CT and select it.")
    if not is_scalar_volume(node):
        raise LsrError(f"The {role} is a {type(node).__name__}, not a grey volume node. Select a CT volume.")
    image = node.GetImageData()
    if image is None or image.GetPointData().GetScalars() is None or not image.GetNumberOfPoints():
        raise LsrError(f"The {role} volume is empty. Select a CT volume.")
    if image.GetNumberOfScalarComponents() > 1:
        raise LsrError(f"The {role} has several values in each voxel, as a colour image has. Select a CT volume.")
    voxels = slicer.util.arrayFromVolume(node).view()
    voxels.flags.writeable = False
    return voxels


def ijk_to_ras(node: vtkMRMLScalarVolumeNode) -> np.ndarray:
    """From array indices to the volume's own RAS. A parent transform is left out: the rays follow the scanner."""
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    to_ras = slicer.util.arrayFromVTKMatrix(matrix)
    if image := node.GetImageData():
        to_ras[:, 3] = to_ras @ [*image.GetExtent()[::2], 1]
    return to_ras


def affine_of(node: vtkMRMLScalarVolumeNode) -> np.ndarray:
    """The engine's `Volume.affine`."""
    return FLIP_RAS_LPS @ ijk_to_ras(node)


def transform_between(
    source: vtkMRMLDisplayableNode | None, target: vtkMRMLDisplayableNode | None
) -> vtk.vtkGeneralTransform:
    """From one node's RAS to another's, through any parent transforms. `None` stands for the world."""
    transform = vtk.vtkGeneralTransform()
    start, end = (node.GetParentTransformNode() if node else None for node in (source, target))
    vtkMRMLTransformNode.GetTransformBetweenNodes(start, end, transform)
    return transform


def fill_image(image: vtk.vtkImageData, voxels: np.ndarray) -> None:
    image.SetDimensions(voxels.shape[::-1])
    image.AllocateScalars(numpy_support.get_vtk_array_type(voxels.dtype), 1)
    numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(voxels.shape)[:] = voxels


def fill_volume(node: vtkMRMLScalarVolumeNode, voxels: np.ndarray, to_ras: np.ndarray) -> None:
    """Give a volume a copy of these voxels. Its old image may be shared with another node, so it gets a new one."""
    image = vtk.vtkImageData()
    fill_image(image, voxels)
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(to_ras))
    node.SetAndObserveImageData(image)


def ensure_display(node: _Displayable[Display]) -> Display:
    """The display node of a node in the scene, which is made if there is none."""
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    assert display is not None
    return display


def window_of(volume: vtkMRMLScalarVolumeNode) -> tuple[float, float] | None:
    """Width and level in grey values, or `None` if the volume has never been shown."""
    display = volume.GetDisplayNode()
    return (display.GetWindow(), display.GetLevel()) if display else None


def set_window(volume: vtkMRMLScalarVolumeNode, width: float, level: float) -> None:
    display = ensure_display(volume)
    display.AutoWindowLevelOff()
    display.SetWindowLevel(width, level)


def copy_window(source: vtkMRMLScalarVolumeNode, target: vtkMRMLScalarVolumeNode) -> None:
    """Show two volumes alike; a window of its own would make a result look different where it is not."""
    display = ensure_display(target)
    if model := source.GetDisplayNode():
        set_window(target, model.GetWindow(), model.GetLevel())
        display.SetAndObserveColorNodeID(model.GetColorNodeID())
        display.SetInterpolate(model.GetInterpolate())


def add_scratch(node: Shown, name: str) -> Shown:
    """Add a new node for display alone: in no list and in no saved scene."""
    node.SetName(name)
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
    ensure_display(node).SetSaveWithScene(False)
    return node


def add_beside(volume: vtkMRMLScalarVolumeNode, kind: type[Shown], suffix: str) -> Shown:
    """Add a new node that is named after a volume, and moves and is filed with it."""
    node = slicer.mrmlScene.AddNewNodeByClass(kind.__name__, free_name(f"{volume.GetName()} {suffix}"))
    assert isinstance(node, kind)
    node.CreateDefaultDisplayNodes()
    place_beside(node, volume)
    return node


def place_beside(node: vtkMRMLDisplayableNode, sibling: vtkMRMLDisplayableNode) -> None:
    """Put a node under its sibling's parent transform, and under its study or folder."""
    node.SetAndObserveTransformNodeID(sibling.GetTransformNodeID())
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    sibling_item = hierarchy.GetItemByDataNode(sibling)
    parent = hierarchy.GetItemParent(sibling_item) if sibling_item else hierarchy.GetSceneItemID()
    if item := hierarchy.GetItemByDataNode(node):
        hierarchy.SetItemParent(item, parent)
    else:
        hierarchy.CreateItem(parent, node)


def free_name(name: str) -> str:
    """The name itself if no node has it. Slicer's unique names go on counting after their nodes are deleted."""
    return slicer.mrmlScene.GenerateUniqueName(name) if slicer.mrmlScene.GetFirstNodeByName(name) else name


def listed(kind: type[Node]) -> list[Node]:
    """The nodes of exactly this class that the user can see in Slicer's lists."""
    nodes = [node for node in slicer.util.getNodesByClass(kind.__name__) if isinstance(node, kind)]
    return [node for node in nodes if node.GetClassName() == kind.__name__ and not node.GetHideFromEditors()]


def referenced(node: vtkMRMLNode | None, role: str, kind: type[Node]) -> Node | None:
    """The node of that kind to which `node` refers in that role."""
    other = node.GetNodeReference(role) if node else None
    return other if isinstance(other, kind) else None


def release(volume: vtkMRMLScalarVolumeNode, role: str, kind: type[Node]) -> Node | None:
    """Drop a reference, and return the node that it held unless another volume, such as a clone, holds it too."""
    node = referenced(volume, role, kind)
    volume.SetNodeReferenceID(role, None)
    shared = any(other.GetNodeReference(role) is node for other in listed(vtkMRMLScalarVolumeNode))
    return None if shared else node


def if_in_scene(node: Node | None) -> Node | None:
    """The node, or `None` if it has been removed."""
    return node if node and node.GetScene() else None


def remove(node: vtkMRMLDisplayableNode | None) -> None:
    """Remove a node, if it is still there, with the display and storage nodes that served it."""
    if not (node := if_in_scene(node)):
        return
    displays = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
    for each in (node, *displays, node.GetStorageNode()):
        if each and each.GetScene():
            slicer.mrmlScene.RemoveNode(each)
