"""Write a result as a derived CT series, with an RT Structure Set on it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from ...errors import LsrError
from ...record import Record, Result
from ...volume.hounsfield import Scale
from ...volume.volume import WHOLLY_GENERATED, Volume
from ..outputs import SLICE_NAME, SOFTWARE_NAME, STRUCTURES_NAME
from ..provenance import StoredVolume, compress_map, generated_statement
from .attributes import Copier, code, decimals, item, save
from .frames import HU_TYPES, Frame, quietly
from .read import MAP_CREATOR, MAP_ELEMENT, MAP_GROUP
from .structures import structure_set

DESCRIPTION_LETTERS = 64
TITLES = ("LSR processed, not for diagnosis: ", "LSR, not for diagnosis: ", "LSR ")  # The longest that fits is taken.
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
SERIES_OFFSET = 1000  # from the source's series number
STRUCTURES_OFFSET = 2000


@quietly()
def write_series(result: Result, source: StoredVolume, folder: Path) -> list[str]:
    """Write the corrected series and its structure set into a new folder. Returns notes for the user.

    Args:
        result: A correction of `source`. Its slices may be in either order.
        source: Gives the patient, the study and the acquisition.
    """
    volume = result.volume
    settings = result.record.settings
    scale = Scale.unchecked(volume.voxels, settings.air, settings.water)
    frames, positions = _match_slices(volume, source.frames)
    copier = Copier(frames[0])
    study = _new_objects(copier.copy_study(frames[0]))
    number = abs(int(frames[0].number("SeriesNumber", 0))) % 10**9
    series = _series(frames[0], result.record, generated_statement(result, source))
    series.SeriesNumber = number + SERIES_OFFSET
    series.ImageOrientationPatient = decimals((volume.affine[:3, :2] / volume.spacing[:2]).T.ravel())
    series.PixelSpacing = decimals(volume.spacing[1::-1])
    software = item(
        PurposeOfReferenceCodeSequence=code("109102", "Processing Equipment"),
        Manufacturer="LSR",
        ManufacturerModelName=SOFTWARE_NAME,
        SoftwareVersions=result.record.engine_version,
    )
    resized = volume.voxels.shape[1:] != frames[0].shape
    extended = resized or (settings.truncation and result.generated.voxels.max() >= WHOLLY_GENERATED)

    folder.mkdir()
    images = []
    for index, (frame, position) in enumerate(zip(frames, positions, strict=True)):
        image = copier.copy_image(frame)
        image.update(study)
        image.update(series)
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = decimals(position)
        image.ContributingEquipmentSequence = [*image.get("ContributingEquipmentSequence", ()), software]
        _describe(image, frame, scale)
        if extended:
            _widen_field(image, volume)
        _add_pixels(image, volume.voxels[index], frame, scale.padding)
        generated = result.generated.voxels[index]
        if generated.any():
            image.private_block(MAP_GROUP, MAP_CREATOR, create=True).add_new(MAP_ELEMENT, "OB", compress_map(generated))
        save(image, folder / SLICE_NAME.format(index + 1), uid.CTImageStorage)
        images.append(image.SOPInstanceUID)
    if structures := structure_set(result, scale, positions, study, series.SeriesInstanceUID, images):
        structures.SeriesNumber = number + STRUCTURES_OFFSET
        (folder / STRUCTURES_NAME).parent.mkdir()
        # Only the implicit syntax has room for a long contour, and every planning system reads it.
        save(structures, folder / STRUCTURES_NAME, uid.RTStructureSetStorage, uid.ImplicitVRLittleEndian)
    malformed = ", ".join(sorted(copier.malformed))
    return [f"The new series leaves out what is malformed in its source: {malformed}."] if malformed else []


def _match_slices(volume: Volume, frames: Sequence[Frame]) -> tuple[Sequence[Frame], np.ndarray]:
    """The source of each slice of a result, and the slice's position: its source's, moved to the new grid's corner."""
    ends = volume.affine[:3, 3] + np.outer([0, len(volume.voxels) - 1], volume.affine[:3, 2])
    normal = frames[0].normal
    if volume.affine[:3, 2] @ normal < 0:
        frames = frames[::-1]
    positions = np.array([frame.position for frame in frames])
    shifts = ends - positions[[0, -1]]
    tolerance_mm = volume.spacing.min() / 2
    coplanar = abs(normal @ volume.affine[:3, :2] / volume.spacing[:2]).max() < 0.01
    in_place = abs(shifts @ normal).max() < tolerance_mm and np.linalg.norm(shifts[1] - shifts[0]) < tolerance_mm
    if len(frames) != len(volume.voxels) or not (coplanar and in_place):
        raise LsrError(
            "The result does not lie on the slices of this DICOM series. Give the series that was corrected."
        )
    return frames, positions + shifts[0]


def _new_objects(study: Dataset) -> Dataset:
    """What the series and its structure set share: the study, and the time of writing in the study's time zone."""
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        setattr(study, keyword, study.get(keyword) or uid.generate_uid(None))
    now = datetime.now()
    with suppress(ValueError):
        now = datetime.now(datetime.strptime(str(study.get("TimezoneOffsetFromUTC")).strip(), "%z").tzinfo)
    study.SeriesDate = study.InstanceCreationDate = now.strftime("%Y%m%d")
    study.SeriesTime = study.InstanceCreationTime = now.strftime("%H%M%S")
    return study


