"""Write a volume file."""

from __future__ import annotations

import os

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from ..volumes.spacing import even_slices
from ..volumes.volume import Volume
from .atomic import atomic_path
from .formats import WRITTEN_ENDINGS, itk_reason, volume_ending


def check_format(path: str | os.PathLike[str], volume: Volume | None = None) -> str:
    """Refuse a path whose format is not written, or cannot hold the geometry of `volume`. Returns its ending."""
    ending = volume_ending(path)
    if ending is None or ending not in WRITTEN_ENDINGS:
        raise LsrError(f"Cannot tell a format from the name {path}. End it with {', '.join(WRITTEN_ENDINGS)}.")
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
        except (RuntimeError, TypeError) as error:
            raise OSError(itk_reason(error)) from error
        if not compress and not ending.endswith(".gz") and plain.stat().st_size < volume.voxels.nbytes:
            raise OSError("the disk is full")  # ITK does not notice in every format.
        plain.replace(partial)
