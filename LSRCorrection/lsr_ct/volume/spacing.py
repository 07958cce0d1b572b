"""Move voxels to another grid without interpolating them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from .volume import Volume

LONGEST_GAP_MM = 10.0


class GapError(LsrError):
    """The slices fit no even grid."""


def even_slices(volume: Volume) -> tuple[Volume, str | None]:
    """The same voxels on an even grid, and a note if the user should know of it.

    Every slice keeps its values and lands within half a step of its true place. Where the mean step is too coarse for
    that, the finest step is used, and a slice repeats to fill a wider gap.
    """
    if volume.slice_shifts is None:
        return volume, None
    count, step, step_mm = len(volume.voxels), volume.affine[:3, 2], volume.spacing[2]
    along = volume.slice_shifts @ step / step_mm**2
    sideways = np.linalg.norm(volume.slice_shifts - np.outer(along, step), axis=1).max()
    places = np.arange(count) + along
    gaps = np.diff(places)
    if sideways > volume.spacing[:2].min() or gaps.max() > max(LONGEST_GAP_MM / step_mm, 2.1 * np.median(gaps)):
        raise GapError(
            f"The slices do not form one block (gaps of up to {gaps.max() * step_mm:.3g} mm, {sideways:.2g} mm out of "
            "line), which only DICOM can store. Give a folder as the output."
        )
    uneven = f"The slices lie {gaps.min() * step_mm:.3g} to {gaps.max() * step_mm:.3g} mm apart"
    if (moved := abs(along).max()) <= 0.501:
        note = f"{uneven}; the file spaces them evenly, up to {moved * step_mm:.2g} mm from their true places."
        return replace(volume, slice_shifts=None), note if moved > 0.05 else None
    grid = np.linspace(0, count - 1, int(np.ceil((count - 1) / gaps.min() - 1e-3)) + 1)
    if grid.size > 20 * count:
        raise GapError(f"{uneven}, which only DICOM can store. Give a folder as the output.")
    nearest = np.searchsorted(places[:-1] + gaps / 2, grid)
    note = f"{uneven}; the file repeats slices to keep the scan in shape, {grid[1] * step_mm:.3g} mm apart."
    generated = None if volume.generated is None else volume.generated[nearest]
    affine = volume.affine @ np.diag([1, 1, grid[1], 1])
    return Volume(volume.voxels[nearest], affine, fields=volume.fields, generated=generated), note


def resample_labels(labels: Volume, grid: Volume) -> np.ndarray:
    """The nearest label (uint8) at each voxel of `grid`, and 0 where `labels` does not reach."""
    blank = Volume(np.zeros(grid.voxels.shape, np.uint8), grid.affine).to_image()
    return sitk.GetArrayFromImage(sitk.Resample(labels.to_image(), blank, sitk.Transform(), sitk.sitkNearestNeighbor))
