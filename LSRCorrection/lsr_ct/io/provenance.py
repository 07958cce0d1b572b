"""Where a volume came from, and the marks by which generated anatomy stays known in every file that LSR writes.

There are two marks. A sentence stands in the format's own field for remarks, which other programs show and often pass
on. The map of generated voxels stands where they ignore it, so that the file remains a plain CT volume to them.
"""

from __future__ import annotations

import base64
import gzip
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import LsrError
from ..record import Result
from ..volume.volume import COPIED, WHOLLY_GENERATED, Volume, resample_labels

if TYPE_CHECKING:
    from .dicom.frames import Frame

REMARK = "LSR, not for diagnosis."
GENERATED = "Anatomy outside the measured field is generated."
FROM_REFERENCE = "Part of it is copied from an earlier scan."
MAP_VERSION = 1
MAP_LABEL = b"LSR_generated_map:="
_SIGNS = (REMARK.encode(), GENERATED.encode(), MAP_LABEL, b" artifacts by LSR ")  # The last stands in DICOM.
_HEADER_BYTES = 2**16  # LSR's signs stand well within these.


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredVolume(Volume):
    """A volume as it was read.

    Attributes:
        files: Every file and folder that it was read from.
        frames: If it is DICOM, the header of each slice.
        extended: Its header says that anatomy was generated. Another program may have dropped the map since.
        notes: What the user should know of the reading, such as a picture that was passed over.
    """

    files: tuple[Path, ...] = ()
    frames: tuple[Frame, ...] = ()
    extended: bool = False
    notes: tuple[str, ...] = ()


def generated_statement(result: Result, source: Volume | None) -> str:
    """The sentences on generated anatomy that hold for a result, from this run or an earlier one. Often none."""
    most = result.generated.voxels.max()
    if most == COPIED:
        return f"{GENERATED} {FROM_REFERENCE}"
    # A volume that was made from rays carries no map yet. Some measured rays cross even its generated anatomy.
    rays_completed = result.volume.generated is None and any(entry.task != "metal" for entry in result.record.slices)
    extended_before = isinstance(source, StoredVolume) and source.extended
    return GENERATED if most >= WHOLLY_GENERATED or rays_completed or extended_before else ""


def is_signed(path: Path) -> bool:
    """Whether the header of a volume file or a DICOM slice says that LSR wrote it. Reads no more than that."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        start = file.read(_HEADER_BYTES)
    return any(sign in start for sign in _SIGNS)


def compress_map(generated: np.ndarray) -> bytes:
    """A map's bytes in storage order, compressed by zlib."""
    return zlib.compress(np.ascontiguousarray(generated, np.uint8).data, 1)


def decompress_map(packed: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `compress_map`. Raises `ValueError` unless the map is whole and of that shape."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(packed, int(np.prod(shape)) + 1)
    except zlib.error as error:
        raise ValueError(error) from error
    if not stream.eof:
        raise ValueError("the map is cut short, or larger than its grid")
    return np.frombuffer(bytearray(content), np.uint8).reshape(shape)


def pack_map(volume: Volume) -> bytes:
    """A volume's map of generated voxels as one line of ASCII, or nothing if none is generated."""
    if volume.generated is None or not volume.generated.any():
        return b""
    stored = {
        "version": MAP_VERSION,
        "shape": volume.generated.shape,
        "affine": volume.affine.tolist(),
        "voxels_crc32": _checksum(volume.voxels),
        "zlib_base64": base64.b64encode(compress_map(volume.generated)).decode(),
    }
    return MAP_LABEL + json.dumps(stored).encode()


def unpack_map(text: bytes, volume: Volume, path: Path) -> np.ndarray | None:
    """The map in a line of `text`, on the voxels of the volume that was read from `path`.

    Some programs keep the line while they change the volume. If the voxels are the same, the volume has at most been
    moved, and the map moves with it. Otherwise it may have been cropped or flipped, and the map keeps its place.
    """
    _, found, rest = text.partition(MAP_LABEL)
    if not found:
        return None
    try:
        stored = json.loads(rest.partition(b"\n")[0])
        if stored["version"] > MAP_VERSION:
            raise LsrError(f"{path} was written by a newer release. Update LSR to open it.")
        generated = decompress_map(base64.b64decode(stored["zlib_base64"]), tuple(stored["shape"]))
        if generated.shape == volume.voxels.shape and stored["voxels_crc32"] == _checksum(volume.voxels):
            return generated
        return resample_labels(Volume(generated, np.array(stored["affine"])), volume)
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(path, "its map of generated voxels is unreadable") from error


def damaged(path: Path, reason: str) -> LsrError:
    return LsrError(f"{path} is damaged or incomplete ({reason}). Copy or export it again.")


def _checksum(voxels: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(voxels).data)
