"""Write a result as a derived CT series."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from ...record import Record
from ...result import Result
from ...volume.hounsfield import DARKEST_AIR_HU
from ...volume.scale import find_fill
from ...volume.volume import Volume
from ..atomic import atomic_path
from ..outputs import MAP_FOLDER, SLICE_NAME
from .frames import Frame
from .pixels import save
from .privacy import description, quietly

PATIENT_GROUPS = (0x0010, 0x0012)
# Copied from the source slice. The first must be present even if empty; the others are left out if it lacks them.
ALWAYS_COPIED = """PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber
    ReferringPhysicianName Manufacturer PatientPosition PositionReferenceIndicator SliceThickness KVP
    AcquisitionNumber""".split()  # noqa: SIM905
COPIED = """StudyInstanceUID FrameOfReferenceUID StudyDescription InstitutionName StationName ManufacturerModelName
    DeviceSerialNumber BodyPartExamined Laterality ProtocolName AcquisitionDate AcquisitionTime ContrastBolusAgent
    GantryDetectorTilt TableHeight ConvolutionKernel DataCollectionDiameter XRayTubeCurrent Exposure ExposureTime
    LossyImageCompression LossyImageCompressionRatio LossyImageCompressionMethod
    LongitudinalTemporalInformationModified""".split()  # noqa: SIM905


def write_series(result: Result, sources: Sequence[Frame], folder: str | os.PathLike[str]) -> None:
    """Write the corrected series, and below it the map of generated voxels if the field was extended.

    Args:
        result: A correction of the volume that `sources` make up.
        sources: The input's slices, which give the patient, the study and the references.
        folder: Appears complete or not at all.
    """
    record = result.record
    with quietly(), atomic_path(folder) as partial:
        first = sources[0]
        corrected = _series(first, record, 1000, f"LSR processed, not for diagnosis: {description(first.header)}")
        corrected.ImageType = ["DERIVED", "SECONDARY", "AXIAL"]
        corrected.RescaleType = "HU" if record.settings.air is None else "US"
        corrected.WindowCenter, corrected.WindowWidth = first.get("WindowCenter", 40), first.get("WindowWidth", 400)
        _write_slices(result.volume, corrected, sources, partial)
        wider = result.volume.voxels.shape != (len(sources), *first.shape)
        if wider or any(entry.task == "truncation" for entry in record.slices):
            shares = _series(first, record, 2000, "LSR map: % generated, not a CT, not for diagnosis")
            shares.ImageType = ["DERIVED", "SECONDARY", "AXIAL", "LSR_GENERATED"]
            shares.RescaleType, shares.WindowCenter, shares.WindowWidth = "PCT", 50, 100
            _write_slices(result.generated, shares, sources, partial / MAP_FOLDER)


def _series(source: Frame, record: Record, number: int, title: str) -> Dataset:
    """What all slices of a new series share."""
    series, now = Dataset(), datetime.now()
    series.SpecificCharacterSet = source.get("SpecificCharacterSet", "ISO_IR 100")
    for element in source.header:
        if element.tag.group in PATIENT_GROUPS and element.tag.element:
            series.add(element)
    series.decode()
    series.remove_private_tags()
    series.Modality = "CT"
    series.StudyInstanceUID, series.FrameOfReferenceUID = uid.generate_uid(None), uid.generate_uid(None)  # If missing.
    series.SeriesInstanceUID = uid.generate_uid(None)
    series.SeriesNumber = number + int(source.get("SeriesNumber", 0)) % 10**9
    series.SeriesDescription = title.rstrip(": ").encode()[:64].decode(errors="ignore")
    series.SeriesDate = series.ContentDate = series.InstanceCreationDate = now.strftime("%Y%m%d")
    series.SeriesTime = series.ContentTime = series.InstanceCreationTime = now.strftime("%H%M%S")
    series.DerivationDescription = _derivation(record)
    series.ContributingEquipmentSequence = [
        _item(
            PurposeOfReferenceCodeSequence=_code("109102", "Processing Equipment"),
            Manufacturer="LSR",
            ManufacturerModelName="lsr-ct",
            SoftwareVersions=record.engine_version,
        )
    ]
    series.SamplesPerPixel, series.PhotometricInterpretation = 1, "MONOCHROME2"
    series.BitsAllocated, series.BitsStored, series.HighBit = 16, 16, 15
    return series


def _derivation(record: Record) -> str:
    tasks = [task for task in ("metal", "truncation") if getattr(record.settings, task)]
    methods = ", ".join(sorted({entry.method for entry in record.slices})) or "none needed"
    return (
        f"Correction of {' and '.join(tasks)} artifacts by LSR {record.engine_version} (method: {methods}). "
        + "Anatomy outside the measured field is generated. " * record.settings.truncation
        + "Research software, not for diagnosis."
    )


def _write_slices(volume: Volume, series: Dataset, sources: Sequence[Frame], folder: Path) -> None:
    folder.mkdir()
    axes = volume.affine[:3, :3] / volume.spacing
    normal = np.cross(axes[:, 0], axes[:, 1])
    positions = volume.affine[:3, 3] + np.outer(np.arange(len(volume.voxels)), volume.affine[:3, 2])
    if volume.slice_shifts is not None:
        positions += volume.slice_shifts
    heights = np.array([source.numbers("ImagePositionPatient") @ normal for source in sources])
    padding = find_fill(volume.voxels, below=DARKEST_AIR_HU)
    for index, (values, position) in enumerate(zip(volume.voxels, positions, strict=True)):
        source = sources[int(abs(heights - position @ normal).argmin())]
        image = Dataset()
        image.update(series)
        _copy_attributes(source, image)
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = _decimals(position)
        image.ImageOrientationPatient = _decimals(axes[:, :2].T.ravel())
        image.PixelSpacing = _decimals(volume.spacing[1::-1])
        image.SliceLocation = _decimals([position @ normal])
        _add_pixels(image, values, source, padding)
        save(image, folder / SLICE_NAME.format(index + 1), uid.CTImageStorage)


def _copy_attributes(source: Frame, image: Dataset) -> None:
    for keyword in (*ALWAYS_COPIED, *COPIED):
        if (value := source.get(keyword)) is not None or keyword in ALWAYS_COPIED:
            setattr(image, keyword, value)
    if "Laterality" in source.header or "BodyPartExamined" not in image:
        image.setdefault("Laterality", None)  # Required unless the body part is known to be unpaired.
    if kind := source.get("SOPClassUID"):
        reference = _item(
            ReferencedSOPClassUID=kind,
            ReferencedSOPInstanceUID=source.get("SOPInstanceUID"),
            PurposeOfReferenceCodeSequence=_code("121322", "Source image for image processing operation"),
        )
        if source.groups:
            reference.ReferencedFrameNumber = source.index + 1
        image.SourceImageSequence = [reference]


def _add_pixels(image: Dataset, values: np.ndarray, source: Frame, padding: float | None) -> None:
    """Values that int16 holds are stored as they are. Others take the source's own steps, so that none is rounded."""
    plain = np.can_cast(values.dtype, np.int16)
    slope, intercept = (1.0, 0.0) if plain else source.rescale
    signed = plain or source.get("PixelRepresentation") == 1
    limits = np.iinfo("<i2" if signed else "<u2")

    def stored(grey: Any) -> np.ndarray:
        return np.asarray(
            grey if plain else np.rint((grey - intercept) / slope).clip(limits.min, limits.max), limits.dtype
        )

    image.Rows, image.Columns = values.shape
    image.PixelRepresentation = int(signed)
    image.RescaleSlope, image.RescaleIntercept = _decimals([slope, intercept])
    if padding is not None:
        image.add_new("PixelPaddingValue", "SS" if signed else "US", int(stored(padding)))
    image.add_new("PixelData", "OW", stored(values).tobytes())


def _decimals(numbers: Sequence[float] | np.ndarray) -> list[str]:
    """DICOM allows a decimal 16 characters."""
    return [f"{round(float(number), 9) + 0:.10g}" for number in numbers]


def _code(value: str, meaning: str) -> list[Dataset]:
    return [_item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)]


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item
