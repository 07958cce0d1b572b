"""Masks as segments, and back."""

from __future__ import annotations

import numpy as np
import slicer
from lsr_ct.errors import LsrError

from . import nodes
from .nodes import Node

SEGMENTATION = "vtkMRMLSegmentationNode"


def add_segmentation(volume: Node, name: str) -> Node:
    """An empty segmentation that lies, moves and is filed with a volume."""
    segmentation = slicer.mrmlScene.AddNewNodeByClass(SEGMENTATION, slicer.mrmlScene.GenerateUniqueName(name))
    segmentation.CreateDefaultDisplayNodes()
    segmentation.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    nodes.file_beside(segmentation, volume)
    return segmentation


def write_segment(
    segmentation: Node, name: str, colour: tuple[float, float, float], mask: np.ndarray, to_ras: np.ndarray
) -> None:
    """Make `mask` the segmentation's only segment, whose name is also its ID."""
    image = slicer.vtkOrientedImageData()
    nodes.fill_image(image, mask.view(np.uint8))
    image.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(to_ras))
    segment = slicer.vtkSegment()
    segment.SetName(name)
    segment.SetColor(colour)
    segment.AddRepresentation(slicer.vtkSegmentationConverter.GetBinaryLabelmapRepresentationName(), image)
    segmentation.GetSegmentation().RemoveAllSegments()
    segmentation.GetSegmentation().AddSegment(segment, name)


def find_segment(segmentation: Node, segment_id: str) -> Node:
    segment = segmentation.GetSegmentation().GetSegment(segment_id) if segmentation and segment_id else None
    if segment is None:
        raise LsrError("No metal segment is selected. Select one, or find the metal by threshold.")
    return segment


def fingerprint(segmentation: Node, segment_id: str) -> tuple[object, ...]:
    """Changes when the segment is edited or moved."""
    if segmentation is None or (segment := segmentation.GetSegmentation().GetSegment(segment_id)) is None:
        return ()
    data = segment.GetRepresentation(segmentation.GetSegmentation().GetSourceRepresentationName())
    parent = segmentation.GetParentTransformNode()
    return segment, data and data.GetMTime(), parent and parent.GetTransformToWorldMTime()


def read_segment(segmentation: Node, segment_id: str, volume: Node) -> np.ndarray:
    """A segment on a volume's voxels, whatever the grids and the parent transforms of the two."""
    find_segment(segmentation, segment_id)
    try:
        mask = slicer.util.arrayFromSegmentBinaryLabelmap(segmentation, segment_id, volume) > 0
    except RuntimeError:  # Slicer's answer to a segment with nothing in it
        mask = np.zeros(0, bool)
    if not mask.any():
        raise LsrError("The metal segment is empty inside this volume. Paint it, or find the metal by threshold.")
    return mask
