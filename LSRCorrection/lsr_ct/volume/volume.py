"""Voxels together with their place in the patient: what makes them a volume, and how they move to another grid."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from ..errors import LsrError
from ..tomo.geometry import bounding_box

# A map of generated voxels holds the percentage of each voxel's rays that were generated, or `COPIED`.
MOSTLY_GENERATED = 50  # In a slice with metal, every voxel has a few generated rays.
WHOLLY_GENERATED = 100
COPIED = 200  # from an earlier scan of the patient

FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Slicer and NIfTI count in RAS. It is its own inverse.
MAX_SIDE = 16384
MAX_VOXELS = 2**35  # 2048 x 2048 x 8192
LONGEST_GAP_MM = 10.0  # A wider gap between slices is not filled with copies, unless it is one missing slice.
MOST_REPEATS = 20  # How many times its length a scan may grow when its slices are spaced evenly.


class GapError(LsrError):
    """The slices fit no even grid."""


@dataclass(frozen=True, kw_only=True)
class StatedFields:
    """The circles that a DICOM header states: the one reconstructed, and the one in which rays were measured.

    Centres are (left, posterior) in the patient's coordinates. `None` stands for what the header leaves out.
    """

    reconstruction_diameter_mm: float | None = None
    reconstruction_centre_mm: tuple[float, float] | None = None
    data_collection_diameter_mm: float | None = None
    data_collection_centre_mm: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan as it is stored.

    Attributes:
        voxels: Grey values, indexed `[k, j, i]`.
        affine: The 4 x 4 matrix from `(i, j, k, 1)` to the patient's LPS millimetres. A tilted gantry shears it.
        slice_shifts: For unevenly spaced slices, `[k, 3]`: how far each lies from where `affine` puts it, in LPS mm.
        fields: What the scanner's header says of its fields.
        generated: Laid out like `voxels`, the map of what an earlier correction generated. See `Result.generated`.
    """

    voxels: np.ndarray
    affine: np.ndarray
    slice_shifts: np.ndarray | None = None
    fields: StatedFields | None = None
    generated: np.ndarray | None = None

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels along i, j and k."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @classmethod
    def from_array(cls, voxels: np.ndarray, spacing_mm: tuple[float, float, float]) -> Volume:
        """Axial slices `[k, j, i]` with the patient's front in row 0, centred in x and y; spacing is (i, j, k)."""
        voxels = voxels[None] if voxels.ndim == 2 else voxels
        affine = np.diag([*spacing_mm, 1.0])
        affine[:2, 3] = -(np.array(voxels.shape[:0:-1][:2]) - 1) / 2 * spacing_mm[:2]
        return cls(voxels, affine)

    @classmethod
    def from_image(cls, image: sitk.Image) -> Volume:
        """A copy of a SimpleITK image. A 2D image becomes one slice."""
        check_shape((1,) * (3 - image.GetDimension()) + image.GetSize()[::-1])
        image = sitk.JoinSeries(image) if image.GetDimension() == 2 else image
        return cls(sitk.GetArrayFromImage(image), affine_of(image))

    def to_image(self) -> sitk.Image:
        """A copy as a SimpleITK image, which has no place for `slice_shifts`, `fields` or `generated`."""
        image = sitk.GetImageFromArray(self.voxels)
        image.SetSpacing(self.spacing.tolist())
        image.SetDirection((self.affine[:3, :3] / self.spacing).ravel().tolist())
        image.SetOrigin(self.affine[:3, 3].tolist())
        return image