def _series(source: Frame, record: Record, statement: str) -> Dataset:
    """What all slices of the new series share."""
    described = "".join(c if c.isprintable() and c != "\\" else " " for c in _text(source.get("SeriesDescription", "")))
    described = re.sub(f"^({'|'.join(title.rstrip(': ') for title in TITLES)})(:? |$)", "", described.strip())
    title = next((title for title in TITLES if len(title + described) <= DESCRIPTION_LETTERS), TITLES[-1])
    room = DESCRIPTION_LETTERS - len(title)
    fitted = described if len(described) <= room else f"{described[: room // 2 - 2]}..{described[-room // 2 :]}"

    tasks = " and ".join(task for task in ("metal", "truncation") if getattr(record.settings, task))
    methods = ", ".join(sorted({entry.method for entry in record.slices})) or "none needed"
    sentences = [
        f"Correction of {tasks} artifacts by LSR {record.engine_version} (method: {methods}).",
        statement,
        "Research software, not for diagnosis.",
        f"Source series: {described}" if fitted != described else "",
    ]
    return item(
        Modality="CT",
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesDescription=title + fitted if described else title.rstrip(": "),
        DerivationDescription=" ".join(filter(None, sentences))[:1024],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
    )


def _text(value: Any) -> str:
    """pydicom takes a backslash in a text for the boundary between two values."""
    return value if isinstance(value, str) else " ".join(map(str, value))


def _describe(image: Dataset, source: Frame, scale: Scale) -> None:
    """Mark a slice as derived from its source, and keep what the source says of its kind."""
    kinds = source.image_type[2:]
    if source.groups:  # An enhanced file's third and fourth values come from other lists.
        kinds = ["AXIAL", *kinds[2:]]
    image.ImageType = ["DERIVED", "SECONDARY", *(kinds or ["AXIAL"])]
    image.ContentDate = image.SeriesDate
    image.ContentTime = image.SeriesTime
    if not scale.is_hu:
        image.RescaleType = "US"
    elif not image.get("RescaleType"):
        image.RescaleType = "HU"
    if not (image.get("WindowCenter") is not None and image.get("WindowWidth")):
        image.WindowCenter = 40  # soft tissue
        image.WindowWidth = 400
    if image.get("SliceLocation") is None:
        image.SliceLocation = decimals([source.position @ source.normal])
    if source.header.file_meta.get("TransferSyntaxUID") in LOSSY_SYNTAXES:
        image.LossyImageCompression = "01"
    if source.get("SOPClassUID") and source.get("SOPInstanceUID"):
        reference = item(
            ReferencedSOPClassUID=source.get("SOPClassUID"),
            ReferencedSOPInstanceUID=source.get("SOPInstanceUID"),
            PurposeOfReferenceCodeSequence=code("121322", "Source image for image processing operation"),
        )
        if source.groups:
            reference.ReferencedFrameNumber = source.index + 1
        image.SourceImageSequence = [reference]


def _widen_field(image: Dataset, volume: Volume) -> None:
    """As scanners do for an extended field: the data collection diameter stays, and the reconstruction's grows."""
    for keyword in ("ReconstructionTargetCenterPatient", "ReconstructionFieldOfView", "ReconstructionPixelSpacing"):
        image.pop(keyword, None)
    if "ReconstructionDiameter" in image:
        image.ReconstructionDiameter = decimals([max(volume.spacing[:2] * volume.voxels.shape[:0:-1])])


def _add_pixels(image: Dataset, values: np.ndarray, source: Frame, padding: float | None) -> None:
    """Values that int16 holds are stored as they are. Others take the source's own steps, so that none is rounded."""
    plain = np.can_cast(values.dtype, np.int16)
    slope, intercept = (1.0, 0.0) if plain else source.rescale
    signed = plain or source.get("PixelRepresentation") == 1
    if not signed and values.min() < intercept - slope / 2 and values.max() <= intercept + slope * (2**15 - 1):
        signed = True  # Padding, or air around a scan that had none, lies below what the source could store.
    limits = np.iinfo("<i2" if signed else "<u2")
    integer = "SS" if signed else "US"

    def stored(grey: Any) -> np.ndarray:
        steps = grey if plain else np.rint((grey - intercept) / slope).clip(limits.min, limits.max)
        return np.asarray(steps, limits.dtype)

    image.Rows, image.Columns = values.shape
    image.PixelRepresentation = int(signed)
    image.RescaleSlope, image.RescaleIntercept = decimals([slope, intercept])
    if padding is not None:
        image.add_new("PixelPaddingValue", integer, int(stored(padding)))
    if source.get("RealWorldValueMappingSequence") and HU_TYPES.match(image.RescaleType):
        mapping = item(
            LUTLabel="HU",
            LUTExplanation="Hounsfield units",
            MeasurementUnitsCodeSequence=code("[hnsf'U]", "Hounsfield unit", "UCUM"),
            RealWorldValueSlope=slope,
            RealWorldValueIntercept=intercept,
        )
        mapping.add_new("RealWorldValueFirstValueMapped", integer, int(limits.min))
        mapping.add_new("RealWorldValueLastValueMapped", integer, int(limits.max))
        image.RealWorldValueMappingSequence = [mapping]
    image.add_new("PixelData", "OW", stored(values).tobytes())
