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
from ..volume.volume import MAX_SIDE, Volume, affine_of, check_memory, check_shape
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
        return self.fields.get("encoding", "").lower() in ("gz", "gzip") or self._is_true("compresseddata")

    @property
    def big_endian(self) -> bool:
        meta_keys = "binarydatabyteordermsb", "elementbyteordermsb"
        return self.fields.get("endian", "").lower() == "big" or any(map(self._is_true, meta_keys))

    def _is_true(self, key: str) -> bool:
        return self.fields.get(key, "").lower().startswith(("t", "1"))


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
            volume, trailer = _read_voxels(reader, path, header, _check_size(reader, layers))
    except RuntimeError as error:
        if "allocate" in str(error):
            raise MemoryError from error
        reason = _itk_reason(error) if _is_nrrd(path) else "its header or its voxels are unreadable"
        raise damaged(path, reason) from error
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
    image = volume.to_image()
    packed = pack_map(volume)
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
        (os.path.realpath(path) + os.fspath(path)).encode()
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
    fields: dict[str, str] = {}
    names: list[str] = []
    comments = b""
    size = 0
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
            key = key.replace(" ", "").lower()
            fields[key] = value.strip()
            if key not in ("datafile", "elementdatafile"):
                continue
            if fields[key].startswith("LIST"):
                names = os.fsdecode(file.read().encode("latin-1")).splitlines()
            else:
                names = _data_names(fields[key], fields)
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
    slices = int(re.findall(r"\d+", "1 " + fields.get("dimsize", ""))[-1]) or 1
    first = given[0] if given else 1
    last = given[1] if len(given) > 1 else first + slices - 1
    step = (given[2] if len(given) > 2 else (last - first) // slices) or 1
    return [numbered[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:MAX_SIDE]]


def _check_size(reader: sitk.ImageFileReader, layers: bool) -> int:
    """Refuse what is no volume, or too large. Returns the bytes that the voxels take."""
    size = reader.GetSize()
    values = reader.GetNumberOfComponents()
    if values > 1 and not layers:
        raise LsrError(
            f"The image has {values} values in each voxel, as a colour image or a time series has. "
            "Save one grey 3D volume and give that."
        )
    if len(size) == 4 and size[3] == 1:
        reader.SetExtractSize([*size[:3], 0])
        size = size[:3]
    check_shape((1,) * (3 - len(size)) + size[::-1])
    voxel_bytes = math.prod(size) * values * _dtype(reader).itemsize
    check_memory(voxel_bytes)
    return voxel_bytes


def _dtype(reader: sitk.ImageFileReader) -> np.dtype:
    return sitk.GetArrayFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype


def _read_voxels(reader: sitk.ImageFileReader, path: Path, header: _Header, voxel_bytes: int) -> tuple[Volume, bytes]:
    """The volume, and what follows its voxels in the file.

    ITK does not check compressed voxels against their checksum, so they are inflated here. If that gives a plain grey
    volume, ITK need not inflate them again.
    """
    if header.compressed:
        content, trailer = _inflate(path, header, voxel_bytes)
        is_grey_volume = reader.GetDimension() == 3 and reader.GetNumberOfComponents() == 1
        if is_grey_volume and len(content) == voxel_bytes and not header.big_endian:
            voxels = np.frombuffer(content, _dtype(reader)).reshape(reader.GetSize()[::-1])
            return Volume(voxels, affine_of(reader)), trailer
        del content
    else:
        with path.open("rb") as file:
            file.seek(header.size + voxel_bytes)
            trailer = file.read()
    return Volume.from_image(reader.Execute()), trailer


def _inflate(path: Path, header: _Header, voxel_bytes: int) -> tuple[bytearray, bytes]:
    """The compressed data, up to a little beyond `voxel_bytes`, and what follows it in the file."""
    content = bytearray()
    for part in header.data_files or [path]:
        with part.open("rb") as file:
            file.seek(header.size if part == path else 0)
            for _ in range(int(header.fields.get("lineskip", 0))):
                file.readline()
            file.seek(max(int(header.fields.get("headersize", 0)), file.tell()))
            while len(content) < voxel_bytes and file.peek(1):  # Parallel compressors write several streams in a row.
                for block in _stream_blocks(file, part):
                    content += block if len(content) <= voxel_bytes else b""
            trailer = file.read()
    if len(content) < voxel_bytes:
        raise damaged(path, "it ends before its last voxel")
    return content, trailer


def _stream_blocks(file: io.BufferedReader, path: Path) -> Iterator[bytes]:
    """The content of the zlib or gzip stream that begins here. Leaves `file` at the stream's end."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    while not stream.eof:
        packed = stream.unconsumed_tail or file.read(_BLOCK_BYTES)
        if not packed:
            raise damaged(path, "it ends before its last voxel")
        try:
            yield stream.decompress(packed, 16 * _BLOCK_BYTES)
        except zlib.error as error:
            raise damaged(path, "its compressed voxels fail their check") from error
    file.seek(-len(stream.unused_data), os.SEEK_CUR)


def _in_millimetres(affine: np.ndarray, header: _Header, path: Path) -> np.ndarray:
    """ITK ignores the units. `space units` are those of the patient's axes, and the others those of the array's."""
    space_units = header.fields.get("spaceunits")
    stated = space_units or header.fields.get("units") or header.fields.get("distanceunits", "")
    factors = []
    for name in re.findall(r'[^\s",]+', stated)[:3]:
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
