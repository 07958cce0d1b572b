"""The refiner's examples: simulated scans, passed through the code that a correction runs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...metal.refiner import Estimates
from ...tomo.geometry import bounding_box
from ...tomo.resampling import dilate
from .scans import SimulatedScan

CROP = 128
"""Pixels along each side of a training patch, and so the least size of an example."""
_PLACES = 64
_MARGIN = 24  # pixels around the patient


@dataclass(frozen=True, kw_only=True)
class Example:
    """One slice, or twins that differ by a few lesions.

    Attributes:
        planes: `[twin, plane, row, column]`: the `Estimates`, the truth, the metal's share and the field.
        at_metal: `[place, 2]`, pixels to centre patches on. Likewise `in_tissue` and `at_lesions`.
        pixel_mm: A scalar.
        linear_error: See `SimulatedScan.error_of`.
    """

    planes: Tensor
    at_metal: Tensor
    in_tissue: Tensor
    at_lesions: Tensor
    pixel_mm: Tensor
    linear_error: Tensor

    @classmethod
    def of(cls, scan: SimulatedScan, estimates: Estimates, random: np.random.Generator) -> Example:
        planes = torch.stack([*estimates, scan.truth, scan.share.expand_as(scan.truth), scan.slices.field], 1)
        body = scan.body()
        mask = scan.slices.mask[0]
        patient = (body | mask).numpy()
        narrowest = min(span.stop - span.start for span in bounding_box(patient))
        box = bounding_box(patient, max(_MARGIN, CROP - narrowest))

        def places(where: Tensor) -> Tensor:
            found = (where if where[box].any() else body | mask)[box].nonzero()
            return found[random.integers(len(found), size=_PLACES)]

        return cls(
            planes=planes[..., box[0], box[1]].half().contiguous(),
            at_metal=places(mask & dilate(~mask)),
            in_tissue=places(scan.tissue()),
            at_lesions=places(scan.truth[0] != scan.truth[-1]),
            pixel_mm=torch.tensor(scan.grid.pixel_mm[0]),
            linear_error=scan.error_of(estimates.linear),
        )
