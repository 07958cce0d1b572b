"""Walk a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import LsrError

SYSTEM_FOLDERS = {"System Volume Information", "$RECYCLE.BIN", "lost+found"}


def files_under(folder: Path) -> Iterator[Path]:
    """Every ordinary file below `folder` that is not hidden, in name order. A linked folder is entered once."""
    entered = set()
    for place, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(place)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in SYSTEM_FOLDERS)
        yield from (path for name in sorted(names) if name[0] != "." and (path := Path(place, name)).is_file())


def _unreadable(error: OSError) -> None:
    """Passing over a folder would silently lose slices or scans."""
    raise LsrError(f"Cannot read the folder {error.filename}: {error.strerror}. Allow it, or move it away.") from error
