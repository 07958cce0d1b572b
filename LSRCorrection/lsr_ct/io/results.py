"""Write all the parts of a result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import LsrError
from ..result import Result
from ..volume.spacing import even_slices
from .atomic import atomic_path
from .formats import names_folder
from .outputs import PathLike, check_outputs
from .provenance import StoredVolume
from .sinograms import write_sinogram
from .write import check_format, write_volume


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
        dicom = names_folder(self.volume)
        if dicom and not (scan and scan.frames):
            raise LsrError(
                f"{self.volume} names a folder, and DICOM is written only from DICOM, which gives the patient and "
                "the study. End the name with .nrrd, .nii, .nii.gz or .mha."
            )
        if dicom and os.path.isfile(Path(self.volume)):
            raise LsrError(f"{self.volume} is a file, and DICOM needs a folder. Choose another name.")
        for path in filter(None, (None if dicom else self.volume, self.generated, self.metal)):
            check_format(path, scan)
            if scan:
                even_slices(scan)
        for other, ending in ((self.sheet, ".png"), (self.sinogram, ".npy"), (self.record, ".json")):
            if other is not None and other.suffix.lower() != ending:
                raise LsrError(f"{other} has the wrong ending for what it would hold. End it with {ending}.")
        outputs = [self.volume, self.generated, self.metal, self.sheet, self.sinogram, self.record]
        check_outputs(outputs, [*inputs, *(scan.files if scan else ())], self.force)

    def write(self, result: Result, scan: StoredVolume | None = None) -> None:
        """Write each part, and the record last."""
        if scan and names_folder(self.volume):
            from .dicom.write import write_series

            write_series(result, scan.frames, self.volume)
        else:
            volume, note = even_slices(result.volume)
            result.record.notes += [note] if note else []
            write_volume(volume, self.volume)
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
