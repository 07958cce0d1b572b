"""Correct one scan from files to files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..device import retrying
from ..errors import LsrError, PhaseChoiceError, SeriesChoiceError, SpacingError
from ..io.provenance import StoredVolume
from ..io.read import read_mask, read_volume
from ..io.write import Outputs
from ..record import Progress, Result, silent
from ..settings import Settings


@dataclass(frozen=True)
class Inputs:
    """What one correction reads.

    Attributes:
        scan: A file or a folder, as `read_volume` takes it with `series`, `phase` and `spacing_mm`.
        mask: A label map of the metal, or a structure set in which `structure` names it.
        reference: An earlier, complete scan of the same patient, with a series and a phase of its own.
    """

    scan: Path
    series: str | None = None
    phase: int | None = None
    spacing_mm: tuple[float, float, float] | None = None
    mask: Path | None = None
    structure: str | None = None
    reference: Path | None = None
    reference_series: str | None = None
    reference_phase: int | None = None


def correct_file(inputs: Inputs, outputs: Outputs, settings: Settings, progress: Progress = silent) -> Result:
    """Read the inputs, check every output, correct the scan and write the result."""
    from ..pipelines.volume import correct

    scan = read_volume(inputs.scan, inputs.series, inputs.phase, inputs.spacing_mm)
    reference = _read_reference(inputs)
    read = [inputs.scan, inputs.mask, inputs.reference, *settings.weights_files]
    outputs.check([*read, *(reference.files if reference else ())], scan)
    mask = read_mask(inputs.mask, scan, inputs.structure) if inputs.mask else None
    result = retrying(correct, settings)(scan, settings, mask=mask, reference=reference, progress=progress)
    outputs.write(result, scan)
    return result


def _read_reference(inputs: Inputs) -> StoredVolume | None:
    """The reference's choices have options of their own, which the advice for the scan's would not name."""
    if inputs.reference is None:
        return None
    try:
        return read_volume(inputs.reference, inputs.reference_series, inputs.reference_phase)
    except SeriesChoiceError as error:
        raise LsrError(f"{error.args[0]} Choose the reference's with --reference-series.") from error
    except PhaseChoiceError as error:
        raise LsrError(f"{error.args[0]} Choose the reference's with --reference-phase.") from error
    except SpacingError as error:
        raise LsrError(f"{error.args[0]} Save the reference as NRRD, NIfTI or MetaImage.") from error
