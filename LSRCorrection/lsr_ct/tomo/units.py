"""The engine's units, and the conversions between them. Free of torch: they take arrays, tensors and numbers.

An *image* is `[slice, row, column]` of attenuation relative to water, so air is 0 and water 1. Its line integrals, a
*sinogram* `[slice, view, bin]`, are therefore in mm of water. Users have HU, and -log(I / I0) with no unit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", np.ndarray, "Tensor", float)

HU_PER_WATER = 1000
"""Turns a *difference* of attenuation into one in HU."""


def hounsfield(images: Values) -> Values:
    """HU = 1000 (f - 1), for the attenuation f relative to water.

    >>> hounsfield(np.array([0.0, 1.0, 2.5]))
    array([-1000.,     0.,  1500.])
    """
    return (images - 1) * HU_PER_WATER


def attenuation(hu: Values) -> Values:
    """f = 1 + HU / 1000, the inverse of `hounsfield`.

    >>> attenuation(-1000.0), attenuation(500.0)
    (0.0, 1.5)
    """
    return hu / HU_PER_WATER + 1


def water_mm(line_integrals: Values, mu_water_per_mm: float) -> Values:
    """The length of water that weakens a ray as much: -log(I / I0) / mu_water.

    >>> water_mm(4.0, 0.02)
    200.0
    """
    return line_integrals / mu_water_per_mm


def line_integrals(sinograms_mm: Values, mu_water_per_mm: float) -> Values:
    """-log(I / I0), the inverse of `water_mm`."""
    return sinograms_mm * mu_water_per_mm


def percent(shares: Tensor) -> np.ndarray:
    """Shares as the map of generated rays stores them: whole numbers from 0 to 100, in uint8."""
    return (shares * 100).round_().clamp_(0, 100).byte().cpu().numpy()
