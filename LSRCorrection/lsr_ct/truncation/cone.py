"""Fill a cone's unmeasured rays. Groups of rows are completed as fans, and guide the rows around them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..record import Advance
from ..tomo.backends import Backend
from ..tomo.completion import Completion
from ..tomo.geometry import tilt_cosines, z_interpolation
from ..tomo.inpainting import interpolate_gaps
from ..tomo.measurement import Measurement, Panel, scratch
from .sinogram import FADE_MM, past_the_ends

GUIDE_MM = 4.0  # the height of a group of rows, at the isocentre
_PEDESTAL_MM = 1.0  # of water; it keeps the ratio of two rays through air finite


def row_groups(panel: Panel) -> list[np.ndarray]:
    count = np.clip(round(len(panel) * panel.cone.centre_row_mm / GUIDE_MM), 1, len(panel))
    return np.array_split(np.arange(len(panel)), count)


def guide_heights_mm(panel: Panel) -> np.ndarray:
    return np.array([panel.heights_mm[rows].mean() for rows in row_groups(panel)])


def guide_fans(panel: Panel, values: np.ndarray, advance: Advance) -> Measurement:
    """Each group's mean, with the rays shortened to their length in the source's plane.

    Args:
        values: The panel's values, or a copy whose metal has been replaced.
    """
    groups = row_groups(panel)
    shape = (len(groups), *panel.cone.rays.shape)
    means = scratch(shape, np.float32)
    measured = scratch(shape, bool)
    tilts = tilt_cosines(panel.cone.rays, panel.heights_mm)
    for index, rows in enumerate(groups):
        counts = np.zeros(shape[1:], np.float32)
        for row in rows:
            known = panel.measured[row] != 0
            means[index] += np.where(known, values[row], 0) * tilts[row]
            counts += known
        means[index] /= counts.clip(1)
        measured[index] = counts > 0
        advance(0)
    return Measurement(means, measured, panel.cone.fans(len(groups[0])))


class MissingRays:
    """Completes any block of views from the guides.

    Args:
        values: As for `guide_fans`.
        guides: The completed fans on the rays of `completion`, in mm of water; `None` if no ray is missing.
    """

    def __init__(
        self, panel: Panel, values: np.ndarray, completion: Completion, guides: np.ndarray | None, backend: Backend
    ) -> None:
        self._panel = panel
        self._values = values
        self._guides = guides
        self._backend = backend
        self.completion = completion
        self._to_rows = backend.tensor(z_interpolation(panel.heights_mm, guide_heights_mm(panel)))
        self._tilts = backend.tensor(tilt_cosines(completion.rays, panel.heights_mm))

    def views(self, views: slice) -> tuple[Tensor, Tensor]:
        """Every row of some of the full scan's views, in mm of water, and which rays were measured."""
        panel = self._panel
        backend = self._backend
        if self._guides is None:
            return panel.views(views, backend.device, self._values)
        guides = backend.tensor(self._guides[:, views])
        guide = (self._to_rows @ guides.flatten(1)).view(-1, *guides.shape[1:]).div_(self._tilts).clamp_(min=0)
        if views.start >= panel.values.shape[1]:
            return guide, torch.zeros_like(guide, dtype=torch.bool)
        given, known = panel.views(views, backend.device, self._values)
        sides = self.completion.added_bins
        # A row differs from its guide by a factor. Unlike a difference, that leaves a row of air empty.
        guide += _PEDESTAL_MM
        scanned = guide[..., sides[0] : sides[0] + given.shape[2]]
        gain = interpolate_gaps(((given.clamp(min=0) + _PEDESTAL_MM) / scanned).log_(), known)
        known = functional.pad(known, sides)
        past = past_the_ends(known[:1] if (known == known[:1]).all() else known)
        fade = torch.exp(past * (-self.completion.rays.centre_bin_mm / FADE_MM))
        filled = functional.pad(gain, sides, mode="replicate").mul_(fade).exp_().mul_(guide).sub_(_PEDESTAL_MM)
        return torch.where(known, functional.pad(given, sides), filled), known
