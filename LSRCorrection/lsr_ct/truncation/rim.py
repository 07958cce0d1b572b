"""The edge of a finished scan's field, and the bright rim that truncation may leave there."""

from functools import cached_property, lru_cache

import torch
from torch import Tensor

from ..prior.prior import TRAINED_RANGE
from ..tomo.geometry import Grid
from ..tomo.interior import InteriorBiases
from ..tomo.resampling import dilate, masked_blur
from .field import Field

FAINTEST_RIM = 0.2  # scans without one gave up to 0.13
_SATURATED = TRAINED_RANGE[1] - 0.1
CENTRE_STEP_MM = 0.25  # slices whose centres differ by less share one family of biases

_biases = lru_cache(maxsize=2)(InteriorBiases)


class FieldEdge:
    """Fits and removes biases inside a field. `known` marks its pixels."""

    def __init__(self, grid: Grid, field: Field, known: Tensor) -> None:
        self.known, self._grid, self._field = known, grid, field

    @cached_property
    def biases(self) -> InteriorBiases:
        down, right = (round(at / CENTRE_STEP_MM) * CENTRE_STEP_MM for at in self._field.centre)
        return _biases(self._grid, (down, right), self._field.radius_mm, self.known.device)

    @cached_property
    def _depth(self) -> Tensor:
        """In pixels, inside the circle where the rays end."""
        depth_mm = self._field.radius_mm - self._grid.distance_mm(self._field.centre)
        return torch.from_numpy(depth_mm / max(self._grid.pixel_mm)).to(self.known.device)

    def valid(self, scan: Tensor) -> Tensor:
        """The pixels that neither end of the grey scale has cut off."""
        return self.known & (scan > _floor(scan)) & (scan < _SATURATED)

    def unbiased(self, scan: Tensor, fit: Tensor, stand_in: Tensor) -> Tensor:
        """The scan without a fitted bias. `stand_in` replaces the last pixels of a steep or clipped rim."""
        bias, saturated = self.biases.draw(fit), scan > _SATURATED
        share = ((5 - self._depth) / 2).clamp(0, 1) * (bias.abs() / 0.6).clamp(max=1)
        share = share.maximum(dilate(saturated) & (self._depth < 5 + 5 * (bias > 1)))
        is_metal = saturated & (scan == scan.amax((1, 2), keepdim=True))
        unbiased = scan - bias * ~is_metal
        # Air that the grey scale cut off lay lower than it reads, so taking a dark bias off must not lift it.
        unbiased = torch.where(scan > _floor(scan), unbiased, unbiased.minimum(stand_in.maximum(scan)))
        return torch.lerp(unbiased, stand_in, share).clamp(min=TRAINED_RANGE[0])

    def has_rim(self, scan: Tensor) -> bool:
        """Whether any of these slices was reconstructed without extrapolating its truncated rays."""
        if not self._field.circular or self.biases.rise_at_rim(scan).max() < FAINTEST_RIM:
            return False
        return bool(self.biases.at_rim(self.biases.fit_flat(scan, self.valid(scan)), scan > 0.5).max() > FAINTEST_RIM)

    def flattened(self, scan: Tensor) -> Tensor:
        """The scan without its rim, by nothing learned."""
        valid = self.valid(scan)
        fit = self.biases.fit_flat(scan, valid)
        return self.unbiased(scan, fit, _nearby(scan - self.biases.draw(fit), valid & (self._depth > 5)))

    def smoothed(self, scan: Tensor, sigma_mm: float) -> Tensor:
        """A Gaussian blur that takes nothing from beyond the edge."""
        sigma = sigma_mm / self._grid.pixel_mm[0], sigma_mm / self._grid.pixel_mm[1]
        return masked_blur(scan, self.known, sigma)


def _floor(scan: Tensor) -> Tensor:
    return scan.amin((1, 2), keepdim=True).clamp(max=0)


def _nearby(values: Tensor, where: Tensor) -> Tensor:
    """The local mean of the marked pixels, fading to zero some ten pixels from them."""
    return masked_blur(values, where, 4.0, 0.02)
