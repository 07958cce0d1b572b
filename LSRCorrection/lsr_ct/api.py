"""The corrections as functions of arrays and SimpleITK images."""

from __future__ import annotations

import dataclasses

import numpy as np
import SimpleITK as sitk

from .correction import correct
from .errors import LsrError
from .progress import Progress, silent
from .result import Result
from .settings import Settings
from .volume.volume import Volume

Scan = sitk.Image | np.ndarray | Volume
Spacing = tuple[float, float, float]


def correct_metal(
    scan: Scan,
    settings: Settings | None = None,
    *,
    spacing_mm: Spacing | None = None,
    mask: sitk.Image | np.ndarray | None = None,
    progress: Progress = silent,
) -> Result:
    """Remove metal artifacts.

    Args:
        scan: An image, or an array of axial slices `[slice, row, column]` with the patient's front in row 0.
        spacing_mm: For an array: the distances between columns, rows and slices.
        mask: The metal, on the scan's grid. Without it the metal is found by threshold.
    """
    chosen = dataclasses.replace(settings or Settings(), metal=True)
    return correct(_volume(scan, spacing_mm), chosen, mask=_marked(mask), progress=progress)


def correct_truncation(
    scan: Scan,
    settings: Settings | None = None,
    *,
    spacing_mm: Spacing | None = None,
    mask: sitk.Image | np.ndarray | None = None,
    progress: Progress = silent,
) -> Result:
    """Remove cupping and extend the field. With `settings.metal`, remove metal artifacts first. See `correct_metal`."""
    chosen = dataclasses.replace(settings or Settings(), truncation=True)
    return correct(_volume(scan, spacing_mm), chosen, mask=_marked(mask), progress=progress)


def _volume(scan: Scan, spacing_mm: Spacing | None) -> Volume:
    if isinstance(scan, np.ndarray):
        if spacing_mm is None or len(spacing_mm) != 3:
            raise LsrError("An array has no voxel size. Give spacing_mm as (column, row, slice).")
        return Volume.from_array(scan, spacing_mm)
    if spacing_mm is not None:
        raise LsrError("This scan carries its own voxel size. Leave spacing_mm out.")
    return scan if isinstance(scan, Volume) else Volume.from_image(scan)


def _marked(mask: sitk.Image | np.ndarray | None) -> np.ndarray | None:
    voxels = sitk.GetArrayFromImage(mask) if isinstance(mask, sitk.Image) else mask
    return voxels[None] if voxels is not None and voxels.ndim == 2 else voxels
