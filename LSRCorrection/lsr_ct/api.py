"""The Python interface: read a scan, correct it, and write the result."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk

from .device import retrying
from .errors import LsrError
from .io.outputs import PathLike
from .io.provenance import StoredVolume
from .io.read import place_mask, read_volume
from .io.write import Outputs
from .pipelines.volume import correct
from .record import Progress, Result, silent
from .settings import SINOGRAM_SIZE, Settings
from .volume.volume import Volume, check_memory, check_shape, check_volume

if TYPE_CHECKING:
    from .tomo.geometry import ConeGeometry, ScanGeometry

VolumeLike = sitk.Image | np.ndarray | Volume
Spacing = tuple[float, float, float]

_ONLY_FOR_METAL = ("threshold_hu",)
_ONLY_FOR_TRUNCATION = ("fov_mm", "size", "inside")
_ONLY_FOR_VOLUMES = ("fom_radius_mm", "fom_centre_mm", "inside", "slices", "air", "water")
_ONLY_FOR_RAYS = ("filter",)


def read(
    path: PathLike | Sequence[PathLike],
    *,
    series: str | int | None = None,
    phase: int | None = None,
    spacing_mm: Spacing | None = None,
) -> StoredVolume:
    """Read a scan as the `lsr` command does, with the map of what an earlier correction generated.

    Args:
        path: A volume file; DICOM in a folder, a zip archive, a file or a list of files; or a TIFF stack.
        series: The number or UID of a DICOM series, where there are several.
        phase: Which of a series' phases, counted from 1.
        spacing_mm: For a TIFF stack: the distances between columns, rows and slices.
    """
    for one in path if isinstance(path, list | tuple) else [path]:
        _require("path", one, str | os.PathLike, "a path, or a list of DICOM files")
    _require("series", series, str | Integral | None, "a series' number or UID")
    _require("phase", phase, Integral | None, "a phase's number")
    spacing = None if spacing_mm is None else _spacing(spacing_mm)
    return read_volume(path, None if series is None else str(series), phase, spacing)


def write(result: Result, path: PathLike, *, source: Volume | None = None, force: bool = False) -> None:
    """Write a corrected volume as the `lsr` command does. It appears complete or not at all.

    Args:
        path: A .nrrd, .nii, .nii.gz or .mha file, or a folder for DICOM.
        source: What `read` returned. DICOM needs it for the patient and the study, and its files are never replaced.
        force: Replace an existing file, or a folder that holds nothing but an earlier result.
    """
    _require("result", result, Result, "what a correction returned")
    _require("path", path, str | os.PathLike, "a path")
    _require("source", source, StoredVolume | None, "what lsr_ct.read returned")
    scan = source if isinstance(source, StoredVolume) else None
    outputs = Outputs(volume=path, force=force)
    outputs.check([], scan)
    outputs.write(result, scan)


def correct_metal(
    scan: VolumeLike,
    settings: Settings | None = None,
    *,
    spacing_mm: Spacing | None = None,
    mask: VolumeLike | None = None,
    progress: Progress = silent,
) -> Result:
    """Remove metal artifacts.

    Args:
        scan: An image, or an array of axial slices `[slice, row, column]` with the patient's front in row 0.
        spacing_mm: For an array: the distances between columns, rows and slices.
        mask: The metal, where it is not 0. An image is placed by its geometry; an array lies on the scan's grid.

    >>> water = np.zeros((1, 32, 32), np.int16)
    >>> correct_metal(water, Settings(air=-1000, water=0), spacing_mm=(1, 1, 2)).record.summary()
    'No metal was found at or above 2800 HU, so the volume is unchanged.'
    """
    return _correct_volume(scan, _settings(settings, metal=True), spacing_mm, mask, None, progress)


def correct_truncation(
    scan: VolumeLike,
    settings: Settings | None = None,
    *,
    spacing_mm: Spacing | None = None,
    mask: VolumeLike | None = None,
    reference: sitk.Image | Volume | None = None,
    progress: Progress = silent,
) -> Result:
    """Remove cupping and extend the field. With `settings.metal`, remove metal artifacts first.

    Args:
        scan, spacing_mm, mask: As for `correct_metal`.
        reference: An earlier, complete scan of the same patient, from which the field is extended.
    """
    return _correct_volume(scan, _settings(settings, truncation=True), spacing_mm, mask, reference, progress)


def correct_sinogram(
    sinogram: np.ndarray,
    geometry: ScanGeometry,
    settings: Settings | None = None,
    *,
    size: int | None = None,
    measured: np.ndarray | None = None,
    keep_sinogram: bool = False,
    progress: Progress = silent,
) -> Result:
    """Complete a parallel or fan sinogram, and reconstruct it in HU on `size` x `size` pixels over `settings.fov_mm`.

    Rays that a full scan would have had beyond the detector, or between and after the views, are completed too.

    Args:
        sinogram: `[slice, view, bin]` of line integrals.
        settings: With `metal`, the rays through metal are found and replaced.
        size: By default `settings.size`, or else 512.
        measured: True for the rays to keep; of the sinogram's shape, or one slice's.
        keep_sinogram: Return the completed sinogram as well.
    """
    from . import paper
    from .pipelines.sinogram import correct_sinogram
    from .tomo.geometry import ScanGeometry

    _require("geometry", geometry, ScanGeometry, "a ScanGeometry, or call correct_projections for a cone")
    chosen, size = _ray_settings(sinogram, settings, size, measured, progress)
    check_memory(2 * math.prod(sinogram.shape[:-2]) * size**2)
    return retrying(paper.correct_sinogram if chosen.as_published else correct_sinogram, chosen)(
        sinogram, geometry, chosen, size=size, measured=measured, keep_sinogram=keep_sinogram, progress=progress
    )


def correct_projections(
    projections: np.ndarray,
    geometry: ConeGeometry,
    settings: Settings | None = None,
    *,
    size: int | None = None,
    measured: np.ndarray | None = None,
    keep_sinogram: bool = False,
    progress: Progress = silent,
) -> Result:
    """Complete cone-beam projections `[row, view, bin]` and reconstruct them by FDK. See `correct_sinogram`.

    The slices cover what the detector sees at the axis, and the source's plane lies at z = 0. The projections may be
    mapped from a file, and large completed ones are mapped from a temporary file.
    """
    from .pipelines.cone import correct_projections
    from .tomo.geometry import ConeGeometry

    _require("geometry", geometry, ConeGeometry, "a ConeGeometry, or call correct_sinogram for a fan")
    chosen, size = _ray_settings(projections, settings, size, measured, progress)
    if chosen.as_published:
        raise LsrError(
            "The paper's recipe fits one slice to its own rays, and a cone's rays cross many slices. "
            "Choose the default recipe."
        )
    return retrying(correct_projections, chosen)(
        projections, geometry, chosen, size=size, measured=measured, keep_sinogram=keep_sinogram, progress=progress
    )


def _correct_volume(
    scan: VolumeLike,
    settings: Settings,
    spacing_mm: Spacing | None,
    mask: VolumeLike | None,
    reference: sitk.Image | Volume | None,
    progress: Progress,
) -> Result:
    _refuse_unused(settings, _ONLY_FOR_RAYS, "to a finished volume")
    if not settings.truncation:
        _refuse_unused(settings, _ONLY_FOR_TRUNCATION, "unless truncation is corrected")
    if mask is not None and not settings.metal:
        raise LsrError("A mask marks metal, but metal is not being corrected. Give Settings(metal=True).")
    if mask is not None and settings.threshold_hu is not None:
        raise LsrError("The mask and threshold_hu both say what is metal. Give one of them.")
    _require("progress", progress, Callable, "a function of (done, total)")
    _require("reference", reference, sitk.Image | Volume | None, "an image or a Volume, which knows its geometry")
    volume = _volume(scan, spacing_mm)
    marked = None if mask is None else _marked(mask, volume, placed=not isinstance(scan, np.ndarray))
    earlier = None if reference is None else _volume(reference, None)
    return retrying(correct, settings)(volume, settings, mask=marked, reference=earlier, progress=progress)


def _ray_settings(
    rays: np.ndarray, settings: Settings | None, size: int | None, measured: np.ndarray | None, progress: Progress
) -> tuple[Settings, int]:
    """The checked settings for measured rays, and the width of the result in pixels."""
    _require("sinogram", rays, np.ndarray, "a NumPy array")
    _require("measured", measured, np.ndarray | None, "a NumPy array")
    _require("size", size, Integral | None, "a whole number of pixels")
    _require("progress", progress, Callable, "a function of (done, total)")
    if rays.dtype.kind not in "iuf":
        raise LsrError(f"The sinogram holds {rays.dtype}. Give line integrals, -log(I / I0), as floats.")
    chosen = _settings(settings)
    _refuse_unused(chosen, _ONLY_FOR_VOLUMES, "to measured rays")
    sizes = {given for given in (size, chosen.size) if given is not None}
    if len(sizes) > 1:
        raise LsrError(f"size is {size} and settings.size is {chosen.size}. Give one of them.")
    return chosen, int(sizes.pop()) if sizes else SINOGRAM_SIZE


def _settings(settings: Settings | None, **task: Any) -> Settings:
    _require("settings", settings, Settings | None, "a Settings")
    chosen = dataclasses.replace(settings or Settings(), **task)
    if not chosen.metal:
        _refuse_unused(chosen, _ONLY_FOR_METAL, "without metal=True")
    return chosen


def _refuse_unused(settings: Settings, names: Sequence[str], where: str) -> None:
    for name in names:
        value = getattr(settings, name)
        stored_default = name == "fov_mm" and value == 500  # All settings of version 1 hold it, chosen or not.
        if value != getattr(Settings(), name) and not stored_default:
            raise LsrError(f"The setting {name} does not apply {where}. Leave it out.")


def _require(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise LsrError(f"The argument {name} is of type {type(value).__name__}. Give {wanted}.")


def _volume(scan: VolumeLike, spacing_mm: Spacing | None) -> Volume:
    _require("scan", scan, VolumeLike, "an array, a SimpleITK image, or what lsr_ct.read returned")
    if isinstance(scan, np.ndarray):
        check_shape(scan.shape if scan.ndim != 2 else (1, *scan.shape))
        volume = Volume.from_array(scan, _spacing(spacing_mm))
    elif spacing_mm is not None:
        raise LsrError("This scan carries its own voxel size. Leave spacing_mm out.")
    elif isinstance(scan, Volume):
        if not isinstance(scan.voxels, np.ndarray) or getattr(scan.affine, "shape", None) != (4, 4):
            raise LsrError("A Volume holds an array of voxels and a 4 x 4 array. Make it with Volume.from_array.")
        volume = scan
    else:
        volume = Volume.from_image(scan)
    check_volume(volume)
    return volume


def _spacing(spacing_mm: Any) -> Spacing:
    steps = list(spacing_mm) if np.iterable(spacing_mm) else []
    if len(steps) != 3 or not all(isinstance(step, Real) and float(step) > 0 for step in steps):
        raise LsrError("The voxel size is missing or wrong. Give spacing_mm as (column, row, slice), each above 0.")
    return float(steps[0]), float(steps[1]), float(steps[2])


def _marked(mask: VolumeLike, scan: Volume, placed: bool) -> np.ndarray:
    """The mask on the scan's voxels. `placed` is false for a scan that came without a place in the patient."""
    _require("mask", mask, VolumeLike, "an array, a SimpleITK image or a Volume")
    if isinstance(mask, sitk.Image):
        mask = Volume.from_image(mask)
    if isinstance(mask, Volume) and placed:
        return place_mask(mask, scan, "The mask")
    voxels = mask.voxels if isinstance(mask, Volume) else mask
    voxels = voxels[None] if voxels.ndim == 2 else voxels
    if voxels.shape != scan.voxels.shape:
        raise LsrError(f"The mask has the shape {voxels.shape}. Give it the scan's, {scan.voxels.shape}.")
    return place_mask(Volume(voxels, scan.affine), scan, "The mask")
