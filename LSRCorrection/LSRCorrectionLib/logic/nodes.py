"""Between MRML nodes, which are in RAS, and the engine's arrays, which are in LPS."""

from __future__ import annotations

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from numpy.typing import ArrayLike
from slicer import vtkMRMLDisplayableNode, vtkMRMLNode, vtkMRMLScalarVolumeNode
from vtk.util import numpy_support

SCALAR_VOLUME = "vtkMRMLScalarVolumeNode"
FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def is_scalar_volume(node: object) -> bool:
    """Label maps and colour volumes derive from the scalar volume, so only the class name tells them apart."""
    return isinstance(node, vtkMRMLNode) and node.GetClassName() == SCALAR_VOLUME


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
    start = node.GetImageData().GetExtent()[::2]
    return slicer.util.arrayFromVTKMatrix(matrix) @ translation(start)


def affine_of(node: vtkMRMLScalarVolumeNode) -> np.ndarray:
    """The engine's `Volume.affine`."""
    return FLIP_RAS_LPS @ ijk_to_ras(node)


def translation(shift: ArrayLike) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, 3] = shift
    return matrix


def move_point(point: np.ndarray, source: vtkMRMLNode | None, target: vtkMRMLNode | None) -> np.ndarray:
    """A point of one node's RAS in another's, through any parent transforms. `None` stands for the world."""
    transform = vtk.vtkGeneralTransform()
    parents = (node.GetParentTransformNode() if node else None for node in (source, target))
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(*parents, transform)
    return np.array(transform.TransformPoint([float(value) for value in point[:3]]))


def fill_volume(node: vtkMRMLScalarVolumeNode, voxels: np.ndarray, to_ras: np.ndarray) -> None:
    """Give a volume a copy of these voxels. Its old image may be shared with another node, so it gets a new one."""
    image = vtk.vtkImageData()
    fill_image(image, voxels)
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(to_ras))
    node.SetAndObserveImageData(image)


def add_scratch(class_name: str, name: str) -> vtkMRMLDisplayableNode:
    """A node for display alone: in no list and in no saved scene."""
    node = getattr(slicer, class_name)()
    node.SetName(name)
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetSaveWithScene(False)
    return node


def add_beside(volume: vtkMRMLScalarVolumeNode, class_name: str, suffix: str) -> vtkMRMLDisplayableNode:
    """A new node that is named after a volume, and moves and is filed with it."""
    node = slicer.mrmlScene.AddNewNodeByClass(class_name, free_name(f"{volume.GetName()} {suffix}"))
    node.CreateDefaultDisplayNodes()
    node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    file_beside(node, volume)
    return node


def free_name(name: str) -> str:
    """The name itself if no node has it. Slicer's unique names go on counting after their nodes are deleted."""
    return slicer.mrmlScene.GenerateUniqueName(name) if slicer.mrmlScene.GetFirstNodeByName(name) else name


def listed(class_name: str) -> list[vtkMRMLNode]:
    """The nodes of exactly this class that the user can see in Slicer's lists."""
    nodes = slicer.util.getNodesByClass(class_name)
    return [node for node in nodes if node.GetClassName() == class_name and not node.GetHideFromEditors()]


def in_scene(node: vtkMRMLNode | None) -> bool:
    return node is not None and node.GetScene() is not None


def remove(node: vtkMRMLDisplayableNode | None) -> None:
    """Remove a node, if it is still there, with the display and storage nodes that served it."""
    if node is None or not in_scene(node):
        return
    helpers = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
    for each in (node, *helpers, node.GetStorageNode()):
        if in_scene(each):
            slicer.mrmlScene.RemoveNode(each)


def file_beside(node: vtkMRMLNode, sibling: vtkMRMLNode) -> int:
    """Put a node under its sibling's study or folder, and return its subject hierarchy item."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    sibling_item = hierarchy.GetItemByDataNode(sibling)
    parent = hierarchy.GetItemParent(sibling_item) if sibling_item else hierarchy.GetSceneItemID()
    if item := hierarchy.GetItemByDataNode(node):
        hierarchy.SetItemParent(item, parent)
        return item
    return hierarchy.CreateItem(parent, node)


def fill_image(image: vtk.vtkImageData, voxels: np.ndarray) -> None:
    image.SetDimensions(voxels.shape[::-1])
    image.AllocateScalars(numpy_support.get_vtk_array_type(voxels.dtype), 1)
    numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(voxels.shape)[:] = voxels


def cropped(mask: np.ndarray, to_ras: np.ndarray, margin: int = 0) -> tuple[tuple[slice, ...], np.ndarray]:
    """The box around a mask that is not empty, wider by `margin` voxels where there is room, and its matrix to RAS."""
    spans = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    box = tuple(slice(max(span[0] - margin, 0), span[-1] + 1 + margin) for span in spans)
    return box, to_ras @ translation([part.start for part in box[::-1]])
