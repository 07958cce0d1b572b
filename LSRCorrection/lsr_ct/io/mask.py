"""Read a user's mask of the metal."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..errors import LsrError
from ..volume.spacing import even_slices, resample_labels
from ..volume.volume import Volume
from .read import read_volume_file, volume_ending


def read_mask(path: Path, scan: Volume, structure: str | None = None) -> np.ndarray:
    """True on the scan's voxels where a label map is not zero, or inside a structure of an RT Structure Set."""
    if not path.is_file():
        raise LsrError(f"There is no file {path} for the mask. Check the path.")
    if not volume_ending(path):
        from .dicom.structure_mask import read_structure

        return read_structure(path, structure, scan)
    if structure is not None:
        raise LsrError(f"The mask {path} is a label map, and only a structure set has names. Leave the name out.")
    return place_mask(read_volume_file(path, layers=True), scan, f"The mask {path}")


def place_mask(labels: Volume, scan: Volume, name: str) -> np.ndarray:
    """True where a label is not zero, on the scan's voxels.

    The labels are placed by their own geometry, so they may be cropped or reoriented, as Slicer's `.seg.nrrd` files
    are. `name` begins each message.
    """
    if labels.voxels.dtype.kind not in "biuf" or not labels.voxels.min() >= 0:
        raise LsrError(f"{name} is no label map, which holds numbers from 0 up. Give 1 for metal and 0 elsewhere.")
    marked = labels.voxels.reshape(*labels.voxels.shape[:3], -1).max(-1) > 0
    if marked.shape == scan.voxels.shape and np.allclose(labels.affine, scan.affine, atol=1e-3):
        return marked
    if np.array_equal(labels.affine, np.eye(4)):
        raise LsrError(f"{name} does not say where it lies. Save it with the scan's geometry.")
    if even_slices(scan)[1]:
        raise LsrError(f"{name} is not on the grid of this unevenly spaced scan. Save it on exactly that grid.")
    placed = resample_labels(Volume(marked.astype(np.uint8), labels.affine), scan)
    if marked.any() and not placed.any():
        raise LsrError(f"{name} marks only what lies outside the scan. Save it with the scan's geometry.")
    return placed > 0
