"""Write a volume file, or all the parts of a result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import LsrError
from ..record import Result
from ..volume.volume import Volume, even_slices, plan_even_slices
from .itk_files import check_itk_path, write_itk
from .outputs import PathLike, atomic_path, check_outputs, check_replaceable
from .provenance import REMARK, StoredVolume, generated_statement
from .read import NIFTI_ENDINGS, volume_ending

WRITTEN_ENDINGS = (".nrrd", *NIFTI_ENDINGS, ".mha")


def write_volume(volume: Volume, path: PathLike, compress: bool = False) -> None:
    """Write NRRD, NIfTI or MetaImage, by the path's ending, with the volume's map of generated voxels."""
    _check_format(path, volume)
    with atomic_path(path) as partial:
        _write_file(volume, partial, compress)


def _write_file(volume: Volume, path: Path, compress: bool, remark: str = "") -> None:
    """`path` lies in a hidden folder of its own, and `remark` goes into the header."""
    ending = _check_format(path, volume)
    plain = path.with_name("volume" + ending)  # The libraries know their endings only in lower case.
    if ending in NIFTI_ENDINGS:
        from .nifti import write_nifti

        write_nifti(even_slices(volume), plain, remark)
    else:
        write_itk(even_slices(volume), plain, remark, compress)
    plain.replace(path)


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """Where the parts of a result go.

    Attributes:
        volume: A volume file, or a folder for DICOM.
        generated: A volume file for the map of generated voxels.
        metal: A volume file for the implant.
        sheet: A PNG file for the pictures of before and after.
        sinogram: A NumPy file for the completed sinogram.
        record: A JSON file.
        force: Replace what exists.
    """

    volume: PathLike
    generated: Path | None = None
    metal: Path | None = None
    sheet: Path | None = None
    sinogram: Path | None = None
    record: Path | None = None
    force: bool = False

    def check(self, inputs: Iterable[PathLike | None], scan: StoredVolume | None) -> None:
        """Refuse what `write` could not do, or should not. `scan` is `None` if the input was not read as a volume."""
        dicom = _names_folder(self.volume)
        if dicom and not (scan and scan.frames):
            raise LsrError(
                f"{self.volume} names a folder, and DICOM is written only from DICOM, which gives the patient and "
                "the study. End the name with .nrrd, .nii, .nii.gz or .mha."
            )
        if dicom and os.path.isfile(Path(self.volume)):
            raise LsrError(f"{self.volume} is a file, and DICOM needs a folder. Choose another name.")
        for path in filter(None, (None if dicom else self.volume, self.generated, self.metal)):
            _check_format(path, scan)
        for other, ending in ((self.sheet, ".png"), (self.sinogram, ".npy"), (self.record, ".json")):
            if other is not None and other.suffix.lower() != ending:
                raise LsrError(f"{other} has the wrong ending for what it would hold. End it with {ending}.")
        outputs = [self.volume, self.generated, self.metal, self.sheet, self.sinogram, self.record]
        check_outputs(outputs, [*inputs, *(scan.files if scan else ())], self.force)

    def write(self, result: Result, scan: StoredVolume | None = None) -> None:
        """Write each part, and the record last. What the user should know of the files is added to its notes."""
        notes = list(scan.notes if scan else ())
        with self._writing(self.volume) as partial:
            if scan and _names_folder(self.volume):
                from .dicom.write import write_series

                notes += write_series(result, scan, partial)
            else:
                marked = replace(result.volume, generated=result.generated.voxels)
                _write_file(marked, partial, False, f"{REMARK} {generated_statement(result, scan)}".strip())
                _sources, note = plan_even_slices(marked)
                notes += [note] if note else []
        result.record.notes += [note for note in notes if note not in result.record.notes]
        for path, volume in ((self.generated, result.generated), (self.metal, result.metal)):
            if path and volume is None:
                raise LsrError(f"This correction found no map of the metal for {path}. Leave that output out.")
            if path and volume:
                with self._writing(path) as partial:
                    _write_file(volume, partial, compress=True)
        if self.sheet and scan:
            from .pictures import before_and_after, sheet

            with self._writing(self.sheet) as partial:
                sheet(before_and_after(scan, result)).save(partial, "PNG")
        if self.sinogram and result.sinogram is not None:
            with self._writing(self.sinogram) as partial, partial.open("wb") as file:
                np.save(file, result.sinogram)
        if self.record:
            with self._writing(self.record) as partial:
                partial.write_text(result.record.to_json() + "\n", encoding="utf-8")

    @contextmanager
    def _writing(self, path: PathLike) -> Iterator[Path]:
        """As `atomic_path`. The place is checked again, since something may have been saved there during the work."""
        with atomic_path(path) as partial:
            yield partial
            check_replaceable(Path(path), self.force)


def _names_folder(path: PathLike) -> bool:
    """Whether an output path asks for DICOM. A mistyped ending such as `.nrd` does not, unless a slash follows it."""
    if volume_ending(path):
        return False
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path) or not Path(path).suffix[1:].isalpha()


def _check_format(path: PathLike, volume: Volume | None) -> str:
    """Refuse a path whose format is not written, or cannot hold the geometry of `volume`. Returns its ending."""
    ending = volume_ending(path)
    if ending is None or ending not in WRITTEN_ENDINGS:
        raise LsrError(f"Cannot tell a format from the name {path}. End it with {', '.join(WRITTEN_ENDINGS)}.")
    if ending in NIFTI_ENDINGS:
        from .nifti import is_sheared

        if volume is not None and is_sheared(volume.affine):
            raise LsrError("The scan has a tilted gantry, which most readers of NIfTI lose. Write .nrrd or .mha.")
    else:
        check_itk_path(path)
    if volume is not None:
        plan_even_slices(volume)
    return ending
