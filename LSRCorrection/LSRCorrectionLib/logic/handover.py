"""The hand-over between the scene and the engine: a node as the engine's volume, and a result as nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import slicer
from lsr_ct.errors import LsrError
from lsr_ct.io.provenance import StoredVolume, is_signed, unpack_map
from lsr_ct.io.read import read_volume, volume_ending
from lsr_ct.record import Record
from lsr_ct.volume.volume import StatedFields, Volume, resample_labels
from slicer import vtkMRMLScalarVolumeNode, vtkMRMLSegmentationNode

from . import nodes, segments

RECORD_ATTRIBUTE = "LSR.Record"
SUMMARY_ATTRIBUTE = "LSR.Summary"
STATEMENT_ATTRIBUTE = "LSR.Generated"
MAP_ATTRIBUTE = "LSR.GeneratedMap"
INPUT_ROLE = "LSR.Input"
REGION_ROLE = "LSR.GeneratedRegion"
IMPLANT_ROLE = "LSR.Implant"
SAME_PLACE_VOXELS = 0.01


def volume_of(node: vtkMRMLScalarVolumeNode, role: str = "input") -> Volume:
    """The node as the engine takes it, with the fields that its DICOM header states. `role` names it in a refusal."""
    volume = Volume(nodes.voxels_of(node, role), nodes.affine_of(node))
    return Volume(volume.voxels, volume.affine, fields=_stated_fields(volume, dicom_files(original_of(node))))


def marked_volume_of(node: vtkMRMLScalarVolumeNode, role: str = "input") -> StoredVolume:
    """The same with an earlier run's marks of generated anatomy, for which the node's files may be read again."""
    volume = volume_of(node, role)
    generated = None
    extended = False
    if node.GetAttribute(RECORD_ATTRIBUTE):  # It was filled here, whatever file it once came from.
        generated = unpack_map((node.GetAttribute(MAP_ATTRIBUTE) or "").encode(), volume, Path(node.GetName()))
        extended = bool(node.GetAttribute(STATEMENT_ATTRIBUTE))
    elif files := _files_by_lsr(node):
        stored = read_volume(files)
        generated = stored.generated
        extended = stored.extended
        if generated is not None and not np.array_equal(stored.voxels, volume.voxels):  # It was not just moved.
            generated = resample_labels(Volume(generated, stored.affine), volume)
    return StoredVolume(volume.voxels, volume.affine, fields=volume.fields, generated=generated, extended=extended)


def original_of(node: vtkMRMLScalarVolumeNode) -> vtkMRMLScalarVolumeNode:
    """The volume from which one correction after another made this one, as far as they are still in the scene."""
    passed = [node]
    while (source := nodes.referenced(passed[-1], INPUT_ROLE, vtkMRMLScalarVolumeNode)) and source not in passed:
        passed.append(source)
    return passed[-1]


def dicom_files(node: vtkMRMLScalarVolumeNode) -> list[str]:
    """The files of a volume that was loaded from the DICOM database; none unless the database still has them all."""
    database = slicer.dicomDatabase if hasattr(slicer, "dicomDatabase") else None
    uids = (node.GetAttribute("DICOM.instanceUIDs") or "").split()
    files = [database.fileForInstance(uid) for uid in uids] if database and database.isOpen else []
    return files if all(files) else []


def _stated_fields(volume: Volume, files: list[str]) -> StatedFields | None:
    """The fields of the first file's header, unless the volume has been moved or resampled since it was loaded."""
    try:
        first = read_volume(files[:1])
    except LsrError:  # The voxels are loaded, so it does not matter if there is no file, or it has gone since.
        return None
    in_plane = np.linalg.solve(volume.affine, first.affine)[:2, [0, 1, 3]]
    same_size = first.voxels.shape[1:] == volume.voxels.shape[1:]
    return first.fields if same_size and np.allclose(in_plane, np.eye(2, 3), atol=SAME_PLACE_VOXELS) else None


