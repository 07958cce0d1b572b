"""Correct one scan from files to files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import LsrError
from ..progress import Progress, silent
from ..result import Result
from ..settings import Settings
from ..volume.spacing import even_slices
from .atomic import atomic_path
from .formats import names_folder
from .mask import read_mask
from .outputs import PathLike, check_outputs
from .read import Scan, read_scan
from .sinograms import write_sinogram
from .write import check_format, write_volume


@dataclass(frozen=True)
class Outputs:
    """Where the parts of a result go.

    Attributes:
        volume: A volume file, or a folder for DICOM.
        generated: A volume file for the map of generated voxels.
        record: A JSON file.
        sinogram: A NumPy file for the completed sinogram.
        force: Replace what exists.
    """

    volume: PathLike
    generated: Path | None = None
    record: Path | None = None
    sinogram: Path | None = None
    force: bool = False

    def check(self, inputs: list[PathLike | None], scan: Scan | None) -> None:
        """Refuse what `write` could not do, or should not. `scan` is `None` if the input is not a volume."""
        if (dicom := names_folder(self.volume)) and not (scan and scan.frames):
            raise LsrError(
                f"{self.volume} names a folder, and DICOM is written only from DICOM, which gives the patient and "
                "the study. End the name with .nrrd, .nii, .nii.gz or .mha."
            )
        for path in filter(None, (None if dicom else self.volume, self.generated)):
            check_format(path, scan.volume if scan else None)
            if scan:
                even_slices(scan.volume)
        for other, ending in ((self.record, ".json"), (self.sinogram, ".npy")):
            if other is not None and other.suffix.lower() != ending:
                raise LsrError(f"{other} has the wrong ending for what it would hold. End it with {ending}.")
        if dicom and os.path.isfile(Path(self.volume)):
            raise LsrError(f"{self.volume} is a file, and DICOM needs a folder. Choose another name.")
        if scan:  # The slices may be links into the output, or lie beside a DICOMDIR.
            inputs = [
                *inputs,
                *{os.path.dirname(os.path.realpath(f.path)) for f in scan.frames if f.path not in inputs},
            ]
        check_outputs([self.volume, self.generated, self.record, self.sinogram], inputs, self.force)

    def write(self, result: Result, scan: Scan | None = None) -> None:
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
        if self.sinogram and result.sinogram is not None:
            write_sinogram(result.sinogram, self.sinogram)
        if self.record:
            with atomic_path(self.record) as partial:
                partial.write_text(result.record.to_json() + "\n", encoding="utf-8")


def correct_file(
    source: Path,
    outputs: Outputs,
    settings: Settings,
    *,
    series: str | None = None,
    mask: Path | None = None,
    progress: Progress = silent,
) -> tuple[Scan, Result]:
    """Read a scan, check every output, correct the scan and write the result."""
    scan = read_scan(source, series)
    outputs.check([source, mask, settings.model], scan)
    marked = None if mask is None else read_mask(mask, scan.volume)

    from ..correction import correct

    result = correct(scan.volume, settings, mask=marked, progress=progress)
    outputs.write(result, scan)
    return scan, result
