"""Read a mask from a structure of an RT Structure Set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from ...errors import LsrError, StructureChoiceError
from ...volume.volume import Volume
from ..folders import File
from ..provenance import StoredVolume
from .contours import enclosed
from .privacy import masked, quietly
from .series import incomplete

THICKEST_SLICE_MM = 5.5  # Contours further apart were drawn on only some slices, and are not spread over the gaps.


def read_structure(path: Path, name: str | None, scan: Volume) -> np.ndarray:
    """True on the scan's voxels inside the structure of that name. A set of one structure needs no name."""
    with quietly():
        try:
            with File(path).open() as file:
                dataset = pydicom.dcmread(file, force=True)  # type: ignore[arg-type]
            if dataset.get("Modality") != "RTSTRUCT":
                raise LsrError(
                    f"The mask {path} is no RT Structure Set, and no NRRD, NIfTI or MetaImage file. Give one of those."
                )
            if "RTROIObservationsSequence" not in dataset:  # It follows the contours, so a cut file lacks it.
                raise EOFError
            chosen = _choose(dataset, name, path)
            planes = {roi.ReferencedROINumber: _closed_contours(roi) for roi in dataset.ROIContourSequence}
        except (LsrError, MemoryError):
            raise
        except Exception as error:  # pydicom has no one exception for a file that it cannot parse
            raise incomplete(path) from error
        first = scan.frames[0] if isinstance(scan, StoredVolume) and scan.frames else None
        drawn_in = chosen.get("ReferencedFrameOfReferenceUID")
        if first and drawn_in and first.get("FrameOfReferenceUID", drawn_in) != drawn_in:
            raise LsrError(
                f"{path} was drawn in another frame of reference than this scan's. Give this scan's own set."
            )
    if not planes.get(chosen.ROINumber):
        raise LsrError(f"That structure of {path} has no closed contour. Draw it, or choose another.")
    return _fill(planes[chosen.ROINumber], [points for roi in planes.values() for points in roi], scan, path)


def _choose(dataset: Dataset, name: str | None, path: Path) -> Dataset:
    """The structure of exactly that name, or else the one that differs from it only in case."""
    structures = list(dataset.StructureSetROISequence)
    names = [str(structure.get("ROIName") or "").strip() for structure in structures]
    matches = [index for index, other in enumerate(names) if name in (None, other)]
    if name is not None and not matches:
        matches = [index for index, other in enumerate(names) if other.casefold() == name.strip().casefold()]
    if len(matches) == 1:
        return structures[matches[0]]
    if name is not None and matches:
        raise LsrError(f"{path} holds {len(matches)} structures named {name!r}. Give the metal's a name of its own.")
    cause = f"{len(names)} structures" if name is None else f"no structure {name!r}, only"
    raise StructureChoiceError(
        f"{path} holds {cause}: {', '.join(repr(masked(n, dataset, long_numbers=False)) for n in names)}."
    )


def _closed_contours(roi: Dataset) -> list[np.ndarray]:
    """Each as `[point, 3]` in LPS mm."""
    closed = [part for part in roi.get("ContourSequence", ()) if part.ContourGeometricType.startswith("CLOSED")]
    texts = [part.get_item("ContourData").value for part in closed]
    return [np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3) for text in texts if text]


def _fill(contours: Sequence[np.ndarray], all_contours: Sequence[np.ndarray], scan: Volume, path: Path) -> np.ndarray:
    """The voxels inside the contours.

    A plane of contours stands for a slab as thick as the planes of the set lie apart. A slice takes every plane that
    lies within it, and any whose slab holds its centre. So a set drawn on thicker or thinner slices leaves no gaps.
    """
    axes = scan.affine[:3, :3].T
    normals = [np.cross(axes[(axis + 1) % 3], axes[(axis + 2) % 3]) for axis in range(3)]
    normals = [normal / np.linalg.norm(normal) for normal in normals]
    across = min((2, 1, 0), key=lambda axis: round(max(np.ptp(points @ normals[axis]) for points in contours), 2))
    normal, in_plane = normals[across], [axis for axis in range(3) if axis != across]
    step_mm = abs(axes[across] @ normal)
    if max(np.ptp(points @ normal) for points in contours) > step_mm / 2:
        raise LsrError(f"The contours in {path} lie at an angle to this scan's slices. Draw them on this scan.")

    mask = np.zeros(scan.voxels.shape, bool)
    slices: np.ndarray = np.moveaxis(mask, 2 - across, 0)
    corners = scan.affine[:3, 3] + np.outer(np.arange(len(slices)), axes[across])
    if scan.slice_shifts is not None and across == 2:
        corners += scan.slice_shifts
    heights = corners @ normal
    gaps = np.diff(np.unique([round(float((points @ normal).mean()), 2) for points in all_contours]))
    gaps = gaps[gaps > 0.05]
    thickness_mm = gaps.min() if gaps.size and gaps.min() <= THICKEST_SLICE_MM else 0.0

    planes: dict[float, list[np.ndarray]] = {}
    for points in contours:
        planes.setdefault(round(float((points @ normal).mean()), 2), []).append(points)
    to_pixels = np.linalg.pinv(axes[in_plane])
    for height, drawn in planes.items():
        distances = abs(heights - height)
        reached = distances < thickness_mm / 2 + 0.01
        reached[distances.argmin()] |= distances.min() <= step_mm / 2 + 0.01
        for index in np.flatnonzero(reached):
            slices[index] |= enclosed(((points - corners[index]) @ to_pixels for points in drawn), slices.shape[1:])
    if not mask.any():
        raise LsrError(f"That structure of {path} lies outside the scan. Give the set that was drawn on this scan.")
    return mask
