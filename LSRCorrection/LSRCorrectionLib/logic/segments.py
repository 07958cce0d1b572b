"""Masks as segments, and back. A segment that LSR writes is tagged, so that the user's work is never taken for it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import slicer
import vtk
from lsr_ct.errors import LsrError
from lsr_ct.volume.volume import cropped
from slicer import vtkMRMLScalarVolumeNode, vtkMRMLSegmentationNode, vtkSegment
from vtkmodules.util import numpy_support

from . import job, nodes

LABELMAP = "Binary labelmap"
WRITTEN_TAG = "LSR.VoxelsWritten"


class Kind(NamedTuple):
    """A segment that LSR writes. Its name is also its ID."""

    name: str
    colour: tuple[float, float, float]


GENERATED = Kind(job.GENERATED_SEGMENT, (1.0, 0.75, 0.1))
COPIED = Kind(job.COPIED_SEGMENT, (0.2, 0.85, 0.85))
IMPLANT = Kind(job.IMPLANT_SEGMENT, (0.55, 0.65, 0.85))
HAND_MASK = Kind("Metal", (0.8, 0.4, 0.9))  # not the preview's red, which always shows what will be corrected
OUTLINES = GENERATED, COPIED


def add_segmentation(volume: vtkMRMLScalarVolumeNode, suffix: str) -> vtkMRMLSegmentationNode:
    segmentation = nodes.add_beside(volume, vtkMRMLSegmentationNode, suffix)
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    return segmentation


def add_segment(segmentation: vtkMRMLSegmentationNode, kind: Kind, mask: np.ndarray, to_ras: np.ndarray) -> None:
    """Add a boolean mask `[k, j, i]`, whose voxels `to_ras` places."""
    if mask.any():
        box, to_ras = cropped(mask, to_ras)
        mask = mask[box]
    image = slicer.vtkOrientedImageData()
    nodes.fill_image(image, mask.view(np.uint8))
    image.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(to_ras))
    segment = vtkSegment()
    segment.SetName(kind.name)
    segment.SetColor(kind.colour)
    segment.SetTag(WRITTEN_TAG, str(np.count_nonzero(mask)))
    segment.AddRepresentation(LABELMAP, image)
    segmentation.GetSegmentation().AddSegment(segment, kind.name)


def segment_ids(segmentation: vtkMRMLSegmentationNode | None) -> tuple[str, ...]:
    return tuple(segmentation.GetSegmentation().GetSegmentIDs()) if segmentation else ()


def set_visible(segmentation: vtkMRMLSegmentationNode | None, kinds: tuple[Kind, ...], visible: bool) -> None:
    """Show or hide LSR's segments, and leave alone whatever the user has drawn beside them."""
    if segmentation and (display := segmentation.GetDisplayNode()):
        for name in {kind.name for kind in kinds}.intersection(segment_ids(segmentation)):
            display.SetSegmentVisibility(name, visible)


def withdraw(segmentation: vtkMRMLSegmentationNode | None) -> None:
    """Remove the segments that are still as LSR wrote them, and the segmentation if it holds nothing else."""
    if segmentation is None:
        return
    content = segmentation.GetSegmentation()
    untouched = [name for name in segment_ids(segmentation) if _is_untouched(content.GetSegment(name), name)]
    if untouched and len(untouched) == content.GetNumberOfSegments():
        nodes.remove(segmentation)
    else:
        for name in untouched:
            segmentation.RemoveSegment(name)
    # Version 1 tagged nothing, so its outline may hold edits and is kept. Shown, it would pass for the new result's.
    if (outline := content.GetSegment(GENERATED.name)) and not outline.HasTag(WRITTEN_TAG):
        set_visible(segmentation, (GENERATED,), False)


def _is_untouched(segment: vtkSegment | None, segment_id: str) -> bool:
    """Judged by the count of voxels, which saving and loading keep while they change the labelmap's grid and values."""
    if segment is None or segment.GetName() != segment_id:
        return False
    image = segment.GetRepresentation(LABELMAP)
    if not isinstance(image, slicer.vtkOrientedImageData) or image.IsEmpty():
        return False
    labels = numpy_support.vtk_to_numpy(image.GetPointData().GetScalars())
    written = vtk.reference("")
    segment.GetTag(WRITTEN_TAG, written)
    return str(written) == str(np.count_nonzero(labels == segment.GetLabelValue()))


def fingerprint(segmentation: vtkMRMLSegmentationNode | None, segment_id: str) -> tuple[object, ...]:
    """Changes when the segment is edited or moved."""
    if segmentation is None or (segment := segmentation.GetSegmentation().GetSegment(segment_id)) is None:
        return ()
    data = segment.GetRepresentation(segmentation.GetSegmentation().GetSourceRepresentationName())
    parent = segmentation.GetParentTransformNode()
    return segment, data and data.GetMTime(), parent and parent.GetTransformToWorldMTime()


def read_segment(segmentation: vtkMRMLSegmentationNode, segment_id: str, volume: vtkMRMLScalarVolumeNode) -> np.ndarray:
    """A segment on a volume's voxels, whatever the grids and the parent transforms of the two."""
    try:
        return slicer.util.arrayFromSegmentBinaryLabelmap(segmentation, segment_id, volume) > 0
    except RuntimeError:  # Slicer's answer to a segment with nothing in it
        return np.zeros(nodes.voxels_of(volume).shape, bool)


def read_metal(
    segmentation: vtkMRMLSegmentationNode | None, segment_id: str, volume: vtkMRMLScalarVolumeNode
) -> np.ndarray:
    """The user's mask of the metal, which must mark something."""
    if segmentation is None or segment_id not in segment_ids(segmentation):
        raise LsrError("The metal segment is missing. Select another, or find the metal by threshold.")
    mask = read_segment(segmentation, segment_id, volume)
    if not mask.any():
        raise LsrError("The metal segment is empty inside this volume. Paint it, or find the metal by threshold.")
    return mask
