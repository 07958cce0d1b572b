"""NIfTI files, through nibabel.

ITK's reader would take the voxels of `ct.nii.gz` from a `ct.nii` beside it, straighten a tilted gantry, and turn NaN
and whatever is missing from a cut file into zero, which is water.
"""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path
from typing import IO

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from ..errors import LsrError
from ..volume.volume import FLIP_RAS_LPS, Volume, check_memory, check_shape
from .provenance import GENERATED, StoredVolume, damaged, pack_map, unpack_map

MM_PER_UNIT_CODE = {1: 1000.0, 3: 1e-3}  # metres and microns; millimetres are 2, and 0 is unknown
SCANNER_FRAME = 1
COMMENT_CODE = 6
_GZIP_START = b"\x1f\x8b"


def read_nifti(path: Path) -> StoredVolume:
    """Read NIfTI-1 or NIfTI-2, compressed or not, whatever the ending says."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_START) else raw
        try:
            header, voxels = _read(file)  # type: ignore[arg-type]
            while file.read(2**20):  # A gzip stream's checksum stands at its end.
                pass
        except (OSError, EOFError, zlib.error, ValueError, HeaderDataError, WrapStructError) as error:
            if getattr(error, "errno", None):
                raise
            raise damaged(path, str(error).splitlines()[0].partition(" from ")[0]) from error
    volume = Volume(voxels, _affine(header))
    comments = b"\n".join(part.get_content() for part in header.extensions if part.get_code() == COMMENT_CODE)
    return StoredVolume(
        voxels,
        volume.affine,
        generated=unpack_map(comments, volume, path),
        files=(path,),
        extended=GENERATED.encode() in header["descrip"].item(),
    )


def write_nifti(volume: Volume, path: Path, remark: str) -> None:
    """Write NIfTI-1, with the remark cut to the 79 letters that fit, and the map of generated voxels in a comment."""
    affine = FLIP_RAS_LPS @ volume.affine
    image = nibabel.Nifti1Image(volume.voxels.T, affine, dtype=volume.voxels.dtype)
    image.set_qform(affine, SCANNER_FRAME)
    image.set_sform(affine, SCANNER_FRAME)
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = remark[: remark.rfind(".", 0, 79) + 1]
    if packed := pack_map(volume):
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(COMMENT_CODE, packed))
    image.to_filename(path)


def is_sheared(affine: np.ndarray) -> bool:
    """Whether the voxels' axes are not at right angles, as with a tilted gantry."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0).clip(min=1e-12)
    return bool(abs(axes.T @ axes - np.eye(3)).max() > 1e-3)


def _read(file: IO[bytes]) -> tuple[nibabel.Nifti1Header, np.ndarray]:
    """The header, and the scaled voxels `[k, j, i]`."""
    second_version = nibabel.Nifti2Header.may_contain_header(file.read(nibabel.Nifti2Header.sizeof_hdr))
    file.seek(0)
    kind = nibabel.Nifti2Image if second_version else nibabel.Nifti1Image
    image = kind.from_file_map({"image": nibabel.FileHolder(fileobj=file)}, mmap=False)  # type: ignore[arg-type]
    stored = image.get_data_dtype()
    if stored.names or math.prod(image.shape[4:]) > 1:
        raise LsrError("The image has several values in each voxel, as a colour image has. Give one grey 3D volume.")
    size = (*image.shape, 1, 1)[:3] if math.prod(image.shape[3:]) == 1 else image.shape
    check_shape(size[::-1])
    check_memory(math.prod(size) * stored.itemsize)
    proxy = image.dataobj
    voxels = proxy.get_unscaled().reshape(size, order="F").T
    if (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels * np.float32(proxy.slope) + np.float32(proxy.inter)
    return image.header, np.require(voxels, voxels.dtype.newbyteorder("="), ["C", "W"])


def _affine(header: nibabel.Nifti1Header) -> np.ndarray:
    """In LPS millimetres. Of the two forms it takes the one that Slicer would, unless only the sform has the shear."""
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    if sform_code and (sform_code == SCANNER_FRAME or not qform_code or is_sheared(sform)):
        affine = FLIP_RAS_LPS @ sform
    elif qform_code:
        affine = FLIP_RAS_LPS @ qform
    else:
        affine = np.diag([*header["pixdim"][1:4].astype(float), 1.0])
    affine[:3] *= MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    return affine
