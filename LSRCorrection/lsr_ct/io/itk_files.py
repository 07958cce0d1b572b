"""NRRD and MetaImage files, through SimpleITK, with the checks and the header fields that it leaves out."""

from __future__ import annotations

import io
import locale
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..errors import LsrError
from ..volume.checks import MAX_SIDE, check_memory, check_shape
from ..volume.volume import Volume
from .provenance import GENERATED, MAP_LABEL, StoredVolume, damaged, pack_map, unpack_map

NRRD_ENDINGS = (".nrrd", ".nhdr")
META_ENDINGS = (".mha", ".mhd")
REMARK_KEY = "ITK_FileNotes"
MM_PER_UNIT = {
    r"mm|millimet(er|re)s?|\?*|unknown|pixels?": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
    r"[uµμ]m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
    r"in|inch(es)?": 25.4,
}
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class _Header:
    """The text at the start of a file.

    Attributes:
        fields: By name, in lower case and without spaces.
        data_files: The files that hold the voxels, if they are not behind the text.
        comments: The lines of a NRRD that begin with `#`.
        size: In bytes.
    """

    fields: dict[str, str]
    data_files: tuple[Path, ...]
    comments: bytes
    size: int

    @property
    def compressed(self) -> bool:
        gzipped = self.fields.get("encoding", "").lower() in ("gz", "gzip")
        return gzipped or self.fields.get("compresseddata", "").lower().startswith(("t", "1"))


def files_of(path: Path) -> tuple[Path, ...]:
    """A file, and those to which its header points for the voxels."""
    return path, *_read_header(path).data_files


def read_itk(path: Path, layers: bool = False) -> StoredVolume:
    """Read a file after checking its header. `layers` allows several values in a voxel, along a last axis."""
    check_itk_path(path)
    header = _read_header(path)
    for file in header.data_files:
        if not file.is_file():
            raise LsrError(f"{path} keeps its voxels in {file}, which is missing. Copy that file too.")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if _is_nrrd(path) else "MetaImageIO")
    reader.SetFileName(str(path))
    try:
        with unicode_paths():
            reader.ReadImageInformation()
            voxel_bytes = _check_size(reader, layers)
            trailer = _check_data(path, header, voxel_bytes)
            volume = Volume.from_image(reader.Execute())
    except RuntimeError as error:
        if "allocate" in str(error):
            raise MemoryError from error
        raise damaged(
            path, _itk_reason(error) if _is_nrrd(path) else "its header or its voxels are unreadable"
        ) from error
    volume = replace(volume, affine=_in_millimetres(volume.affine, header, path))
    return StoredVolume(
        volume.voxels,
        volume.affine,
        generated=unpack_map(header.comments + trailer, volume, path),
        files=(path, *header.data_files),
        extended=reader.HasMetaDataKey(REMARK_KEY) and GENERATED in reader.GetMetaData(REMARK_KEY),
    )


def write_itk(volume: Volume, path: Path, remark: str, compress: bool) -> None:
    """Write a `.nrrd` or `.mha` file, with the map of generated voxels in a comment or behind the voxels.

    In a field of its own, ITK would carry the map into other formats, and write a MetaImage that nothing can read.
    """
    image, packed = volume.to_image(), pack_map(volume)
    if remark:
        image.SetMetaData(REMARK_KEY, remark)
    if packed and _is_nrrd(path):
        image.SetMetaData("#" + MAP_LABEL.decode().removesuffix(":="), packed.removeprefix(MAP_LABEL).decode())
    try:
        with unicode_paths():
            sitk.WriteImage(image, str(path), useCompression=compress, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(_itk_reason(error)) from error
    with path.open("ab") as file:
        file.write(b"" if _is_nrrd(path) else packed)
        size = file.tell()
        file.write(bytes(io.DEFAULT_BUFFER_SIZE))  # ITK does not notice if its last buffer finds no room.
        file.truncate(size)


def check_itk_path(path: str | os.PathLike[str]) -> None:
    """SimpleITK aborts the process on a path that is not valid Unicode, as old archives unpack them."""
    try:
        os.path.realpath(path).encode(), os.fspath(path).encode()
    except UnicodeEncodeError:
        raise LsrError(f"The path {os.path.abspath(path)!a} has letters that are not UTF-8. Rename it.") from None


@contextmanager
def unicode_paths() -> Iterator[None]:
    """SimpleITK hands paths on as UTF-8, which the C library of Windows understands only in such a locale."""
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "en_US.UTF-8" if sys.platform == "win32" else before)
    try:
        yield
    finally:
        locale.setlocale(locale.LC_CTYPE, before)


def _is_nrrd(path: Path) -> bool:
    return path.suffix.lower() in NRRD_ENDINGS


