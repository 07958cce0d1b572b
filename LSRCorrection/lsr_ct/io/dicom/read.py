"""Decode the slices of a series, and assemble them into a volume."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, uid

from ...errors import LsrError
from ...volume.hounsfield import DARKEST_AIR_HU
from ...volume.volume import StatedFields, check_memory, check_shape
from ..folders import File, opened
from ..itk_files import unicode_paths
from ..provenance import GENERATED, StoredVolume, decompress_map
from .attributes import save
from .frames import Frame, parsing, quietly
from .series import SAME_PLACE_MM, choose_phase, choose_series, survey

BRIGHT_PADDING_HU = 3000
DARK_PADDING_HU = -2048
PARALLEL = 1e-3  # Direction cosines that differ by less are rounding: 0.06 degrees, or 0.5 mm across a slice.
ROUNDING_MM = 0.05  # How far the rounding of their positions may put slices out of line.
CROSSWISE_DEG = 45.0
MAP_GROUP = 0x0071  # the private block that holds the map of generated voxels
MAP_CREATOR = "LSR GENERATED MAP 1"
MAP_ELEMENT = 0x01
PIXEL_KEYWORDS = (
    *("SamplesPerPixel", "Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def read_series(paths: Sequence[Path], wanted: str | None, phase: int | None) -> StoredVolume:
    """The volume in folders, archives, files or a DICOMDIR's folder, with its slices in order along their normal."""
    paths = [path.parent if path.is_file() and path.name.upper() == "DICOMDIR" else path for path in paths]
    with opened(paths) as files, quietly():
        found = survey(files)
        series = choose_series(found, paths[0], wanted)
        parallel = parallel_slices(series.frames)
        passed_over = len(parallel) < len(series.frames)
        frames = choose_phase(parallel, phase)
        _check_slices(frames)
        shape = len(frames), *frames[0].shape
        check_shape(shape)
        check_memory(2 * math.prod(shape))
        order, affine, shifts = _geometry(frames)
        frames = [frames[index] for index in order]
        return StoredVolume(
            _voxels(frames),
            affine,
            shifts,
            fields=_fields(frames[len(frames) // 2]),
            generated=_generated(frames, found.maps),
            files=tuple(dict.fromkeys([*paths, *(frame.file.on_disk for frame in series.frames)])),
            frames=tuple(frames),
            extended=any(GENERATED in str(frame.get("DerivationDescription")) for frame in frames),
            notes=("A picture that lies across the slices of the series was passed over.",) if passed_over else (),
        )


def parallel_slices(frames: Sequence[Frame]) -> list[Frame]:
    """The slices, without the picture or two at right angles that scanners add to show where they lie."""
    for frame in frames:
        if keyword := frame.lacks:
            which = "This series has" if all(other.lacks for other in frames) else f"The slice {frame.path} has"
            raise LsrError(f"{which} no valid {keyword}, so its place or size is unknown. Export the series again.")
    axes = np.array([frame.directions.ravel() for frame in frames])
    usual = int(abs(axes - np.median(axes, axis=0)).max(axis=1).argmin())
    parallel = abs(axes - axes[usual]).max(axis=1) < PARALLEL
    others = [frame for frame, keep in zip(frames, parallel, strict=True) if not keep]
    if len(others) > min(2, parallel.sum() - 1):
        raise LsrError("The slices of this series are not parallel. Put one stack of slices in a folder of its own.")
    for frame in others:
        if (angle := _angle_deg(frame, frames[usual])) <= CROSSWISE_DEG:
            how = f"lies {angle:.2g} degrees off" if angle > 0.05 else "is turned or mirrored against"
            raise LsrError(f"The slice {frame.path} {how} the others. Export the series again.")
    return [frame for frame, keep in zip(frames, parallel, strict=True) if keep]


def _angle_deg(first: Frame, second: Frame) -> float:
    """Between two slices' planes."""
    return math.degrees(math.asin(min(float(np.linalg.norm(np.cross(first.normal, second.normal))), 1)))


def _check_slices(frames: Sequence[Frame]) -> None:
    """Refuse slices whose values are not attenuation or not known, or that differ in their grid."""
    rescale = [key for key in ("RescaleSlope", "RescaleIntercept") if any(frame.states(key) for frame in frames)]
    for frame in frames:
        if quantity := frame.quantity:
            raise LsrError(
                f"This series is a map of another quantity than attenuation ({quantity}). Give the CT itself."
            )
        if frame.get("ModalityLUTSequence"):
            raise LsrError("This series maps its values through a table, which is not read. Export it as plain CT.")
        for keyword in rescale:
            if frame.numbers(keyword).size != 1:
                raise LsrError(f"The slice {frame.path} has no valid {keyword}. Export the series again.")
        described = len(frame.header.PerFrameFunctionalGroupsSequence) if frame.groups else 1
        if (frame.number("NumberOfFrames", 1) or 1) != described:
            raise LsrError(f"{frame.path} does not give a position for each of its frames. Export single slices.")
    if len({str(frame.get("PatientID")) for frame in frames if frame.get("PatientID")}) > 1:
        raise LsrError("This series has slices of more than one patient. Put each patient in a folder of their own.")
    grids = np.array([[*frame.shape, *frame.numbers("PixelSpacing")] for frame in frames])
    if not np.allclose(grids, grids[0], rtol=1e-4):
        raise LsrError(
            "The slices of this series differ in matrix or pixel size. Put each part in a folder of its own."
        )


def _generated(frames: Sequence[Frame], maps: Sequence[Frame]) -> np.ndarray | None:
    """The map of an earlier run, from each slice's private block or from the series that release 0.1 wrote for it."""
    generated = None
    old_maps = {frame.path: frame for frame in maps}
    for place, frame in enumerate(frames):
        try:
            packed = frame.header.get_private_item(MAP_GROUP, MAP_ELEMENT, MAP_CREATOR).value
            shares = decompress_map(packed, frame.shape)
        except (KeyError, ValueError, TypeError):  # Another program may have resampled the slice, and kept the block.
            beside = old_maps.get(frame.path.parent / "generated" / frame.path.name)
            if not beside or beside.shape != frame.shape:
                continue
            shares = _stored_values(beside.file)[0]
        if generated is None:
            generated = np.zeros((len(frames), *frame.shape), np.uint8)
        generated[place] = shares
    return generated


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


def _geometry(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The slices' order, the affine from the first to the last, and how far each slice lies from it."""
    first = frames[0]
    right, down = first.directions
    normal = first.normal
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal)
    positions = positions[order]
    step = normal * (abs(first.number("SliceThickness", 1)) or 1)
    if len(frames) > 1:
        span = positions[-1] - positions[0]
        straight = normal * (span @ normal) / (normal @ normal)
        tilted = np.linalg.norm(span - straight) > ROUNDING_MM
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
    by_file: dict[File, list[tuple[int, Frame]]] = {}
    for place, frame in enumerate(frames):
        by_file.setdefault(frame.file, []).append((place, frame))
    for file, entries in by_file.items():
        stored = _stored_values(file)
        for place, frame in entries:
            slope, intercept = frame.rescale
            values = stored[frame.index] * np.float32(slope) + np.float32(intercept)
            padding = _padding(frame, stored[frame.index], values)
            if padding is not None:
                darkest = float(values[padding].min())
                fill = fill or (darkest if darkest < DARKEST_AIR_HU else DARK_PADDING_HU)
                values[padding] = fill
            voxels[place] = values
            if voxels.dtype.kind == "i" and not np.array_equal(voxels[place], values):
                voxels = voxels.astype(np.int32 if np.array_equal(values.astype(np.int32), values) else np.float32)
                voxels[place] = values
    return voxels


def _padding(frame: Frame, stored: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """Where a slice holds the padding that it declares: a value, or a range up to `PixelPaddingRangeLimit`.

    The series gets one padding value whatever each slice's rescale, and a dark one, since a bright one reads as metal.
    Values of air or tissue are never padding, and none is unless it reaches a corner.
    """
    declared = frame.get("PixelPaddingValue")
    limit = frame.get("PixelPaddingRangeLimit", declared)
    if not (isinstance(declared, int) and isinstance(limit, int)):
        return None
    ends = (np.array([declared, limit]) % 2**16).astype(np.uint16)  # Their sign is often declared wrongly.
    low, high = np.sort(ends.view(np.int16) if stored.dtype.kind == "i" else ends)
    padding = (stored >= low) & (stored <= high) & ((values < DARKEST_AIR_HU) | (values > BRIGHT_PADDING_HU))
    return padding if padding[:: len(padding) - 1 or 1, [0, -1]].any() else None


def _stored_values(file: File) -> np.ndarray:
    """`[frame, row, column]`, before any rescale."""
    with parsing(file.path):
        with file.open() as content:
            dataset = pydicom.dcmread(content, force=True)  # type: ignore[arg-type]
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
        by_gdcm = syntax.is_compressed and syntax != uid.RLELossless
        values = _decode_with_gdcm(dataset, file.path) if by_gdcm else dataset.pixel_array
        values = values.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
        spare = values.dtype.itemsize * 8 - dataset.BitsStored  # Those bits may hold overlays, or lack the sign.
        return (values << spare) >> spare if spare else values


def _decode_with_gdcm(dataset: Dataset, path: Path) -> np.ndarray:
    """GDCM reads only files, and rescales all frames alike. So it gets a copy with the pixels and nothing else."""
    bare = Dataset()
    for keyword in PIXEL_KEYWORDS:
        if keyword in dataset or keyword != "NumberOfFrames":
            bare[keyword] = dataset[keyword]
    bare.PhotometricInterpretation = "MONOCHROME2"
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        with tempfile.TemporaryDirectory() as folder, unicode_paths():
            copy = Path(folder, "pixels.dcm")
            save(bare, copy, uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, syntax)
            return sitk.GetArrayFromImage(sitk.ReadImage(str(copy), imageIO="GDCMImageIO"))
    except OSError as error:
        raise LsrError(
            "The temporary folder is full or cannot be written, and compressed DICOM is decoded there. "
            "Make room in it, or name another in the variable TMPDIR."
        ) from error
    except RuntimeError as error:
        raise LsrError(
            f"Cannot decode {path} ({syntax.name}). Export the series again, without compression."
        ) from error
