"""The stored values in one DICOM file."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from ...errors import LsrError
from .series import incomplete

PIXEL_KEYWORDS = (
    *("SamplesPerPixel", "Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def stored_values(path: Path) -> np.ndarray:
    """`[frame, row, column]`, before any rescale."""
    try:
        dataset = pydicom.dcmread(path, force=True)
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
        by_gdcm = syntax.is_compressed and syntax != uid.RLELossless
        values = _decode_with_gdcm(dataset, path) if by_gdcm else dataset.pixel_array
        values = values.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    except (LsrError, MemoryError):
        raise
    except Exception as error:  # pydicom has no one exception for pixels that it cannot read
        raise incomplete(path) from error
    spare = values.dtype.itemsize * 8 - dataset.BitsStored  # Bits above the stored ones may hold overlays, or no sign.
    return (values << spare) >> spare if spare else values


def _decode_with_gdcm(dataset: Dataset, path: Path) -> np.ndarray:
    """GDCM reads only files, and rescales all frames alike. So it gets a copy with the pixels and nothing else."""
    bare = Dataset()
    for keyword in PIXEL_KEYWORDS:
        if keyword in dataset or keyword != "NumberOfFrames":
            bare[keyword] = dataset[keyword]
    bare.PhotometricInterpretation = "MONOCHROME2"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "pixels.dcm")
        save(bare, copy, uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, dataset.file_meta.TransferSyntaxUID)
        try:
            return sitk.GetArrayFromImage(sitk.ReadImage(str(copy), imageIO="GDCMImageIO"))
        except RuntimeError as error:
            raise LsrError(
                f"Cannot decode {path} ({dataset.file_meta.TransferSyntaxUID.name}). "
                "Export the series again, without compression."
            ) from error


def save(dataset: Dataset, path: Path, kind: str, syntax: str = uid.ExplicitVRLittleEndian) -> None:
    """Write `dataset` as a new instance of the SOP class `kind`, with pydicom 2 or 3."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID = uid.UID(kind)
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID = uid.generate_uid(None)
    dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian, dataset.is_implicit_VR = True, False
        dataset.save_as(path, write_like_original=False)
    else:
        dataset.save_as(path, enforce_file_format=True)
