"""Which format a path stands for, and what is common to SimpleITK's formats."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import LsrError

WRITTEN_ENDINGS = (".nrrd", ".nii", ".nii.gz", ".mha")
READ_ENDINGS = (*WRITTEN_ENDINGS, ".nhdr", ".mhd")
IMAGE_IO = {
    "nrrd": "NrrdImageIO",
    "nhdr": "NrrdImageIO",
    "nii": "NiftiImageIO",
    "mha": "MetaImageIO",
    "mhd": "MetaImageIO",
}


def volume_ending(path: str | os.PathLike[str]) -> str | None:
    """The ending, in lower case, if it is that of a volume file."""
    name = Path(path).name.lower()
    return next((ending for ending in READ_ENDINGS if name.endswith(ending)), None)


def image_io(ending: str) -> str:
    """SimpleITK's name for the format with this ending."""
    return IMAGE_IO[ending.split(".")[1]]


def names_folder(path: str | os.PathLike[str]) -> bool:
    """Whether an output path asks for DICOM. A mistyped ending such as `.nrd` does not, unless a slash follows it."""
    if volume_ending(path):
        return False
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path) or not Path(path).suffix[1:].isalpha()


def check_itk_path(path: str | os.PathLike[str]) -> None:
    """SimpleITK aborts the process on a path that is not valid Unicode, as old archives unpack them."""
    try:
        os.path.realpath(path).encode(), os.fspath(path).encode()
    except UnicodeEncodeError:
        raise LsrError(f"The path {os.path.abspath(path)!a} has letters that are not UTF-8. Rename it.") from None


def itk_reason(error: Exception) -> str:
    """The last line of an ITK error, which is the one that names the cause."""
    return str(error).strip().splitlines()[-1].rpartition("): ")[2].rpartition("] ")[2].strip(" .")
