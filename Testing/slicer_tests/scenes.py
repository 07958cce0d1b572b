"""Scans in the scene, and ways to look at what became of them."""

import contextlib
import functools
import os
import time
from pathlib import Path

import file_samples
import numpy as np
import slicer
import vtk
from lsr_ct.volume.volume import Volume

FLIP = np.diag([-1.0, -1, 1, 1])


@functools.cache
def sample(truncation=False, metal=True):
    """Five slices; the middle three hold screws."""
    from lsr_ct.simulation.sample import make_sample

    volume = make_sample(size=160, truncation=truncation, metal=metal)
    affine = volume.affine.copy()
    affine[:3, 3] += 12, -30, 100
    return Volume(volume.voxels, affine)


def restored(volume, order, flips):
    """The same scan with its array axes reordered and reversed."""
    voxels, affine = volume.voxels.transpose(order), volume.affine[:, [2 - axis for axis in order[::-1]] + [3]]
    for axis in np.flatnonzero(flips):
        affine[:, 3] += affine[:, 2 - axis] * (voxels.shape[axis] - 1)
        affine[:, 2 - axis] *= -1
        voxels = np.flip(voxels, axis)
    return Volume(np.ascontiguousarray(voxels), affine)


def add(volume, name="CT"):
    node = slicer.util.addVolumeFromArray(volume.voxels, FLIP @ volume.affine, name)
    node.GetDisplayNode().AutoWindowLevelOff()
    node.GetDisplayNode().SetWindowLevel(600, 40)
    return node


def volume_of(node):
    matrix = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(matrix)
    return Volume(slicer.util.arrayFromVolume(node).copy(), FLIP @ slicer.util.arrayFromVTKMatrix(matrix))


def move(node, degrees=25):
    """Put a node under a turning and shifting transform."""
    motion = vtk.vtkTransform()
    motion.Translate(40, -15, 70)
    motion.RotateWXYZ(degrees, 1, 0.3, 0.2)
    parent = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    parent.SetMatrixTransformToParent(motion.GetMatrix())
    node.SetAndObserveTransformNodeID(parent.GetID())
    return slicer.util.arrayFromVTKMatrix(motion.GetMatrix())


@contextlib.contextmanager
def from_dicom(volume, folder, **attributes):
    """Write a volume as a series, import that into a DICOM database of its own, and yield the node that loads."""
    from DICOMLib import DICOMUtils

    positions = attributes.pop("positions", None)
    if positions is None:
        positions = volume.affine[:3, 3] + np.outer(np.arange(len(volume.voxels)), volume.affine[:3, 2])
    attributes["PixelSpacing"] = volume.spacing[1::-1].tolist()
    slices = file_samples.slices_of(volume.voxels, positions=np.round(positions, 4).tolist(), **attributes)
    with DICOMUtils.TemporaryDICOMDatabase(str(folder / "database")) as database:
        DICOMUtils.importDicom(str(file_samples.write_slices(slices, folder / "series")), database)
        yield slicer.mrmlScene.GetNodeByID(DICOMUtils.loadSeriesByUID([slices[0].SeriesInstanceUID])[0])


def paint(segmentation, name, volume, box):
    """Add a segment of the user's own."""
    mask = np.zeros(slicer.util.arrayFromVolume(volume).shape, np.uint8)
    mask[box] = 1
    segment_id = segmentation.GetSegmentation().AddEmptySegment("", name)
    slicer.util.updateSegmentBinaryLabelmapFromArray(mask, segmentation, segment_id, volume)
    return segment_id


def segment(segmentation, segment_id, reference):
    return slicer.util.arrayFromSegmentBinaryLabelmap(segmentation, segment_id, reference) > 0


def names():
    """Of the data in the scene, hidden or not."""
    kinds = ("vtkMRMLVolumeNode", "vtkMRMLSegmentationNode", "vtkMRMLModelNode")
    found = [node.GetName() for kind in kinds for node in slicer.util.getNodesByClass(kind)]
    return sorted(name for name in found if not name.endswith("Volume Slice"))


def workers(temporary):
    """The IDs of the live processes that serve a job in this folder: launcher first, then interpreter."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(temporary) in (process / "cmdline").read_bytes():
                found.append(int(process.name))
        except OSError:
            pass
    return sorted(found)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
