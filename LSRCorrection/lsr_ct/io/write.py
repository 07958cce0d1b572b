"""Write a volume file, or all the parts of a result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import LsrError
from ..record import Result
from ..volume.spacing import even_slices
from ..volume.volume import Volume
from .atomic import PathLike, atomic_path
from .itk_files import check_itk_path, write_itk
from .outputs import check_outputs
from .provenance import StoredVolume, generated_statement
from .read import NIFTI_ENDINGS, volume_ending
from .sinograms import write_sinogram

WRITTEN_ENDINGS = (".nrrd", *NIFTI_ENDINGS, ".mha")
REMARK = "LSR, not for diagnosis."


def write_volume(volume: Volume, path: PathLike, compress: bool = False, remark: str = "") -> None:
    """Write NRRD, NIfTI or MetaImage, by the path's ending. The file appears complete or not at all.

    Args:
        volume: Its map of generated voxels goes into the file too.
        remark: For the header.
    """
    ending = _check_format(path, volume)
    even = even_slices(volume)[0]
    with atomic_path(path) as partial:
        plain = partial.with_name("volume" + ending)  # The libraries know their endings only in lower case.
        if ending in NIFTI_ENDINGS:
            from .nifti import write_nifti

            write_nifti(even, plain, remark)
        else:
            write_itk(even, plain, remark, compress)
        plain.replace(partial)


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
            if scan:
                even_slices(scan)
        for other, ending in ((self.sheet, ".png"), (self.sinogram, ".npy"), (self.record, ".json")):
            if other is not None and other.suffix.lower() != ending:
                raise LsrError(f"{other} has the wrong ending for what it would hold. End it with {ending}.")
        outputs = [self.volume, self.generated, self.metal, self.sheet, self.sinogram, self.record]
        check_outputs(outputs, [*inputs, *(scan.files if scan else ())], self.force)

    def write(self, result: Result, scan: StoredVolume | None = None) -> None:
        """Write each part, and the record last."""
        notes = list(scan.notes if scan else ())
        if scan and _names_folder(self.volume):
            from .dicom.write import write_series

            notes += write_series(result, scan, self.volume)
        else:
            volume, note = even_slices(replace(result.volume, generated=result.generated.voxels))
            notes += [note] if note else []
            write_volume(volume, self.volume, remark=f"{REMARK} {generated_statement(result, scan)}".strip())
        result.record.notes += [note for note in notes if note not in result.record.notes]
        if self.generated:
            write_volume(result.generated, self.generated, compress=True)
        if self.metal:
            if result.metal is None:
                raise LsrError(f"This correction found no map of the metal for {self.metal}. Leave that output out.")
            write_volume(result.metal, self.metal, compress=True)
        if self.sheet and scan:
            from .pictures import before_and_after, write_sheet

            write_sheet(before_and_after(scan, result), self.sheet)
        if self.sinogram and result.sinogram is not None:
            write_sinogram(result.sinogram, self.sinogram)
        if self.record:
            with atomic_path(self.record) as partial:
                partial.write_text(result.record.to_json() + "\n", encoding="utf-8")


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
    return ending
