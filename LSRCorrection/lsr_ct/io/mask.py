"""Read a user's mask of the metal."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from ..volume.spacing import even_slices
from ..volume.volume import Volume
from .read import read_image


def read_mask(path: Path, scan: Volume) -> np.ndarray:
    """True where a label map is not zero, on the scan's voxels."""
    return place_mask(Volume.from_image(read_image(path, layers=True)), scan, f"The mask {path}")


def place_mask(stored: Volume, scan: Volume, name: str) -> np.ndarray:
    """The mask is placed by its own geometry, so it may be cropped or reoriented, as Slicer's `.seg.nrrd` files are."""
    if stored.voxels.dtype.kind not in "biuf" or not stored.voxels.min() >= 0:
        raise LsrError(f"{name} is no label map, which holds numbers from 0 up. Give 1 for metal and 0 elsewhere.")
    marked = stored.voxels.reshape(*stored.voxels.shape[:3], -1).max(-1) > 0
    if marked.shape == scan.voxels.shape and np.allclose(stored.affine, scan.affine, atol=1e-3):
        return marked
    if np.array_equal(stored.affine, np.eye(4)):
        raise LsrError(f"{name} does not say where it lies. Save it with the scan's geometry.")
    if even_slices(scan)[1]:
        raise LsrError(f"{name} is not on the grid of this unevenly spaced scan. Save it on exactly that grid.")
    grid = Volume(np.zeros(scan.voxels.shape, np.uint8), scan.affine)
    source = Volume(marked.astype(np.uint8), stored.affine).to_image()
    placed = sitk.GetArrayFromImage(sitk.Resample(source, grid.to_image(), sitk.Transform(), sitk.sitkNearestNeighbor))
    if marked.any() and not placed.any():
        raise LsrError(f"{name} marks only what lies outside the scan. Save it with the scan's geometry.")
    return placed > 0
