"""Between MRML nodes, which are in RAS, and the engine's arrays, which are in LPS."""

from __future__ import annotations

from typing import Any

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from vtk.util import numpy_support

Node = Any
SCALAR_VOLUME = "vtkMRMLScalarVolumeNode"
FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def is_scalar_volume(node: object) -> bool:
    """Label maps and colour volumes derive from the scalar volume, so only the class name tells them apart."""
    return isinstance(node, slicer.vtkMRMLNode) and node.GetClassName() == SCALAR_VOLUME


def voxels_of(node: Node) -> np.ndarray:
    """A read-only view of an input's voxels, `[k, j, i]`."""
    if node is None:
        raise LsrError("There is no input volume. Load a CT and select it.")
    if not is_scalar_volume(node):
        raise LsrError(f"The input is a {type(node).__name__}, not a grey volume node. Select a CT volume.")
    image = node.GetImageData()
    if image is None or image.GetPointData().GetScalars() is None or not image.GetNumberOfPoints():
        raise LsrError("The input volume is empty. Select a CT volume.")
    if image.GetNumberOfScalarComponents() > 1:
        raise LsrError("The input has several values in each voxel, as a colour image has. Select a CT volume.")
    voxels = slicer.util.arrayFromVolume(node).view()
    voxels.flags.writeable = False
    return voxels


def ijk_to_ras(node: Node) -> np.ndarray:
    """From array indices to the volume's own RAS. A parent transform is left out: the rays follow the scanner."""
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    start = node.GetImageData().GetExtent()[::2]
    return slicer.util.arrayFromVTKMatrix(matrix) @ translation(start)


def affine_of(node: Node) -> np.ndarray:
    """The engine's `Volume.affine`."""
    return FLIP_RAS_LPS @ ijk_to_ras(node)


def translation(shift: Any) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, 3] = shift
    return matrix


def move_point(point: Any, source: Node, target: Node) -> np.ndarray:
    """A point of one node's RAS in another's, through any parent transforms. `None` stands for the world."""
    transform = vtk.vtkGeneralTransform()
    parents = (node.GetParentTransformNode() if node else None for node in (source, target))
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(*parents, transform)
    return np.array(transform.TransformPoint([float(value) for value in point[:3]]))


def fill_volume(node: Node, voxels: np.ndarray, to_ras: np.ndarray) -> None:
    """Give a volume a copy of these voxels. Its old image may be shared with another node, so it gets a new one."""
    image = vtk.vtkImageData()
    fill_image(image, voxels)
    node.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(to_ras))
    node.SetAndObserveImageData(image)


def add_scratch(class_name: str, name: str) -> Node:
    """A node for display alone: in no list and in no saved scene."""
    node = getattr(slicer, class_name)()
    node.SetName(name)
    node.SetHideFromEditors(True)
    node.SetSaveWithScene(False)
    slicer.mrmlScene.AddNode(node)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetSaveWithScene(False)
    return node


def in_scene(node: Node) -> bool:
    return node is not None and node.GetScene() is not None


def remove(node: Node) -> None:
    """Remove a node, if it is still there, with the display and storage nodes that served it."""
    if not in_scene(node):
        return
    helpers = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
    for each in (node, *helpers, node.GetStorageNode()):
        if in_scene(each):
            slicer.mrmlScene.RemoveNode(each)


def file_beside(node: Node, sibling: Node) -> int:
    """Put a node under its sibling's study or folder, and return its subject hierarchy item."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    sibling_item = hierarchy.GetItemByDataNode(sibling)
    parent = hierarchy.GetItemParent(sibling_item) if sibling_item else hierarchy.GetSceneItemID()
    if item := hierarchy.GetItemByDataNode(node):
        hierarchy.SetItemParent(item, parent)
        return item
    return hierarchy.CreateItem(parent, node)


def fill_image(image: vtk.vtkImageData, voxels: np.ndarray) -> None:
    components = voxels.shape[3] if voxels.ndim == 4 else 1
    image.SetDimensions(voxels.shape[2::-1])
    image.AllocateScalars(numpy_support.get_vtk_array_type(voxels.dtype), components)
    numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(voxels.shape)[:] = voxels
