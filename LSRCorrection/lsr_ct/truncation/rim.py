"""The edge of a finished scan's field, and the bright rim that truncation may leave there."""

import torch
from torch import Tensor

from ..prior.prior import TAUGHT_RANGE
from ..tomo.geometry import Grid
from ..tomo.interior import InteriorBiases
from ..tomo.resampling import blur, grow
from .field import Field

FAINTEST_RIM = 0.2  # scans without one gave up to 0.13
_SATURATED = TAUGHT_RANGE[1] - 0.1


class FieldEdge:
    """Fits and removes biases inside a field. `known` marks its pixels."""

    def __init__(self, grid: Grid, field: Field, known: Tensor) -> None:
        self.known, self._circular = known, field.circular
        self.biases = InteriorBiases(grid, field.centre, field.radius_mm, known.device)
        depth = (field.radius_mm - grid.distance_mm(field.centre)) / max(grid.pixel_mm)
        self._depth = torch.from_numpy(depth).to(known.device)

    def valid(self, scan: Tensor) -> Tensor:
        """The pixels that neither end of the grey scale has cut off."""
        return self.known & (scan > scan.amin((1, 2), keepdim=True).clamp(max=0)) & (scan < _SATURATED)

    def unbiased(self, scan: Tensor, fit: Tensor, stand_in: Tensor) -> Tensor:
        """The scan without a fitted bias. `stand_in` replaces the last pixels of a steep or clipped rim."""
        bias, saturated = self.biases.draw(fit), scan > _SATURATED
        share = ((5 - self._depth) / 2).clamp(0, 1) * (bias.abs() / 0.6).clamp(max=1)
        share = share.maximum(grow(saturated) & (self._depth < 5 + 5 * (bias > 1)))
        is_metal = saturated & (scan == scan.amax((1, 2), keepdim=True))
        return torch.lerp(scan - bias * ~is_metal, stand_in, share).clamp(min=TAUGHT_RANGE[0])

    def has_rim(self, scan: Tensor) -> bool:
        """Whether any of these slices was reconstructed without extrapolating its truncated rays."""
        if not self._circular or self.biases.rise_at_rim(scan).max() < FAINTEST_RIM:
            return False
        return bool(self.biases.at_rim(self.biases.fit_flat(scan, self.valid(scan)), scan > 0.5).max() > FAINTEST_RIM)

    def flattened(self, scan: Tensor) -> Tensor:
        """The scan without its rim, by nothing learned."""
        valid = self.valid(scan)
        fit = self.biases.fit_flat(scan, valid)
        return self.unbiased(scan, fit, _nearby(scan - self.biases.draw(fit), valid & (self._depth > 5)))

    def feathered(self, scan: Tensor) -> Tensor:
        """The scan continued a few pixels past the edge, so that no filter mistakes the edge for a streak."""
        return torch.where(self.known, scan, _nearby(scan.clamp(max=2), self.known))


def _nearby(values: Tensor, where: Tensor) -> Tensor:
    """The local mean of the marked pixels, fading to zero some ten pixels from them."""
    return blur(values * where, 4.0) / blur(where, 4.0).clamp(min=0.02)
