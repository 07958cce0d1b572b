"""Fill a cone's unmeasured rays. Groups of rows are completed as fans, and guide the rows around them."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..pipelines.run import Run
from ..record import SliceRecord
from ..tomo.geometry import Grid, Rays, tilt_cosines, z_interpolation
from ..tomo.inpainting import interpolate_gaps
from ..tomo.measurement import Measurement, Panel, scratch
from .sinogram import FADE_MM, Filler, past_the_ends

GUIDE_MM = 4.0
_PEDESTAL_MM = 1.0


def row_groups(panel: Panel) -> list[np.ndarray]:
    count = np.clip(round(len(panel) * panel.cone.centre_row_mm / GUIDE_MM), 1, len(panel))
    return np.array_split(np.arange(len(panel)), count)


class MissingRays:
    """Completes the guides when made, and from them any block of views.

    Args:
        values: The panel's values, or a copy whose metal has been replaced.

    Attributes:
        rays: Those that a full scan would have had.
        records: One for each completed guide, whose index counts `heights_mm`.
    """

    def __init__(self, run: Run, panel: Panel, values: np.ndarray) -> None:
        self._run, self._panel, self._values, groups = run, panel, values, row_groups(panel)
        self.heights_mm = np.array([panel.heights_mm[rows].mean() for rows in groups])
        fans = self._fans(groups)
        filler = Filler(run, fans)
        self.completion, self.rays = filler.completion, filler.completion.rays
        self.records: list[SliceRecord] = []
        self._guides = None
        if self.rays == panel.cone.rays and all(row.all() for row in panel.measured):
            run.report([], len(groups))
            return
        self._guides, widen = scratch((len(groups), *self.rays.shape), np.float32), self.completion.widen
        for batch in run.batches(range(len(groups)), self.heights_mm, Grid(self.rays.shape, (1, 1)), filler.searcher):
            given, known = fans.read(batch, run.device)
            rays, records = filler.fill(widen(given), widen(known), batch)
            self._guides[batch] = rays.cpu().numpy()
            self.records += records
            run.report([], len(batch))
        self._to_rows = run.tensor(z_interpolation(panel.heights_mm, self.heights_mm))
        self._tilts = run.tensor(tilt_cosines(self.rays, panel.heights_mm))

    def _fans(self, groups: list[np.ndarray]) -> Measurement:
        """Each group's mean, with the rays shortened to their length in the source's plane."""
        panel, shape = self._panel, (len(groups), *self._panel.cone.rays.shape)
        values, measured = scratch(shape, np.float32), scratch(shape, bool)
        tilts = tilt_cosines(panel.cone.rays, panel.heights_mm)
        for index, rows in enumerate(groups):
            counts = np.zeros(shape[1:], np.float32)
            for row in rows:
                known = panel.measured[row] != 0
                values[index] += np.where(known, self._values[row], 0) * tilts[row]
                counts += known
            values[index] /= counts.clip(1)
            measured[index] = counts > 0
            self._run.report([], 0)
        return Measurement(values, measured, panel.cone.fans(len(groups[0])))

    def views(self, views: slice) -> tuple[Tensor, Tensor]:
        """Every row of some of the full scan's views, in mm of water, and which rays were measured."""
        panel, run = self._panel, self._run
        if self._guides is None:
            return panel.views(views, run.device, self._values)
        guides = run.tensor(self._guides[:, views])
        guide = (self._to_rows @ guides.flatten(1)).view(-1, *guides.shape[1:]).div_(self._tilts).clamp_(min=0)
        if views.start >= panel.values.shape[1]:
            return guide, torch.zeros_like(guide, dtype=torch.bool)
        given, known = panel.views(views, run.device, self._values)
        sides = added_bins(panel.cone.rays, self.rays)
        # A row differs from its guide by a factor. Unlike a difference, that leaves a row of air empty.
        guide += _PEDESTAL_MM
        scanned = guide[..., sides[0] : sides[0] + given.shape[2]]
        gain = interpolate_gaps(((given.clamp(min=0) + _PEDESTAL_MM) / scanned).log_(), known)
        known = functional.pad(known, sides)
        past = past_the_ends(known[:1] if (known == known[:1]).all() else known)
        fade = torch.exp(past * (-self.rays.centre_bin_mm / FADE_MM))
        filled = functional.pad(gain, sides, mode="replicate").mul_(fade).exp_().mul_(guide).sub_(_PEDESTAL_MM)
        return torch.where(known, functional.pad(given, sides), filled), known


def added_bins(scanned: Rays, full: Rays) -> tuple[int, int]:
    """How many bins `full` has before and after those of `scanned`."""
    before = round((scanned.detector_mm[0] - full.detector_mm[0]) / full.bin_mm)
    return before, full.bins - scanned.bins - before


def by_slice(records: list[SliceRecord], heights_mm: np.ndarray, z_mm: np.ndarray) -> list[SliceRecord]:
    """Records that count `heights_mm`, for the slices at `z_mm`: each takes the nearest one that it overlaps."""
    if not records:
        return []
    reach_mm = (np.diff(heights_mm).max(initial=0) + np.diff(z_mm).max(initial=0)) / 2 or np.inf
    apart_mm = abs(z_mm[:, None] - heights_mm[[record.index for record in records]])
    return [
        dataclasses.replace(records[apart.argmin()], index=index)
        for index, apart in enumerate(apart_mm)
        if apart.min() < reach_mm - 1e-6 or len(records) == len(heights_mm)
    ]
