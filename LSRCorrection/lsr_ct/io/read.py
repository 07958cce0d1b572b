"""Read a scan or a mask in whatever format it has. Each format's library loads only when it is needed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import LsrError
from ..volume.volume import Volume, check_geometry, check_volume, plan_even_slices, resample_labels
from .folders import File, files_under, reading
from .itk_files import META_ENDINGS, NRRD_ENDINGS, read_itk
from .outputs import PathLike
from .provenance import StoredVolume

NIFTI_ENDINGS = (".nii", ".nii.gz")
TIFF_ENDINGS = (".tif", ".tiff")


def read_volume(
    path: PathLike | Sequence[PathLike],
    series: str | None = None,
    phase: int | None = None,
    spacing_mm: tuple[float, float, float] | None = None,
) -> StoredVolume:
    """Read NRRD, NIfTI, MetaImage, a TIFF stack, or DICOM from a folder, a zip archive, a file or a list of files.

    Args:
        series: The number or UID of a DICOM series.
        phase: Which of a series' phases, counted from 1.
        spacing_mm: For TIFF, the distances between columns, rows and slices.
    """
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(one) for one in path]
    if not paths:
        raise LsrError("The list of files is empty. Give the files of a series.")
    for one in paths:
        if not os.path.exists(one):
            raise LsrError(f"There is no file or folder {one}. Check the path.")
    first = paths[0]
    tiffs = _tiff_files(paths, spacing_mm is not None)
    one_file = len(paths) == 1 and first.is_file() and volume_ending(first)
    if (tiffs or one_file) and (series, phase) != (None, None):
        raise LsrError(f"{first} is one volume, with no series or phase to choose. Leave that choice out.")
    if spacing_mm is not None and not tiffs:
        raise LsrError(f"{first} is no TIFF stack, and only that takes a spacing. Leave it out.")
    with reading(first):
        if tiffs:
            from .tiff import read_tiff

            volume = read_tiff(tiffs, spacing_mm, first)
        elif one_file:
            volume = _read_volume_file(first)
        else:
            from .dicom.read import read_series

            volume = read_series(paths, series, phase)
    check_volume(volume)
    return volume


def _read_volume_file(path: Path, layers: bool = False) -> StoredVolume:
    """Read NRRD, NIfTI or MetaImage. `layers` allows several values in a voxel, as overlapping segments have."""
    if volume_ending(path) in NIFTI_ENDINGS:
        from .nifti import read_nifti

        return read_nifti(path)
    return read_itk(path, layers)


def volume_ending(path: PathLike) -> str | None:
    """The ending, in lower case, if it is that of a NRRD, NIfTI or MetaImage file."""
    name = Path(path).name.lower()
    return next((ending for ending in (*NRRD_ENDINGS, *NIFTI_ENDINGS, *META_ENDINGS) if name.endswith(ending)), None)


def _tiff_files(paths: Sequence[Path], asked_for: bool) -> list[Path]:
    """The TIFF files among the paths. Unless they are asked for, a few pictures beside a DICOM series do not count."""
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    tiffs = [file for file in files if file.suffix.lower() in TIFF_ENDINGS]
    if tiffs and not asked_for:
        from .dicom.series import survey

        return [] if survey(map(File, files)).series else tiffs
    return tiffs


def read_mask(path: Path, scan: Volume, structure: str | None = None) -> np.ndarray:
    """True on the scan's voxels where a label map is not zero, or inside a structure of an RT Structure Set."""
    if not path.is_file():
        raise LsrError(f"There is no file {path} for the mask. Check the path.")
    if not volume_ending(path):
        from .dicom.structures import read_structure

        return read_structure(path, structure, scan)
    if structure is not None:
        raise LsrError(f"The mask {path} is a label map, and only a structure set has names. Leave the name out.")
    with reading(path):
        labels = _read_volume_file(path, layers=True)
    return place_mask(labels, scan, f"The mask {path}")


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
    if plan_even_slices(scan)[1]:
        raise LsrError(f"{name} is not on the grid of this unevenly spaced scan. Save it on exactly that grid.")
    check_geometry(labels)
    placed = resample_labels(Volume(marked.astype(np.uint8), labels.affine), scan)
    if marked.any() and not placed.any():
        raise LsrError(f"{name} marks only what lies outside the scan. Save it with the scan's geometry.")
    return placed > 0
