"""Sinograms and their masks as NumPy files, mapped and never unpickled, and the JSON file of their scanner."""

from __future__ import annotations

import difflib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LsrError
from ..tomo.geometry import BEAMS, CONE_BEAM, ConeGeometry, Rays, ScanGeometry, even_angles
from .folders import reading
from .outputs import PathLike, atomic_path

GEOMETRY_VERSION = 1
LEAST_SPAN_DEG = 7.0  # more than a whole turn in radians
FAN_KEYS = ("source_to_centre_mm", "source_to_detector_mm")
CONE_KEYS = ("row_mm", "row_offset_mm")
KEYS = (
    *("version", "beam", "views", "arc_deg", "angles_deg", "bins", "bin_mm", "offset_mm"),
    *("slice_mm", "mu_water_per_mm", *FAN_KEYS, *CONE_KEYS),
)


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


def read_geometry(path: PathLike, views_and_bins: tuple[int, int]) -> ScanGeometry | ConeGeometry:
    """Read a geometry file, and check it against the sinogram that it describes."""
    try:
        with reading(path):
            stored = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise LsrError(f"The geometry file {path} is not valid JSON: {error}. Correct it there.") from error
    if not isinstance(stored, dict):
        raise LsrError(f'The geometry file {path} holds no keys. Write it as {{"beam": "parallel", ...}}.')
    return _geometry(stored, *views_and_bins)


def write_geometry(geometry: ScanGeometry | ConeGeometry, path: PathLike) -> None:
    """Write the file that `read_geometry` reads."""
    rays = geometry.rays
    views = len(rays.angles)
    degrees = np.degrees(rays.angles)
    arc = round(float(degrees[-1]) * views / max(views - 1, 1), 9)
    even = arc != 0 and np.allclose(rays.angles, even_angles(views, arc), rtol=0, atol=1e-9)
    stored = {
        "version": GEOMETRY_VERSION,
        "beam": rays.beam,
        "views": views,
        **({"arc_deg": arc} if even else {"angles_deg": degrees.tolist()}),
        "bins": rays.bins,
        "bin_mm": rays.bin_mm,
        "offset_mm": rays.offset_mm,
        **{key: getattr(rays, key) for key in FAN_KEYS if rays.is_fan},
        "slice_mm": geometry.slice_mm,
        "mu_water_per_mm": geometry.mu_water_per_mm,
    }
    if isinstance(geometry, ConeGeometry):
        stored |= {"beam": CONE_BEAM, **{key: getattr(geometry, key) for key in CONE_KEYS}}
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def _read(path: Path) -> np.ndarray:
    try:
        with reading(path):
            return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise LsrError(f"{path} is not a complete .npy array of numbers. Write it with numpy.save.") from error


def _geometry(stored: dict[str, Any], views: int, bins: int) -> ScanGeometry | ConeGeometry:
    if _number("version", stored.get("version", 1)) > GEOMETRY_VERSION:
        raise LsrError("The geometry file is of a newer version than this release reads. Update LSR to open it.")
    if unknown := [key for key in stored if key not in KEYS]:
        close = difflib.get_close_matches(unknown[0].lower(), KEYS, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(KEYS)}."
        raise LsrError(f"The geometry file has an unknown key {unknown[0]!r}. {advice}")
    beam = _required(stored, "beam")
    if beam not in (beams := (*BEAMS, CONE_BEAM)):
        raise LsrError(f"In the geometry file, 'beam' is {json.dumps(beam)}. Choose one of {', '.join(beams)}.")
    for key, count in (("views", views), ("bins", bins)):
        if _number(key, stored.get(key, count)) != count:
            raise LsrError(
                f"In the geometry file, {key!r} is {stored[key]}, but the sinogram has {count}. "
                f"Correct it, or store the sinogram as [{'row' if beam == CONE_BEAM else 'slice'}, view, bin]."
            )
    if beam == "parallel" and (stray := [key for key in FAN_KEYS if stored.get(key)]):
        raise LsrError(f"The geometry file gives {stray[0]!r} for a parallel beam. Remove it, or choose a fan beam.")
    if beam != CONE_BEAM and (stray := [key for key in CONE_KEYS if key in stored]):
        raise LsrError(f"The geometry file gives {stray[0]!r} for a {beam} beam. Remove it, or choose {CONE_BEAM}.")
    rays = Rays(
        beam="fan-flat" if beam == CONE_BEAM else beam,
        angles=_angles(stored, views),
        bins=bins,
        bin_mm=_positive(stored, "bin_mm"),
        offset_mm=_number("offset_mm", stored.get("offset_mm", 0)),
        **{key: _positive(stored, key) for key in FAN_KEYS if beam != "parallel"},
    )
    shared = {key: _positive(stored, key) for key in ("slice_mm", "mu_water_per_mm")}
    if beam != CONE_BEAM:
        return ScanGeometry(rays, **shared)
    row_offset_mm = _number("row_offset_mm", stored.get("row_offset_mm", 0))
    return ConeGeometry(rays=rays, row_mm=_positive(stored, "row_mm"), row_offset_mm=row_offset_mm, **shared)


def _angles(stored: dict[str, Any], views: int) -> tuple[float, ...]:
    """The views' angles in radians."""
    key = "angles_deg" if "angles_deg" in stored else "arc_deg"
    if key == "arc_deg":
        _required(stored, "views")  # The only guard against a sinogram with views and bins exchanged.
        angles = even_angles(views, _number(key, _required(stored, key)))
    elif "arc_deg" in stored:
        raise LsrError("The geometry file has both 'arc_deg' and 'angles_deg'. Remove one.")
    elif not isinstance(stored[key], list) or len(stored[key]) != views:
        raise LsrError(f"In the geometry file, 'angles_deg' is not a list of {views} angles. Give one for each view.")
    else:
        angles = tuple(math.radians(_number(key, angle)) for angle in stored[key])
    span = math.degrees(max(angles) - min(angles))
    if span < LEAST_SPAN_DEG:
        raise LsrError(f"In the geometry file, {key!r} spans only {span:.3g} degrees. Give degrees, not radians.")
    return angles


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise LsrError(f"The geometry file gives {repeated[0]!r} more than once. Keep the right one.")
    return dict(pairs)


def _required(stored: dict[str, Any], key: str) -> Any:
    if key not in stored:
        raise LsrError(f"The geometry file lacks the key {key!r}. Add it.")
    return stored[key]


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e12:
        raise LsrError(f"In the geometry file, {key!r} is {json.dumps(value)}. Give a plain number, without quotes.")
    return float(value)


def _positive(stored: dict[str, Any], key: str) -> float:
    if (value := _number(key, _required(stored, key))) <= 0:
        raise LsrError(f"In the geometry file, {key!r} is {value:g}. Give a number above zero.")
    return value
