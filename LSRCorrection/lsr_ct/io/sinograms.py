"""Sinograms and their masks as NumPy files. They are mapped, not loaded, and never unpickled."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..errors import LsrError
from .atomic import atomic_path


def read_sinogram(path: Path) -> np.ndarray:
    """Line integrals `[slice, view, bin]`. A 2D array is one slice."""
    sinogram = _read(path)
    if sinogram.ndim not in (2, 3) or not sinogram.size:
        raise LsrError(f"The sinogram {path} has the shape {sinogram.shape}. Store it as [slice, view, bin].")
    if sinogram.dtype.kind != "f":
        raise LsrError(f"The sinogram {path} holds {sinogram.dtype}. Give line integrals, -log(I / I0), as floats.")
    return sinogram if sinogram.ndim == 3 else sinogram[None]


def read_measured(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """True for measured rays. A mask of one slice, one view or one column of views stands for all."""
    measured = _read(path)
    if measured.dtype != bool:
        if measured.dtype.kind not in "iuf" or not ((measured == 0) | (measured == 1)).all():
            raise LsrError(f"The mask {path} holds values other than 0 and 1. Store true for each measured ray.")
        measured = measured.astype(bool)
    try:
        return np.broadcast_to(measured, shape)
    except ValueError:
        raise LsrError(f"The mask {path} has the shape {measured.shape}. Give it the sinogram's, {shape}.") from None


def write_sinogram(sinogram: np.ndarray, path: Path) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.save(file, sinogram)


def _read(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise LsrError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, EOFError) as error:
        raise LsrError(f"{path} is not a complete .npy array of numbers. Write it with numpy.save.") from error
