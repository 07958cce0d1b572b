"""The stored values in one DICOM file."""

from __future__ import annotations

import io
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from ...errors import LsrError
from ..folders import File
from ..itk_files import unicode_paths
from .series import incomplete

PIXEL_KEYWORDS = (
    *("SamplesPerPixel", "Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def stored_values(file: File) -> np.ndarray:
    """`[frame, row, column]`, before any rescale."""
    path = file.path
    try:
        with file.open() as content:
            dataset = pydicom.dcmread(content, force=True)  # type: ignore[arg-type]
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
        by_gdcm = syntax.is_compressed and syntax != uid.RLELossless
        values = _decode_with_gdcm(dataset, path) if by_gdcm else dataset.pixel_array
        values = values.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
        spare = values.dtype.itemsize * 8 - dataset.BitsStored  # Those bits may hold overlays, or lack the sign.
        return (values << spare) >> spare if spare else values
    except (LsrError, MemoryError):
        raise
    except Exception as error:  # pydicom has no one exception for pixels that it cannot read
        raise incomplete(path) from error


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


def save(dataset: Dataset, path: Path, kind: str, syntax: str = uid.ExplicitVRLittleEndian) -> None:
    """Write `dataset` as a new instance of the SOP class `kind`, with pydicom 2 or 3."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID = uid.UID(kind)
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID = uid.generate_uid(None)
    dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
    encoded = io.BytesIO()  # pydicom would wrap a fault of the disk in a traceback of its own.
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian, dataset.is_implicit_VR = True, syntax == uid.ImplicitVRLittleEndian
        dataset.save_as(encoded, write_like_original=False)
    else:
        dataset.save_as(encoded, enforce_file_format=True)
    path.write_bytes(encoded.getbuffer())