def _files_by_lsr(node: vtkMRMLScalarVolumeNode) -> list[str]:
    """The files that the node was loaded from, if LSR wrote them and they are still there."""
    files = dicom_files(node)
    if not files and (storage := node.GetStorageNode()):
        path = storage.GetFullNameFromFileName()
        if volume_ending(path):
            files = [path]
        elif path.lower().endswith(".dcm"):  # a series that was loaded without the database
            files = [path, *map(storage.GetFullNameFromNthFileName, range(storage.GetNumberOfFileNames()))]
    with contextlib.suppress(OSError, EOFError):
        if files and is_signed(Path(files[0])):
            return files
    return []


def write_volume(
    source: vtkMRMLScalarVolumeNode, output: vtkMRMLScalarVolumeNode | None, voxels: np.ndarray, to_ras: np.ndarray
) -> vtkMRMLScalarVolumeNode:
    """Fill `output`, or a new volume if that is `None`, so that it stands beside `source` and looks like it."""
    target = output or vtkMRMLScalarVolumeNode()
    nodes.fill_volume(target, voxels, to_ras)  # the one step that needs memory comes before the scene changes
    if output is None:
        target.SetName(nodes.free_name(f"{source.GetName()} LSR"))
        slicer.mrmlScene.AddNode(target)
    nodes.place_beside(target, source)
    target.SetVoxelValueQuantity(source.GetVoxelValueQuantity())
    target.SetVoxelValueUnits(source.GetVoxelValueUnits())
    target.SetNodeReferenceID(INPUT_ROLE, source.GetID())
    nodes.copy_window(source, target)
    return target


def write_account(output: vtkMRMLScalarVolumeNode, record: Record, statement: str, packed_map: str) -> None:
    """Say on the node, and to Slicer's own DICOM export, what was done. `statement` is on generated anatomy, if any."""
    output.SetAttribute(RECORD_ATTRIBUTE, " ".join(line.strip() for line in record.to_json().splitlines()))
    output.SetAttribute(SUMMARY_ATTRIBUTE, f"{record.summary()} {statement}".strip())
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


def write_segments(output: vtkMRMLScalarVolumeNode, masks: Mapping[str, Volume]) -> None:
    """Outline what was generated and copied, and add the implant, in place of an earlier run's.

    Args:
        masks: Those that are not empty, by their segments' names, each with its affine in the output's RAS.
    """
    for role in (REGION_ROLE, IMPLANT_ROLE):
        segments.withdraw(nodes.release(output, role, vtkMRMLSegmentationNode))
    if outlines := [kind for kind in segments.OUTLINES if kind.name in masks]:
        region = segments.add_segmentation(output, "generated")
        display = nodes.ensure_display(region)
        for kind in outlines:
            segments.add_segment(region, kind, masks[kind.name].voxels, masks[kind.name].affine)
            display.SetSegmentVisibility2DFill(kind.name, False)
            display.SetSegmentVisibility3D(kind.name, False)
        output.SetNodeReferenceID(REGION_ROLE, region.GetID())
    if mask := masks.get(segments.IMPLANT.name):
        implant = segments.add_segmentation(output, "implant")
        segments.add_segment(implant, segments.IMPLANT, mask.voxels, mask.affine)
        segments.set_visible(implant, (segments.IMPLANT,), False)  # it would cover what the user wants to see
        output.SetNodeReferenceID(IMPLANT_ROLE, implant.GetID())


def record_of(output: vtkMRMLScalarVolumeNode | None) -> Record | None:
    text = output.GetAttribute(RECORD_ATTRIBUTE) if output else None
    return Record.from_json(text) if text else None


def region_of(output: vtkMRMLScalarVolumeNode | None) -> vtkMRMLSegmentationNode | None:
    """The segmentation that holds a result's outlines."""
    return nodes.referenced(output, REGION_ROLE, vtkMRMLSegmentationNode)


def implant_of(output: vtkMRMLScalarVolumeNode) -> np.ndarray | None:
    """The implant on the result's voxels, with any edits by the user."""
    segmentation = nodes.referenced(output, IMPLANT_ROLE, vtkMRMLSegmentationNode)
    if segmentation is None or segments.IMPLANT.name not in segments.segment_ids(segmentation):
        return None
    return segments.read_segment(segmentation, segments.IMPLANT.name, output)
