"""Assemble a series into a volume."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import LsrError
from ...volume.checks import check_memory, check_shape
from ...volume.hounsfield import DARKEST_AIR_HU
from ...volume.volume import StatedFields
from ..folders import files_under
from ..provenance import StoredVolume
from .frames import Frame
from .pixels import stored_values
from .privacy import quietly
from .series import choose_series, survey

SAME_PLACE_MM = 1e-3
BRIGHT_PADDING_HU = 3000
DARK_PADDING_HU = -2048


def read_series(paths: Sequence[Path], wanted: str | None) -> StoredVolume:
    """The volume in folders, a DICOMDIR's folder or files, with its slices in order along their normal."""
    paths = [path.parent if path.is_file() and path.name.upper() == "DICOMDIR" else path for path in paths]
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    series = choose_series(survey(files), paths[0], wanted)
    with quietly():
        frames = _one_grid(series.frames)
        check_shape(shape := (len(frames), *frames[0].shape))
        check_memory(2 * math.prod(shape))
        order, affine, shifts = _geometry(frames)
        frames = [frames[index] for index in order]
        fields = _fields(frames[len(frames) // 2])
        files = [frame.path for frame in frames]
        return StoredVolume(_voxels(frames), affine, shifts, fields, files=tuple(files), frames=tuple(frames))


def _fields(frame: Frame) -> StatedFields:
    """The circles that a slice states. A missing, zero or malformed one stays `None`."""

    def diameter(keyword: str) -> float | None:
        stated = frame.numbers(keyword)
        return float(stated[0]) if stated.size == 1 and stated[0] > 0 else None

    def centre(keyword: str) -> tuple[float, float] | None:
        stated = frame.numbers(keyword)
        return (float(stated[0]), float(stated[1])) if stated.size == 3 else None

    return StatedFields(
        reconstruction_diameter_mm=diameter("ReconstructionDiameter"),
        reconstruction_centre_mm=centre("ReconstructionTargetCenterPatient"),
        data_collection_diameter_mm=diameter("DataCollectionDiameter"),
        data_collection_centre_mm=centre("DataCollectionCenterPatient"),
    )


def _one_grid(frames: Sequence[Frame]) -> list[Frame]:
    """The slices, without the single picture at another angle that scanners add to show where they lie."""
    axes = np.array([frame.numbers("ImageOrientationPatient") for frame in frames])
    parallel = abs(axes - np.median(axes, axis=0)).max(axis=1) < 1e-3
    if (~parallel).sum() > min(2, parallel.sum() - 1):
        raise LsrError("The slices of this series are not parallel. Put one stack of slices in a folder of its own.")
    kept = [frame for frame, keep in zip(frames, parallel, strict=True) if keep]
    grids = np.array([[*frame.shape, *frame.numbers("PixelSpacing")] for frame in kept])
    if not np.allclose(grids, grids[0], rtol=1e-4):
        raise LsrError(
            "The slices of this series differ in matrix or pixel size. Put each part in a folder of its own."
        )
    return kept


def _geometry(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The slices' order, the affine from the first to the last, and how far each slice lies from it."""
    first = frames[0]
    right, down = first.numbers("ImageOrientationPatient").reshape(2, 3)
    normal = np.cross(right, down)
    positions = np.array([frame.numbers("ImagePositionPatient") for frame in frames])
    order = np.argsort(positions @ normal)
    positions = positions[order]
    if repeats := int((np.diff(positions @ normal) < SAME_PLACE_MM).sum()):
        raise LsrError(
            f"{repeats} of the {len(frames)} slices repeat another's position, as in 4D, perfusion or multi-phase CT. "
            "Put one phase in a folder of its own."
        )
    step = normal * (abs(float(first.get("SliceThickness", 1))) or 1)
    if len(frames) > 1:
        span = positions[-1] - positions[0]
        straight = normal * (span @ normal) / (normal @ normal)
        tilted = np.linalg.norm(span - straight) > 0.05  # More than the rounding of the positions explains.
        step = (span if tilted else straight) / (len(frames) - 1)
    row_mm, column_mm = first.numbers("PixelSpacing")
    affine = np.eye(4)
    affine[:3] = np.column_stack([right * column_mm, down * row_mm, step, positions[0]])
    shifts = positions - positions[0] - np.outer(np.arange(len(frames)), step)
    return order, affine, shifts if abs(shifts).max() > SAME_PLACE_MM else None


def _voxels(frames: Sequence[Frame]) -> np.ndarray:
    """Rescaled values: int16 if that holds them all, else int32 or float32."""
    voxels = np.empty((len(frames), *frames[0].shape), np.int16)
    fill = None
    by_file: dict[Path, list[tuple[int, Frame]]] = {}
    for place, frame in enumerate(frames):
        by_file.setdefault(frame.path, []).append((place, frame))
    for path, entries in by_file.items():
        stored = stored_values(path)
        for place, frame in entries:
            slope, intercept = frame.rescale
            values = stored[frame.index] * np.float32(slope) + np.float32(intercept)
            if (own := _padding(frame, stored[frame.index], values)) is not None:
                fill = fill or (own if own < DARKEST_AIR_HU else DARK_PADDING_HU)
                values[values == own] = fill
            for dtype in (voxels.dtype, np.int32, np.float32):
                if (values.astype(dtype) == values).all() or dtype is np.float32:
                    voxels = voxels.astype(dtype, copy=False)
                    break
            voxels[place] = values
    return voxels


def _padding(frame: Frame, stored: np.ndarray, values: np.ndarray) -> float | None:
    """The rescaled padding value, if the corner holds it and it is no value of air or tissue.

    The series gets one padding value whatever each slice's rescale, and a dark one, since a bright one reads as metal.
    """
    declared = frame.get("PixelPaddingValue")
    if not isinstance(declared, int) or (int(stored[0, 0]) - declared) % 2**16:  # Its sign is often declared wrongly.
        return None
    return None if DARKEST_AIR_HU <= values[0, 0] <= BRIGHT_PADDING_HU else float(values[0, 0])
