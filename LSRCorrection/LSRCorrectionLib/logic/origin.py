"""What a volume node does not hold itself: its scanner's fields, and what an earlier correction generated."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
from pathlib import Path

import lsr_ct
import numpy as np
import slicer
from lsr_ct.errors import LsrError
from lsr_ct.io.provenance import MAP_LABEL, StoredVolume, unpack_map
from lsr_ct.volume.volume import StatedFields, Volume, resample_labels
from slicer import vtkMRMLScalarVolumeNode

from . import nodes

INPUT_ROLE = "LSR.Input"
MAP_ATTRIBUTE = "LSR.GeneratedMap"
HEADER_BYTES = 2**16  # LSR's files name their map well within these
SAME_PLACE_VOXELS = 0.01


def volume_of(node: vtkMRMLScalarVolumeNode | None, role: str = "input") -> Volume:
    """The node as the engine takes it, with the fields that its DICOM header states. `role` names it in a refusal."""
    volume = Volume(nodes.voxels_of(node, role), nodes.affine_of(node))
    return dataclasses.replace(volume, fields=_stated_fields(volume, _first_slice(original_of(node))))


def marked_volume_of(node: vtkMRMLScalarVolumeNode | None, role: str = "input") -> Volume:
    """The same with an earlier run's map, for which the node's files may have to be read again."""
    volume = volume_of(node, role)
    return dataclasses.replace(volume, generated=_earlier_map(node, volume))


def original_of(node: vtkMRMLScalarVolumeNode) -> vtkMRMLScalarVolumeNode:
    """The volume from which one correction after another made this one, as far as they are still in the scene."""
    passed = [node]
    while (source := passed[-1].GetNodeReference(INPUT_ROLE)) and source not in passed:
        passed.append(source)
    return passed[-1]


def dicom_files(node: vtkMRMLScalarVolumeNode) -> list[str]:
    """The files of a volume that was loaded from the DICOM database; none unless the database still has them all."""
    database = getattr(slicer, "dicomDatabase", None)
    uids = (node.GetAttribute("DICOM.instanceUIDs") or "").split()
    files = [database.fileForInstance(uid) for uid in uids] if database and database.isOpen else []
    return files if all(files) else []


def _first_slice(node: vtkMRMLScalarVolumeNode) -> StoredVolume | None:
    with contextlib.suppress(LsrError, OSError):  # the voxels are loaded, so a file that has gone since is no obstacle
        if files := dicom_files(node):
            return lsr_ct.read(files[0])
    return None


def _stated_fields(volume: Volume, first: StoredVolume | None) -> StatedFields | None:
    """The header's fields, unless the volume has been moved or resampled since it was loaded."""
    if first is None or first.voxels.shape[1:] != volume.voxels.shape[1:]:
        return None
    in_plane = np.linalg.solve(volume.affine, first.affine)[:2, [0, 1, 3]]
    return first.fields if np.allclose(in_plane, np.eye(2, 3), atol=SAME_PLACE_VOXELS) else None


def _earlier_map(node: vtkMRMLScalarVolumeNode, volume: Volume) -> np.ndarray | None:
    if text := node.GetAttribute(MAP_ATTRIBUTE):
        return unpack_map(text.encode(), volume, Path(node.GetName()))
    first = _first_slice(node)
    if first is not None and "LSR" in str(first.frames[0].get("DerivationDescription")):
        files: list[str] | Path | None = dicom_files(node)
    else:
        files = _file_with_map(node)
    if not files or (stored := lsr_ct.read(files)).generated is None:
        return None
    if np.array_equal(stored.voxels, volume.voxels):  # it has at most been moved
        return stored.generated
    return resample_labels(Volume(stored.generated, stored.affine), volume)


def _file_with_map(node: vtkMRMLScalarVolumeNode) -> Path | None:
    """The file that the node was loaded from, if LSR wrote a map into its header."""
    storage = node.GetStorageNode()
    path = Path((storage and storage.GetFullNameFromFileName()) or "")
    with contextlib.suppress(OSError, EOFError), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        if MAP_LABEL in file.read(HEADER_BYTES):
            return path
    return None
