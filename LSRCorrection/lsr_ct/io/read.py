"""Read a scan from a volume file or from DICOM."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from ..volume.checks import check_memory, check_shape, check_volume
from ..volume.volume import Volume
from .formats import check_itk_path, image_io, itk_reason, volume_ending
from .outputs import PathLike
from .provenance import StoredVolume

NIFTI_FLOATS = {"16": "f4", "64": "f8"}


def read_volume(path: PathLike | Sequence[PathLike], series: str | None = None) -> StoredVolume:
    """Read NRRD, NIfTI, MetaImage, a DICOM file or a DICOM folder. `series` is a series' number or UID."""
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(one) for one in path]
    for one in paths:
        if not os.path.exists(one):
            raise LsrError(f"There is no file or folder {one}. Check the path.")
    if len(paths) == 1 and paths[0].is_file() and volume_ending(paths[0]):
        if series is not None:
            raise LsrError(f"{path} is one volume and has no series to choose from. Leave out --series.")
        plain = Volume.from_image(read_image(paths[0]))
        volume = StoredVolume(plain.voxels, plain.affine, files=tuple(paths))
    else:
        from .dicom.read import read_series

        volume = read_series(paths, series)
    check_volume(volume)
    return volume


def read_image(path: Path, layers: bool = False) -> sitk.Image:
    """Read a volume file after checking its header. `layers` allows several values in a voxel."""
    if (ending := volume_ending(path)) is None or not path.is_file():
        raise LsrError(f"{path} is not a NRRD, NIfTI or MetaImage file. Check the path.")
    check_itk_path(path)
    reader = sitk.ImageFileReader()
    try:
        reader.SetImageIO(image_io(ending))
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        _check_header(reader, layers)
        if ending.startswith(".nii"):
            _check_nifti_data(path, reader)
        return reader.Execute()
    except (RuntimeError, OSError, EOFError) as error:
        if "allocate" in str(error):
            raise MemoryError from error
        raise LsrError(f"{path} is damaged or incomplete ({itk_reason(error)}). Copy or export it again.") from error


def _check_header(reader: sitk.ImageFileReader, layers: bool) -> None:
    size, values = reader.GetSize(), reader.GetNumberOfComponents()
    if values > 1 and not layers:
        raise LsrError(
            f"The image has {values} values in each voxel, as a colour image or a time series has. "
            "Save one grey 3D volume and give that."
        )
    if len(size) == 4 and size[3] == 1:
        reader.SetExtractSize([*size[:3], 0])
        size = size[:3]
    check_shape((1,) * (3 - len(size)) + size[::-1])
    check_memory(math.prod(size) * sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent())


def _check_nifti_data(path: Path, reader: sitk.ImageFileReader) -> None:
    """ITK's NIfTI reader turns NaN, and whatever is missing from a cut file, into zero, which is water."""
    left = math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
    floats = NIFTI_FLOATS.get(reader.GetMetaData("datatype"))
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    with (gzip.open if zipped else open)(path, "rb") as file:
        order = ">" if file.read(1) == b"\0" else "<"  # The header begins with its own length.
        file.seek(int(float(reader.GetMetaData("vox_offset"))))
        while left:
            wanted = min(left, 2**24)
            if len(block := file.read(wanted)) < wanted:
                raise EOFError("it ends before its last voxel")
            if floats and not np.isfinite(np.frombuffer(block, order + floats)).all():
                raise LsrError(
                    f"{path} holds NaN or infinite values. Replace them, with -1000 where they stand for air."
                )
            left -= wanted
