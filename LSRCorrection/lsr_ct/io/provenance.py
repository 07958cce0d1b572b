"""Where a volume came from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..volume.volume import Volume

if TYPE_CHECKING:
    from .dicom.frames import Frame


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredVolume(Volume):
    """A volume as it was read.

    Attributes:
        files: Every file that it was read from.
        frames: If it is DICOM, the header of each slice.
    """

    files: tuple[Path, ...] = ()
    frames: tuple[Frame, ...] = ()
