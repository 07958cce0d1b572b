"""The biases that truncation can leave inside a circular field of measurement.

A scanner fills the rays outside its field by a rule that we are not told. Whatever its error, the image inside is the
truth plus that error's FBP. For an error that is `cos(k a)` at view angle `a` on all rays farther out than `s`, the FBP
at radius `r < s` and angle `phi` is proportional to

    t^k cos(k phi) / sqrt(s^2 - r^2),  t = r / (s + sqrt(s^2 - r^2)).

A few values of `s` for each `k` span these smooth biases, and cannot mimic anatomy.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .geometry import Grid, centred

_BEYOND = (0.003, 0.015, 0.04, 0.1, 0.25, 0.6, 1.5)  # s - R, as shares of the field's radius R
_ORDERS = 13
_ANGLES = 256
_RADII = 192
_LAG = 8
_TYPICAL_ERROR = 0.015  # residuals beyond this are anatomy, and count by their sign alone


def _sum(profiles: Tensor, coefficients: Tensor) -> Tensor:
    return torch.fft.irfft(torch.einsum("krd,nkd->nrk", profiles, coefficients), _ANGLES, norm="forward")


def _robust_fit(profiles: Tensor, area: np.ndarray, target: Tensor, usable: Tensor, ridge: float) -> Tensor:
    """Minimises Huber's measure by repeated least squares on the clipped residual, each angular order by itself."""
    basis = profiles.real.double().cpu().numpy()
    weighted = (area * basis).transpose(0, 2, 1)
    solver = torch.tensor(np.linalg.solve(weighted @ basis + ridge * np.eye(basis.shape[2]), weighted)).to(profiles)

    def solve(polar: Tensor) -> Tensor:
        return torch.einsum("kdr,nrk->nkd", solver, torch.fft.rfft(polar * usable, norm="forward")[..., :_ORDERS])

    coefficients = solve(target.clamp(-1, 1))
    for limit in np.geomspace(1, _TYPICAL_ERROR, 15).tolist() + [_TYPICAL_ERROR] * 10:
        coefficients += 1.5 * solve((target - _sum(profiles, coefficients)).clamp_(-limit, limit))
    return coefficients


class InteriorBiases:
    """Fits and draws biases. A bias is held as complex coefficients `[slice, order, distance]`."""

    def __init__(self, grid: Grid, centre: tuple[float, float], radius_mm: float, device: torch.device) -> None:
        # Radii crowd toward the rim, where a bias is steep. The last pixel is not read: it mixes with the padding.
        place = (np.arange(_RADII) + 0.5) / _RADII
        radii_mm = radius_mm * np.sin(place * np.pi / 2)
        depth_mm = radius_mm - radii_mm
        band_mm = min(1, radius_mm / 60) * np.array([2, 12])
        self._rim = torch.tensor(
            np.gradient(radii_mm) * (depth_mm > band_mm[0]) * (depth_mm < band_mm[1]), device=device
        )[:, None]
        last_mm = max(radius_mm - 1.3 * max(grid.pixel_mm), radius_mm / 2)
        self._rise_radii = (
            np.searchsorted(radii_mm, [last_mm, last_mm - 2 * max(grid.pixel_mm), 0.85 * last_mm]) - 1
        ).tolist()
        area = radii_mm * np.gradient(radii_mm) * (radii_mm < last_mm)
        self._area = area[:, None] / area.sum()
        outer = radius_mm * (1 + np.array(_BEYOND))
        radii = radii_mm.clip(max=last_mm)[:, None]
        root = np.sqrt(outer**2 - radii**2)
        orders = np.arange(_ORDERS)[:, None, None]
        profiles = (radii / (outer + root)) ** orders / root
        norms = np.sqrt((self._area * profiles[0] ** 2).sum(0))
        profiles /= norms * (1 + orders / 4)
        bands = (np.eye(len(outer))[:, [0, 2]] - np.eye(len(outer))[:, [5]]) * norms[:, None] / norms[0]
        self._bands = torch.tensor(bands, device=device).to(torch.complex64)
        self._profiles = torch.tensor(profiles, device=device).to(torch.complex64)

        angle = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
        right = (centre[1] + radii_mm[:, None] * np.cos(angle)) / (grid.size_mm[1] / 2)
        down = (centre[0] + radii_mm[:, None] * np.sin(angle)) / (grid.size_mm[0] / 2)
        self._to_polar = torch.tensor(np.stack([right, down], -1)[None], dtype=torch.float32, device=device)
        y, x = (centred(n, mm) - at for n, mm, at in zip(grid.shape, grid.pixel_mm, centre, strict=True))
        turn = (np.arctan2(y[:, None], x) / (2 * np.pi) % 1 * _ANGLES + 0.5) / (_ANGLES + 1)
        out = np.arcsin((grid.distance_mm(centre) / radius_mm).clip(max=1)) * 2 / np.pi
        self._from_polar = torch.tensor(np.stack([turn, out], -1)[None] * 2 - 1, dtype=torch.float32, device=device)

    def _polar(self, images: Tensor) -> Tensor:
        """Images on the grid as `[slice, radius, angle]`."""
        return functional.grid_sample(images[None].float(), self._to_polar, align_corners=False)[0]

    def fit(self, differences: Tensor, valid: Tensor) -> Tensor:
        """The biases that best explain the valid pixels of `differences`, a scan minus an estimate of its truth."""
        return _robust_fit(
            self._profiles, self._area, self._polar(differences * valid), self._polar(valid) > 0.999, 1e-6
        )

    def fit_flat(self, scans: Tensor, valid: Tensor) -> Tensor:
        """The biases without which the scans are flattest along the radius. This needs no estimate, and is coarser.

        Slopes say nothing of a constant, so only errors that end near the field are allowed.
        """
        polar, usable = self._polar(scans * valid), self._polar(valid) > 0.999
        slopes, profiles = (a[:, _LAG:] - a[:, :-_LAG] for a in (polar, self._profiles @ self._bands))
        usable = usable[:, _LAG:] & usable[:, :-_LAG]
        return _robust_fit(profiles, self._area[_LAG:], slopes, usable, 1e-5) @ self._bands.T

    def rise_at_rim(self, images: Tensor) -> Tensor:
        """How much brighter the rim is than the image just within, at least, along the brightest 15 degrees of it."""
        last, near, inner = self._polar(images)[:, self._rise_radii].unbind(1)
        return (last - inner).minimum(2 * (near - inner)).repeat(1, 2).unfold(1, _ANGLES // 24, 1).amin(2).amax(1)

    def at_rim(self, coefficients: Tensor, tissue: Tensor) -> Tensor:
        """Each bias's mean in the tissue just inside the rim."""
        weight = self._polar(tissue) * self._rim
        return (_sum(self._profiles, coefficients) * weight).sum((1, 2)) / weight.sum((1, 2)).clamp(min=1e-6)

    def draw(self, coefficients: Tensor) -> Tensor:
        """The biases on the grid. Outside the field each repeats its value at the rim."""
        polar = _sum(self._profiles, coefficients)
        closed = torch.cat([polar, polar[..., :1]], -1)
        return functional.grid_sample(closed[None], self._from_polar, padding_mode="border", align_corners=False)[0]
