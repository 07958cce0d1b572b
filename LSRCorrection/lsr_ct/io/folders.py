"""The files in a folder or a zip archive."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..errors import LsrError

SYSTEM_FOLDERS = {"System Volume Information", "$RECYCLE.BIN", "lost+found", "__MACOSX"}


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of an open archive. A member's `path` goes on below that of its archive."""

    path: Path
    archive: zipfile.ZipFile | None = None
    member: zipfile.ZipInfo | None = None

    @property
    def on_disk(self) -> Path:
        return Path(self.archive.filename or "") if self.archive else self.path

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content. A fault of the disk or of the archive is told as such, and never blamed on the content."""
        with reading(self.path), self._open() as file:
            yield file

    def _open(self) -> IO[bytes]:
        if not (self.archive and self.member):
            return self.path.open("rb")
        if self.member.flag_bits & 1:
            raise LsrError(f"{self.on_disk} is protected by a password. Unpack it, and give the folder.")
        try:
            return io.BytesIO(self.archive.read(self.member))  # Only a whole read checks the member's CRC.
        except NotImplementedError as error:
            raise LsrError(f"{self.on_disk} is packed in a rare way. Unpack it, and give the folder.") from error
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise _damaged_archive(self.on_disk) from error


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the system's refusal to read into words. Libraries also raise `OSError` for bad content, with no number."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        cause = f"{error.filename or path}: {error.strerror}"
        raise LsrError(f"Cannot read {cause}. Check the path, the permissions and the disk.") from error


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


@contextmanager
def opened(paths: Sequence[Path]) -> Iterator[list[File]]:
    """These files, and those in these folders and archives. An archive is read in place: nothing is unpacked."""
    with ExitStack() as stack:
        files: list[File] = []
        for path in paths:
            if is_archive(path):
                try:
                    files += _members(path, stack.enter_context(zipfile.ZipFile(path)))
                except zipfile.BadZipFile as error:
                    raise _damaged_archive(path) from error
            else:
                files += map(File, files_under(path) if path.is_dir() else [path])
        yield files


def files_under(folder: Path) -> Iterator[Path]:
    """Every ordinary file below `folder` that is not hidden, in name order. A linked folder is entered once."""
    entered = set()
    for place, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(place)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (path for name in sorted(filter(_is_visible, names)) if (path := Path(place, name)).is_file())


def _members(path: Path, archive: zipfile.ZipFile) -> Iterator[File]:
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if not member.is_dir() and all(map(_is_visible, parts)):
            yield File(path.joinpath(*parts), archive, member)


def _is_visible(name: str) -> bool:
    return name[0] != "." and name not in SYSTEM_FOLDERS


def _damaged_archive(path: Path) -> LsrError:
    return LsrError(f"The archive {path} is incomplete or damaged. Copy or download it again.")


def _unreadable(error: OSError) -> None:
    """Passing over a folder would silently lose slices or scans."""
    raise LsrError(f"Cannot read the folder {error.filename}: {error.strerror}. Allow it, or move it away.") from error
