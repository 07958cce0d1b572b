"""Finds the patients in a folder, and the clean slices in a scan. Free of torch."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from ..errors import LsrError
from ..io.find import Source, find_scans
from ..io.folders import files_under
from ..metal.segmentation import MetalFinder
from ..settings import Settings
from ..volume.stack import Stack

TISSUE_HU = -300.0
LEAST_TISSUE_CM2 = 5.0
LONGEST_CUT_MM = 100.0
MOST_TILT_DEG, MOST_STRETCH = 35.0, 1.5


def find_patients(folder: Path, *, loose_files: bool = False) -> dict[str, list[Source]]:
    """The scans under each sub-folder, by its name.

    Args:
        loose_files: Take a scan that lies in the folder itself for a patient of its own, and do not refuse it.
    """
    if not folder.is_dir():
        raise LsrError(f"{folder} is not a folder. Give a folder with a sub-folder of scans for each patient.")
    patients: dict[str, list[Source]] = {}
    for scan in find_scans(folder):
        parts = scan.path.relative_to(folder).parts
        if not loose_files and (not parts or (folder / parts[0]).is_file()):
            raise LsrError(
                f"A scan lies directly in {folder}, so its patient is unknown. Give each patient a sub-folder there."
            )
        patients.setdefault(parts[0] if parts else folder.resolve().name, []).append(scan)
    if not patients:
        raise LsrError(f"There is no scan in {folder}. Give a folder with DICOM, NRRD, NIfTI or MetaImage scans.")
    return dict(sorted(patients.items()))


def fingerprint(folder: Path, patients: Mapping[str, Sequence[Source]]) -> str:
    """Changes when scans are added, removed, renamed or resized, but not when their folder is moved or copied."""
    listing = []
    for scan in (scan for own in patients.values() for scan in own):
        files = files_under(scan.path) if scan.path.is_dir() else [scan.path]
        size = sum(file.stat().st_size for file in files)
        listing.append((scan.path.relative_to(folder).as_posix(), scan.series, size))
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


class Screening:
    """Reads scans, and keeps count of what it leaves out."""

    def __init__(self) -> None:
        self._clean = 0
        self._slices: Counter[str] = Counter()
        self._scans: list[str] = []

    def read(self, scan: Source) -> tuple[Stack, list[int]] | None:
        """A scan and the indices of its clean slices, or `None` if it has none."""
        try:
            stack = Stack(scan.read(), Settings())
            if stack.tilt_deg > MOST_TILT_DEG or max(stack.grid.pixel_mm) > MOST_STRETCH * min(stack.grid.pixel_mm):
                raise LsrError("Its slices are not axial.")
        except LsrError as error:
            cause = re.split(r"\. (?=[A-Z])|\.$", str(error))[0]  # its advice is for the correcting commands
            self._scans.append(f"Left out {scan.path}: {cause}.")
            return None
        finder = MetalFinder(stack)
        faults = ["with metal" if finder.mask(i).any() else _fault(stack, i) for i in range(stack.count)]
        self._slices.update(fault for fault in faults if fault)
        clean = [index for index, fault in enumerate(faults) if not fault]
        self._clean += len(clean)
        return (stack, clean) if clean else None

    def notes(self) -> list[str]:
        slices = ", ".join(f"{count} {fault}" for fault, count in self._slices.items())
        return ([f"Slices left out: {slices}."] if slices else []) + self._scans

    def require_some(self) -> None:
        if not self._clean:
            raise LsrError(f"No scan has a clean slice. {self.notes()[0]} Give whole axial CT scans without metal.")


def _fault(stack: Stack, index: int) -> str | None:
    """What, other than metal, keeps a slice from standing for a whole patient."""
    tissue, (down_mm, right_mm) = stack.hu([index])[0] > TISSUE_HU, stack.grid.pixel_mm
    if tissue.sum() * down_mm * right_mm < 100 * LEAST_TISSUE_CM2:
        return "without a body"
    beyond = np.pad(stack.scale.is_padding(stack.voxels[index]), 1, constant_values=True)
    if (tissue & ndimage.binary_dilation(beyond)[1:-1, 1:-1]).sum() * down_mm > LONGEST_CUT_MM:
        return "cut by the edge of the field"
    return None
