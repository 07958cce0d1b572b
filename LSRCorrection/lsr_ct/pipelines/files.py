"""Correct one scan from files to files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..device import retrying
from ..io.mask import read_mask
from ..io.read import read_volume
from ..io.results import Outputs
from ..progress import Progress, silent
from ..result import Result
from ..settings import Settings


@dataclass(frozen=True)
class Inputs:
    """What one correction reads.

    Attributes:
        scan: A file or a folder, as `read_volume` takes it with `series`.
        mask: A label map of the metal.
        reference: An earlier, complete scan of the same patient.
    """

    scan: Path
    series: str | None = None
    mask: Path | None = None
    reference: Path | None = None
    reference_series: str | None = None


def correct_file(inputs: Inputs, outputs: Outputs, settings: Settings, progress: Progress = silent) -> Result:
    """Read the inputs, check every output, correct the scan and write the result."""
    from ..correction import correct

    scan = read_volume(inputs.scan, inputs.series)
    reference = read_volume(inputs.reference, inputs.reference_series) if inputs.reference else None
    others = [inputs.scan, inputs.mask, inputs.reference, settings.model, *(reference.files if reference else ())]
    outputs.check(others, scan)
    mask = read_mask(inputs.mask, scan) if inputs.mask else None
    result = retrying(correct, settings)(scan, settings, mask=mask, reference=reference, progress=progress)
    outputs.write(result, scan)
    return result
