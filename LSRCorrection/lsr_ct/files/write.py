"""Write a volume file."""

from __future__ import annotations

import os

import SimpleITK as sitk

from ..volumes.volume import Volume
from .atomic import atomic_path


def write_volume(volume: Volume, path: str | os.PathLike[str]) -> None:
    """Write NRRD, NIfTI or MetaImage, by the path's ending."""
    with atomic_path(path) as partial:
        sitk.WriteImage(volume.to_image(), str(partial))
