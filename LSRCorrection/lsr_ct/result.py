"""What a correction returns."""

from dataclasses import dataclass

import numpy as np

from .record import Record
from .volume.volume import Volume


@dataclass(frozen=True, kw_only=True)
class Result:
    """A corrected volume and the account of it.

    Attributes:
        volume: The input's grey scale, storage order and spacing. An extended field adds whole voxels around it.
        generated: On the same grid, the percentage (uint8) of each voxel's rays that were generated, not measured.
            It includes what earlier runs generated, and holds `COPIED` where a reference scan gave the value.
        metal: On the same grid, 1 in the implant without its glow; `None` unless metal was looked for.
        record: What was done.
        sinogram: The completed sinogram in the input's units, if one was asked for.
    """

    volume: Volume
    generated: Volume
    record: Record
    metal: Volume | None = None
    sinogram: np.ndarray | None = None
