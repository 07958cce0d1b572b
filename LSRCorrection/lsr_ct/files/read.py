"""Read a scan from a volume file or from DICOM."""

from __future__ import annotations

import os

import SimpleITK as sitk

from ..volumes.volume import Volume


def read_volume(path: str | os.PathLike[str], series: str | None = None) -> Volume:
    """Read a volume file, or a DICOM folder."""
    if os.path.isdir(path):
        return Volume.from_image(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path))))
    return Volume.from_image(sitk.ReadImage(str(path)))