def affine_of(image: sitk.Image | sitk.ImageFileReader) -> np.ndarray:
    """The `Volume.affine` of a 3D image, or of the file whose header a reader has read."""
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return affine


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a `[k, j, i]` shape that no scan has. A header gives it, so this runs before anything is allocated."""
    spelled = " x ".join(map(str, reversed(shape)))
    if len(shape) != 3:
        raise LsrError(
            f"The image has {len(shape)} dimensions ({spelled}), as a time series or a colour image has. "
            "Save one grey 3D volume and give that."
        )
    if min(shape) < 1 or sorted(shape)[1] < 2:
        raise LsrError(f"The image is empty ({spelled} voxels). Export the scan again.")
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise LsrError(
            f"The image has {spelled} voxels; the limits are {MAX_SIDE} along a side and 2048 x 2048 x 8192 in all. "
            "Crop it or split it along the scan axis."
        )


def check_volume(volume: Volume) -> None:
    """Refuse anything but one finite grey value for each voxel of a real 3D grid."""
    voxels = volume.voxels
    check_shape(voxels.shape)
    if voxels.dtype.kind not in "iuf":
        raise LsrError(f"The voxels are of type {voxels.dtype}, not grey values. Give a CT volume.")
    if voxels.dtype.kind == "f" and not (np.isfinite(voxels.min()) and np.isfinite(voxels.max())):
        raise LsrError("The volume holds NaN or infinite values. Replace them, with -1000 where they stand for air.")
    check_geometry(volume)


def check_geometry(volume: Volume) -> None:
    steps = volume.affine[:3, :3]
    if not np.isfinite(volume.affine).all() or abs(np.linalg.det(steps)) <= 1e-3 * volume.spacing.prod():
        raise LsrError("The volume's spacing is zero or its axes coincide. Correct its geometry and save it again.")


def check_memory(stored_bytes: int) -> None:
    """Refuse a volume that cannot be held twice, as input and as result. Windows fails the allocation itself."""
    if sys.platform == "win32":
        return
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 2 * stored_bytes > total:
        raise LsrError(
            f"The volume needs at least {2 * stored_bytes / 2**30:.0f} GiB of memory and this computer has "
            f"{total / 2**30:.0f}. Split it along the scan axis."
        )


def plan_even_slices(volume: Volume) -> tuple[np.ndarray, str | None]:
    """Which slice stands at each place of an even grid, and a note if the user should know of it.

    Every slice lands within half a step of its true place. Where the mean step is too coarse for that, the finest step
    is used, and a slice repeats to fill a wider gap. Raises `GapError` if the slices do not form one block.
    """
    indices = np.arange(len(volume.voxels))
    if volume.slice_shifts is None:
        return indices, None
    step = volume.affine[:3, 2]
    step_mm = volume.spacing[2]
    along = volume.slice_shifts @ step / step_mm**2  # in steps, as are the places and the gaps
    sideways_mm = np.linalg.norm(volume.slice_shifts - np.outer(along, step), axis=1).max()
    places = indices + along
    gaps = np.diff(places)
    if sideways_mm > volume.spacing[:2].min() or gaps.max() > max(LONGEST_GAP_MM / step_mm, 2.1 * np.median(gaps)):
        raise GapError(
            f"The slices do not form one block (gaps of up to {gaps.max() * step_mm:.3g} mm, {sideways_mm:.2g} mm out "
            "of line), which only DICOM can store. Give a folder as the output."
        )
    uneven = f"The slices lie {gaps.min() * step_mm:.3g} to {gaps.max() * step_mm:.3g} mm apart"
    moved = abs(along).max()
    if moved <= 0.501:
        note = f"{uneven}; the file spaces them evenly, up to {moved * step_mm:.2g} mm from their true places."
        return indices, note if moved > 0.05 else None
    count = math.ceil(indices[-1] / gaps.min() - 1e-3) + 1
    if count > MOST_REPEATS * len(indices):
        raise GapError(f"{uneven}, which only DICOM can store. Give a folder as the output.")
    grid = np.linspace(0, indices[-1], count)
    note = f"{uneven}; the file repeats slices to keep the scan in shape, {grid[1] * step_mm:.3g} mm apart."
    return np.searchsorted(places[:-1] + gaps / 2, grid), note


def even_slices(volume: Volume) -> Volume:
    """The same voxels, with no value interpolated, on the grid of `plan_even_slices`."""
    sources, _note = plan_even_slices(volume)
    if len(sources) == len(volume.voxels):
        return replace(volume, slice_shifts=None)
    step = (len(volume.voxels) - 1) / (len(sources) - 1)
    generated = None if volume.generated is None else volume.generated[sources]
    return Volume(volume.voxels[sources], volume.affine @ np.diag([1, 1, step, 1]), None, volume.fields, generated)


def cropped(mask: np.ndarray, affine: np.ndarray, margin: int = 0) -> tuple[tuple[slice, ...], np.ndarray]:
    """The box around a mask `[k, j, i]` that is not empty, with `margin` voxels where they fit, and its affine."""
    box = bounding_box(mask, margin)
    return box, shifted(affine, [part.start for part in box[::-1]])


def shifted(affine: np.ndarray, first: ArrayLike) -> np.ndarray:
    """The affine of the same grid, begun at the voxel `first`, which is (i, j, k)."""
    moved = affine.astype(float)
    moved[:3, 3] += affine[:3, :3] @ first
    return moved


def resample_labels(labels: Volume, grid: Volume) -> np.ndarray:
    """The nearest label (uint8) at each voxel of `grid`, and 0 where `labels` does not reach."""
    blank = Volume(np.zeros(grid.voxels.shape, np.uint8), grid.affine).to_image()
    return sitk.GetArrayFromImage(sitk.Resample(labels.to_image(), blank, sitk.Transform(), sitk.sitkNearestNeighbor))
