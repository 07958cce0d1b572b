"""Put a finished result into the scene, and read it back."""

from __future__ import annotations

import numpy as np
import slicer
from lsr_ct.record import Record
from slicer import vtkMRMLNode, vtkMRMLScalarVolumeNode

from . import nodes, segments
from .origin import INPUT_ROLE, MAP_ATTRIBUTE
from .tasks import Mark

RECORD_ATTRIBUTE = "LSR.Record"
STATEMENT_ATTRIBUTE = "LSR.Generated"
REGION_ROLE = "LSR.GeneratedRegion"
IMPLANT_ROLE = "LSR.Implant"
OUTLINES = segments.GENERATED, segments.COPIED


def write_volume(
    source: vtkMRMLScalarVolumeNode, output: vtkMRMLScalarVolumeNode | None, voxels: np.ndarray, to_ras: np.ndarray
) -> vtkMRMLScalarVolumeNode:
    """Fill `output`, or a new volume if that is `None`, so that it stands beside `source` and looks like it."""
    scene = slicer.mrmlScene
    target = output or vtkMRMLScalarVolumeNode()
    nodes.fill_volume(target, voxels, to_ras)  # the one step that needs memory comes before the scene changes
    if output is None:
        target.SetName(nodes.free_name(f"{source.GetName()} LSR"))
        scene.AddNode(target)
    target.SetAndObserveTransformNodeID(source.GetTransformNodeID())
    target.SetVoxelValueQuantity(source.GetVoxelValueQuantity())
    target.SetVoxelValueUnits(source.GetVoxelValueUnits())
    target.CreateDefaultDisplayNodes()
    copy_window(source, target)
    nodes.file_beside(target, source)
    target.SetNodeReferenceID(INPUT_ROLE, source.GetID())
    return target


def write_account(output: vtkMRMLScalarVolumeNode, record: Record, statement: str, packed_map: str) -> None:
    """Say on the node, and to Slicer's own DICOM export, what was done. `statement` is on generated anatomy, if any."""
    output.SetAttribute(RECORD_ATTRIBUTE, " ".join(line.strip() for line in record.to_json().splitlines()))
    output.SetAttribute("LSR.Summary", f"{record.summary()} {statement}".strip())
    output.SetAttribute("LSR.Version", record.engine_version)
    output.SetAttribute("LSR.Device", record.device)
    output.SetAttribute(STATEMENT_ATTRIBUTE, statement or None)
    output.SetAttribute(MAP_ATTRIBUTE, packed_map or None)

    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(output)
    for name in output.GetAttributeNames():  # a reused or cloned volume brings another series' identity along
        if name.startswith("DICOM."):
            output.RemoveAttribute(name)
    for name in ("DICOM", "DICOMInstanceUID"):
        if hierarchy.GetItemUID(item, name):
            hierarchy.RemoveItemUID(item, name)
    for name in hierarchy.GetItemAttributeNames(item):
        if name.startswith("DICOM."):
            hierarchy.RemoveItemAttribute(item, name)
    hierarchy.SetItemAttribute(item, "DICOM.Modality", "CT")
    description = f"LSR processed{', anatomy generated' * bool(statement)}, not for diagnosis"
    hierarchy.SetItemAttribute(item, "DICOM.SeriesDescription", description)


def write_segments(output: vtkMRMLScalarVolumeNode, marks: np.ndarray) -> None:
    """Outline what was generated and copied, and add the implant, in place of an earlier run's.

    Args:
        marks: The `Mark` bits of each of the output's voxels.
    """
    for role in (REGION_ROLE, IMPLANT_ROLE):
        segments.withdraw(release(output, role))
    to_ras, region = nodes.ijk_to_ras(output), None
    for kind, mark in zip(OUTLINES, (Mark.GENERATED, Mark.COPIED), strict=True):
        if (mask := marks & mark.value != 0).any():
            region = region or segments.add_segmentation(output, "generated")
            segments.add_segment(region, kind, mask, to_ras)
            region.GetDisplayNode().SetSegmentVisibility2DFill(kind.name, False)
            region.GetDisplayNode().SetSegmentVisibility3D(kind.name, False)
            output.SetNodeReferenceID(REGION_ROLE, region.GetID())
    if (mask := marks & Mark.IMPLANT.value != 0).any():
        implant = segments.add_segmentation(output, "implant")
        segments.add_segment(implant, segments.IMPLANT, mask, to_ras)
        segments.set_visible(implant, (segments.IMPLANT,), False)  # it would cover what the user wants to see
        output.SetNodeReferenceID(IMPLANT_ROLE, implant.GetID())


def release(output: vtkMRMLScalarVolumeNode, role: str) -> vtkMRMLNode | None:
    """Drop a reference, and return the node that it held unless another volume, such as a clone, holds it too."""
    node = output.GetNodeReference(role)
    output.SetNodeReferenceID(role, None)
    shared = any(volume.GetNodeReference(role) is node for volume in nodes.listed(nodes.SCALAR_VOLUME))
    return None if shared else node


def record_of(output: vtkMRMLScalarVolumeNode | None) -> Record | None:
    text = output and output.GetAttribute(RECORD_ATTRIBUTE)
    return Record.from_json(text) if text else None


def implant_of(output: vtkMRMLScalarVolumeNode) -> np.ndarray | None:
    """The implant on the result's voxels, with any edits by the user."""
    segmentation = output.GetNodeReference(IMPLANT_ROLE)
    if segments.IMPLANT.name not in segments.segment_ids(segmentation):
        return None
    return segments.read_segment(segmentation, segments.IMPLANT.name, output)


def copy_window(source: vtkMRMLScalarVolumeNode, target: vtkMRMLScalarVolumeNode) -> None:
    """Show two volumes alike; a window of its own would make a result look different where it is not."""
    model, display = source.GetDisplayNode(), target.GetDisplayNode()
    if model and display:
        display.AutoWindowLevelOff()
        display.SetWindowLevel(model.GetWindow(), model.GetLevel())
        display.SetAndObserveColorNodeID(model.GetColorNodeID())
        display.SetInterpolate(model.GetInterpolate())
