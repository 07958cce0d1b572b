"""A scan's measured rays, thinned to what a coarse grid can resolve."""

import dataclasses

import numpy as np
from torch import Tensor
from torch.nn import functional

from .geometry import Rays
from .redundancy import Sweep
from .resampling import lanczos


class CoarseRays:
    """Keeps some of the views and merges neighbouring bins.

    Args:
        used: `[view, bin]`, true for the rays that matter. Views and outer bins with none are left out.
        pixel_mm: The pitch to aim for at the isocentre.
        step: The angle between views to aim for.
    """

    def __init__(self, rays: Rays, used: np.ndarray, pixel_mm: float, step: float) -> None:
        angles, views, bins = np.array(rays.angles), np.flatnonzero(used.any(1)), np.flatnonzero(used.any(0))
        sweep = Sweep.of(dataclasses.replace(rays, angles=tuple(angles[views])))
        self._views = views[sweep.order[:: max(1, round(step / sweep.step))]].tolist()
        span = int(bins[-1] + 1 - bins[0])
        self._group = int(np.clip(round(pixel_mm / rays.centre_bin_mm), 1, max(1, span // 2)))
        count = max(2, span // self._group)
        first = min(bins[0], rays.bins - count * self._group)
        self._bins = slice(first, first + count * self._group)
        self.rays = dataclasses.replace(
            rays,
            angles=tuple(angles[self._views].tolist()),
            bins=count,
            bin_mm=rays.bin_mm * self._group,
            offset_mm=float(rays.detector_mm[self._bins].mean()),
        )
        self._matrix = lanczos(self.rays.detector_mm, self.rays.bin_mm, rays.detector_mm, rays.bin_mm, "cpu").T

    def resample(self, sinograms: Tensor) -> Tensor:
        """Values on the coarse rays, as sharp as those can hold."""
        return sinograms[:, self._views] @ self._matrix.to(sinograms.device)

    def share(self, flags: Tensor) -> Tensor:
        """The share of each coarse ray's fine rays that are flagged."""
        return functional.avg_pool1d(flags[:, self._views, self._bins].float(), self._group)