def _read_header(path: Path) -> _Header:
    nrrd = _is_nrrd(path)
    fields, comments, names, size = {}, b"", [], 0
    with path.open(encoding="latin-1", newline="") as file:  # One letter for each byte, and any ending of lines.
        for text in file:
            line = text.encode("latin-1")
            size += len(line)
            if b"\0" in line or (nrrd and not line.strip()):
                break
            if line.startswith(b"#"):
                comments += line.rstrip() + b"\n"
                continue
            key, _, value = line.decode(errors="surrogateescape").partition(": " if nrrd else "=")
            key, value = key.replace(" ", "").lower(), value.strip()
            fields[key] = value
            if key in ("datafile", "elementdatafile"):
                listed = value.startswith("LIST")
                names = (
                    os.fsdecode(file.read().encode("latin-1")).splitlines() if listed else _data_names(value, fields)
                )
                if not nrrd:
                    break
    return _Header(fields, tuple(path.parent / name.strip() for name in names if name.strip()), comments, size)


def _data_names(value: str, fields: dict[str, str]) -> list[str]:
    """One name, or those that `slice%03d.raw FIRST LAST STEP` stands for. MetaImage may leave the numbers out."""
    if value.upper() == "LOCAL":
        return []
    if not (numbered := re.fullmatch(r"([^%]*%\d*d[^%]*?)((?:\s+-?\d+)*)", value)):
        return [value]
    given = [int(number) for number in numbered[2].split()]
    slices = int(re.findall(r"\d+", "1 " + fields.get("dimsize", ""))[-1])
    first = given[0] if given else 1
    last = given[1] if len(given) > 1 else first + slices - 1
    step = (given[2] if len(given) > 2 else (last - first) // slices) or 1
    return [numbered[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:MAX_SIDE]]


def _check_size(reader: sitk.ImageFileReader, layers: bool) -> int:
    """Refuse what is no volume, or too large. Returns the bytes that the voxels take."""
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
    voxel_bytes = math.prod(size) * values * sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent()
    check_memory(voxel_bytes)
    return voxel_bytes


def _check_data(path: Path, header: _Header, voxel_bytes: int) -> bytes:
    """Check compressed voxels against their checksum, which ITK does not. Returns what follows the voxels."""
    if not header.compressed:
        with path.open("rb") as file:
            file.seek(header.size + voxel_bytes)
            return file.read()
    total, rest = 0, b""
    for part in header.data_files or [path]:
        with part.open("rb") as file:
            file.seek(header.size if part == path else 0)
            for _ in range(int(header.fields.get("lineskip", 0))):
                file.readline()
            file.seek(max(int(header.fields.get("headersize", 0)), file.tell()))
            while total < voxel_bytes and file.peek(1):  # Parallel compressors write several streams in a row.
                total += _stream_length(file, part)
            rest = file.read()
    if total < voxel_bytes:
        raise damaged(path, "it ends before its last voxel")
    return rest


def _stream_length(file: io.BufferedReader, path: Path) -> int:
    """The bytes in the zlib or gzip stream that begins here. Leaves `file` at the stream's end."""
    stream, length = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    while not stream.eof:
        if not (block := stream.unconsumed_tail or file.read(_BLOCK_BYTES)):
            raise damaged(path, "it ends before its last voxel")
        try:
            length += len(stream.decompress(block, 16 * _BLOCK_BYTES))
        except zlib.error as error:
            raise damaged(path, "its compressed voxels fail their check") from error
    file.seek(-len(stream.unused_data), os.SEEK_CUR)
    return length


def _in_millimetres(affine: np.ndarray, header: _Header, path: Path) -> np.ndarray:
    """ITK ignores the units. `space units` are those of the patient's axes, and the others those of the array's."""
    space_units = header.fields.get("spaceunits")
    stated = space_units or header.fields.get("units") or header.fields.get("distanceunits", "")
    names = [name for name in re.findall(r'[^\s",]+', stated) if name]
    factors = []
    for name in names[:3]:
        matches = [mm for pattern, mm in MM_PER_UNIT.items() if re.fullmatch(pattern, name, re.IGNORECASE)]
        if not matches:
            raise LsrError(f"{path} gives its lengths in {name!a}, an unknown unit. Save it in millimetres.")
        factors += matches
    factors = (factors + (factors[-1:] or [1.0]) * 3)[:3]
    scale = np.diag([*factors, 1.0])
    return scale @ affine if space_units or len(set(factors)) == 1 else affine @ scale


def _itk_reason(error: Exception) -> str:
    """The last line of an ITK error, which is the one that names the cause."""
    return str(error).strip().splitlines()[-1].rpartition("): ")[2].rpartition("] ")[2].strip(" .")
