"""Correct every scan under a folder, here or on a Dask cluster."""

FORMATS = {"dicom": "dicom", "nrrd": "corrected.nrrd", "nifti": "corrected.nii.gz", "mha": "corrected.mha"}
"""The formats of a result, and its name in each."""
