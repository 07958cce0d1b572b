"""Put a finished result into the scene."""

from __future__ import annotations

import numpy as np
import slicer
from lsr_ct.record import Record

from . import nodes, segments
from .nodes import Node

RECORD_ATTRIBUTE = "LSR.Record"
INPUT_ROLE = "LSR.Input"
REGION_ROLE = "LSR.GeneratedRegion"
REGION_COLOUR = (1.0, 0.75, 0.1)


def write_output(source: Node, output: Node, voxels: np.ndarray, to_ras: np.ndarray, record: Record) -> Node:
    """Fill `output`, or a new volume if that is `None`, so that it stands beside `source` and looks like it."""
    scene = slicer.mrmlScene
    target = output or slicer.vtkMRMLScalarVolumeNode()
    nodes.fill_volume(target, voxels, to_ras)  # the one step that needs memory comes before the scene changes
    if output is None:
        target.SetName(scene.GenerateUniqueName(f"{source.GetName()} LSR"))
        scene.AddNode(target)
    target.SetAndObserveTransformNodeID(source.GetTransformNodeID())
    target.SetVoxelValueQuantity(source.GetVoxelValueQuantity())
    target.SetVoxelValueUnits(source.GetVoxelValueUnits())
    target.CreateDefaultDisplayNodes()
    copy_window(source, target)
    _file_as_new_series(target, source)
    target.SetNodeReferenceID(INPUT_ROLE, source.GetID())
    target.SetAttribute(RECORD_ATTRIBUTE, " ".join(line.strip() for line in record.to_json().splitlines()))
    target.SetAttribute("LSR.Summary", record.summary())
    target.SetAttribute("LSR.Version", record.engine_version)
    target.SetAttribute("LSR.Device", record.device)
    return target


def write_region(output: Node, mask: np.ndarray | None, corner: list[int]) -> None:
    """Outline the generated region, whose first voxel is the output's voxel `corner`, in place of an earlier one."""
    nodes.remove(output.GetNodeReference(REGION_ROLE))
    if mask is None:
        return
    region = segments.add_segmentation(output, f"{output.GetName()} generated")
    to_ras = nodes.ijk_to_ras(output) @ nodes.translation(corner)
    segments.write_segment(region, "Generated", REGION_COLOUR, mask, to_ras)
    region.GetDisplayNode().SetVisibility2DFill(False)
    region.GetDisplayNode().SetVisibility3D(False)
    output.SetNodeReferenceID(REGION_ROLE, region.GetID())


def record_of(output: Node) -> Record | None:
    text = output.GetAttribute(RECORD_ATTRIBUTE)
    return Record.from_json(text) if text else None


def copy_window(source: Node, target: Node) -> None:
    """Show two volumes alike; a window of its own would make a result look different where it is not."""
    model, display = source.GetDisplayNode(), target.GetDisplayNode()
    if model and display:
        display.AutoWindowLevelOff()
        display.SetWindowLevel(model.GetWindow(), model.GetLevel())
        display.SetAndObserveColorNodeID(model.GetColorNodeID())
        display.SetInterpolate(model.GetInterpolate())


def _file_as_new_series(output: Node, source: Node) -> None:
    """File it under the source's study, without any DICOM identity that a reused or cloned volume brought along."""
    for name in output.GetAttributeNames():
        if name.startswith("DICOM."):
            output.RemoveAttribute(name)
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = nodes.file_beside(output, source)
    for name in ("DICOM", "DICOMInstanceUID"):
        if hierarchy.GetItemUID(item, name):
            hierarchy.SetItemUID(item, name, "")
    for name in hierarchy.GetItemAttributeNames(item):
        if name.startswith("DICOM."):
            hierarchy.RemoveItemAttribute(item, name)
    hierarchy.SetItemAttribute(item, "DICOM.Modality", "CT")
