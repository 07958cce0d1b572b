"""Write a volume file."""

from __future__ import annotations

import io
import os
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from ..volume.spacing import even_slices
from ..volume.volume import Volume
from .atomic import atomic_path
from .formats import WRITTEN_ENDINGS, check_itk_path, itk_reason, volume_ending

NIFTI_HEADER_BYTES = 352


def check_format(path: str | os.PathLike[str], volume: Volume | None = None) -> str:
    """Refuse a path whose format is not written, or cannot hold the geometry of `volume`. Returns its ending."""
    ending = volume_ending(path)
    if ending is None or ending not in WRITTEN_ENDINGS:
        raise LsrError(f"Cannot tell a format from the name {path}. End it with {', '.join(WRITTEN_ENDINGS)}.")
    check_itk_path(path)
    if volume is not None and ending.startswith(".nii"):
        axes = volume.affine[:3, :3] / volume.spacing
        if abs(axes.T @ axes - np.eye(3)).max() > 1e-3:
            raise LsrError("The scan has a tilted gantry, which NIfTI would straighten wrongly. Write .nrrd or .mha.")
    return ending


def write_volume(volume: Volume, path: str | os.PathLike[str], compress: bool = False) -> None:
    """Write NRRD, NIfTI or MetaImage, by the path's ending. The file appears complete or not at all."""
    ending = check_format(path, volume)
    image = even_slices(volume)[0].to_image()
    with atomic_path(path) as partial:
        plain = partial.with_name("volume" + ending)  # ITK knows its endings only in lower case.
        try:
            sitk.WriteImage(image, str(plain), useCompression=compress, compressionLevel=1)
        except RuntimeError as error:
            raise OSError(itk_reason(error)) from error
        if ending.startswith(".nii") and not _nifti_is_whole(plain, image):
            raise OSError("the disk is full")
        with plain.open("ab") as file:  # ITK does not notice if the last buffer finds no room, so try for more.
            size = file.tell()
            file.write(bytes(io.DEFAULT_BUFFER_SIZE))
            file.truncate(size)
        plain.replace(partial)


def _nifti_is_whole(path: Path, image: sitk.Image) -> bool:
    """ITK does not report a failed write of NIfTI. A gzip file ends with the length of its content, modulo 2^32."""
    expected = NIFTI_HEADER_BYTES + image.GetNumberOfPixels() * image.GetSizeOfPixelComponent()
    if path.suffix != ".gz":
        return path.stat().st_size == expected
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little") == expected % 2**32
