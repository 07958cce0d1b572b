"""Correct every scan under a folder, here or on a Dask cluster."""

from typing import Literal

Format = Literal["dicom", "nrrd", "nifti", "mha"]
FORMATS: dict[Format, str] = {
    "dicom": "dicom",
    "nrrd": "corrected.nrrd",
    "nifti": "corrected.nii.gz",
    "mha": "corrected.mha",
}
"""The name of a result in each format."""
