"""Correct slices with metal, whatever they were reconstructed from: LSR, the refiner, and the guard on both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..prior.checks import misfit_hu
from ..prior.prior import Prior
from ..record import SliceRecord, slice_records
from ..settings import METAL_METHODS, Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, bounding_box
from ..tomo.resampling import blur, dilate, masked_blur
from ..tomo.units import HU_PER_WATER, hounsfield
from .baselines import nmar
from .reconstruction import Reconstructor, Slices
from .refiner import Estimates, Refiner
from .search import PriorSearch
from .segmentation import MetalFinder
from .streaks import casts_streaks
from .trace import Trace, virtual_rays

TISSUE = 0.6  # relative to water
MOST_LOST = 0.6
"""A pixel that has lost a larger share of its rays says nothing about the prior."""
LEAST_EVIDENCE_MM2 = 400.0  # of pixels that do
WORST_MISFIT_HU = 80.0  # over 99% of the training examples stay under this, and up to it LSR still beats interpolation
CUPPING_MM = 20.0  # the sigma of what counts as smooth
NMAR_MOST_LOST = 0.4
"""NMAR needs the tissue to keep most of its rays: beyond this mean share, it removes more anatomy than streaks."""
FAINT_ARTIFACT_HU = 20.0  # of `_artifact_hu`: sharpened or brightened bone that passed for metal gave up to 17
PLAIN_ARTIFACT_HU = 30.0  # below it a correction may add as much error as it removes, unless streaks are seen
MOST_REPLACED = 0.99  # in the map of generated rays, 100% stands for anatomy outside the field
DIMMEST_IMPLANT = 2.5  # relative to water: what the refiner keeps below this is bone
STILL_METAL = 3.0  # likewise: a spur that stays above this, once its streak is gone, is metal
REFINER_MARGIN = 24  # pixels around the patient; farther out there is only air and couch
STRONG_STREAKS = 0.05  # relative to water: in the air, stronger ones leave a speckle that only the refiner removes
_CELL = 8  # pixels, over which means are taken


class Networks(NamedTuple):
    """What the method `lsr` has learned."""

    prior: Prior
    refiner: Refiner


@dataclass(frozen=True)
class Corrected:
    """Corrected slices `[slice, row, column]`.

    Attributes:
        tissue: The slices without their metal and streaks, relative to water.
        kept: Where the scan's own value is right: in the implant, and in anything else as dense.
        implant: The implant without its glow.
        lost: The share of each pixel's rays that were replaced.
        changed: `[slice, 1, 1]`, false where nothing helps. The images of those slices are the scan's.
        records: One for each changed slice.
        without_streaks: The slices that would be as good uncorrected.
    """

    tissue: Tensor
    kept: Tensor
    implant: Tensor
    lost: Tensor
    changed: Tensor
    records: list[SliceRecord]
    without_streaks: list[int]


class MetalCorrector:
    """Corrects the slices of one scan by the settings' method.

    Args:
        networks: `None` for a classical method.
        body: Where the patient lies on the grid, in any slice. Likewise `metal`.
        obey: The user said what is metal, so that is the implant, and is corrected even where no streaks are seen.
        roll: See `Stack.roll`.
        cupped: The slices come from truncated rays. The prior removes their smooth bias, which is no misfit.

    Attributes:
        searcher: Gives the order of the slices; `None` for a classical method.
    """

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        networks: Networks | None,
        grid: Grid,
        body: np.ndarray,
        metal: np.ndarray,
        *,
        obey: bool,
        roll: float = 0,
        cupped: bool = False,
    ) -> None:
        self._backend = backend
        self._grid = grid
        self._obey = obey
        self._cupped = cupped
        self._method = settings.method_for(METAL_METHODS)
        self.projector = backend.projector(grid, virtual_rays(grid))
        self.searcher = None
        if networks:
            self._reconstructor = Reconstructor(backend, self.projector)
            self._search = PriorSearch(networks.prior, settings, backend, grid, body, metal, roll)
            self.searcher = self._search.searcher
            self._refiner = networks.refiner

    def masks(self, finder: MetalFinder, scan: Tensor, indices: list[int]) -> Tensor:
        """The finder's masks, with the spurs that stay dense without the rays through the rest. A streak vanishes."""
        mask = self._backend.tensor(np.stack([finder.mask(index) for index in indices]))
        bright = self._backend.tensor(np.stack([finder.with_spurs(index) for index in indices]))
        long_spurs = bright & ~dilate(mask, 2)
        if (rows := long_spurs.flatten(1).any(1)).any():
            linear = Trace(self.projector, mask[rows]).inpaint(scan[rows])
            mask[rows] |= bright[rows] & dilate(long_spurs[rows] & (blur(linear, 0.5) > STILL_METAL), 4)
        return mask

    def __call__(self, slices: Slices, indices: list[int]) -> Corrected:
        if self._method == "lsr":
            return self._refined(slices, indices)
        trace = Trace(self.projector, slices.mask)
        lost = trace.lost().clamp_(max=MOST_REPLACED)
        records = slice_records(indices, "metal", self._method)
        tissue = _nmar(slices.scan, trace) if self._method == "nmar" else trace.inpaint(slices.scan)
        changed = slices.mask.new_ones(len(indices), 1, 1)
        return Corrected(tissue, slices.mask, slices.mask, lost, changed, records, [])

    def _refined(self, slices: Slices, indices: list[int]) -> Corrected:
        estimates, steps = self._reconstructor.estimates(slices.on_usual_scale(), self._search, indices)
        misfits_hu, evidence_mm2 = self._evidence(estimates.inpainted, estimates.prior, estimates.lost)
        fits = ((misfits_hu <= WORST_MISFIT_HU) & (evidence_mm2 >= LEAST_EVIDENCE_MM2)).tolist()
        tissue = estimates.inpainted + estimates.recovered
        kept = slices.mask.clone()
        pixel_mm = float(np.mean(self._grid.pixel_mm))
        records = []
        without_streaks = []
        for row, record in enumerate(slice_records(indices, "metal", "lsr", misfits_hu, steps)):
            if fits[row]:
                box = (slice(row, row + 1), *_refiner_box(estimates, slices.mask, row))
                tissue[box], dense = self._refiner.refine(Estimates(*(plane[box] for plane in estimates)), pixel_mm)
                kept[box] = dense > 0
                records.append(record)
                artifact_hu = _artifact_hu(estimates, tissue, kept, row, self._grid)
                faint = artifact_hu < PLAIN_ARTIFACT_HU and not self._obey
                if faint and (artifact_hu < FAINT_ARTIFACT_HU or not self._shows_streaks(slices, row)):
                    without_streaks.append(record.index)
            elif self._nmar_helps(slices, estimates, row):
                tissue[row] = _nmar(slices.scan[row, None], Trace(self.projector, slices.mask[row, None]))[0]
                records += slice_records([record.index], "metal", "nmar")
            else:
                tissue[row] = slices.scan[row]
        implant = kept & (slices.scan >= DIMMEST_IMPLANT) & dilate(slices.mask, REFINER_MARGIN)
        if slices.linear is not None:  # Beyond the mask, the measured rays tell metal from glow.
            implant &= dilate(slices.mask) | (slices.linear >= DIMMEST_IMPLANT)
        if self._obey:
            kept |= slices.mask
            implant = slices.mask
        changed = self._backend.tensor(np.isin(indices, [record.index for record in records]))[:, None, None]
        lost = estimates.lost.clamp(max=MOST_REPLACED)
        return Corrected(tissue, kept, implant, lost, changed, records, without_streaks)

    def _evidence(self, images: Tensor, prior: Tensor, lost: Tensor) -> tuple[Tensor, Tensor]:
        """For each slice, the prior's misfit in HU to the tissue that kept enough rays, and that tissue's mm²."""
        trusted = (images > TISSUE) & (lost < MOST_LOST)
        area_mm2 = trusted.sum((1, 2)) * float(np.prod(self._grid.pixel_mm))
        difference = (images - prior) * trusted
        pixel_mm = min(self._grid.pixel_mm)
        if self._cupped:
            difference -= masked_blur(difference, trusted, CUPPING_MM / pixel_mm, 0.01)
        return misfit_hu(difference, trusted, pixel_mm), area_mm2

    def _nmar_helps(self, slices: Slices, estimates: Estimates, row: int) -> bool:
        """Judged on the scan alone, since the prior was rejected."""
        tissue = (estimates.linear[row] > TISSUE) & ~slices.mask[row]
        if not (tissue.any() and estimates.lost[row][tissue].mean() <= NMAR_MOST_LOST):
            return False
        return self._obey or self._shows_streaks(slices, row)

    def _shows_streaks(self, slices: Slices, row: int) -> bool:
        hu = hounsfield(slices.scan[row]).cpu().numpy()
        return casts_streaks(hu, slices.mask[row].cpu().numpy(), self._grid.pixel_mm)


def _artifact_hu(estimates: Estimates, tissue: Tensor, kept: Tensor, row: int, grid: Grid) -> float:
    """The RMS of the correction as far as the fitted hardening confirms it, in the 10 cm² of tissue with the most."""
    scan = estimates.scan[row]
    counted = (tissue[row] > TISSUE) & (estimates.unreadable[row] == 0) & ~dilate(kept[row], 2)
    agreement = ((tissue[row] - scan) * (estimates.softened[row] - scan)).clamp_(min=0) * counted
    cells = functional.avg_pool2d(agreement[None], _CELL).flatten()
    count = int(np.clip(1000 / (_CELL**2 * np.prod(grid.pixel_mm)), 1, max(len(cells) // 20, 1)))
    return HU_PER_WATER * cells.topk(count).values.mean().sqrt().item()


def _nmar(scan: Tensor, trace: Trace) -> Tensor:
    rays = trace.projector.project(scan)
    return scan + trace.reconstruct(nmar(rays, ~trace.rays, trace.mask, trace.projector) - rays)


def _refiner_box(estimates: Estimates, mask: Tensor, row: int) -> list[slice]:
    """Rows and columns that hold the patient, the metal and strong streaks. A couch's shell is too thin to count."""
    removed = (estimates.scan[row] - estimates.inpainted[row]).abs() * (estimates.unreadable[row] == 0)
    planes = torch.stack([estimates.prior[row].clamp(max=1), mask[row], removed])
    density, metal, streaks = functional.avg_pool2d(planes, _CELL, ceil_mode=True)
    wanted = (density > TISSUE) | (metal > 0) | (streaks > STRONG_STREAKS)
    cells = bounding_box(wanted.cpu().numpy(), REFINER_MARGIN // _CELL)
    return [slice(_CELL * span.start, _CELL * span.stop) for span in cells]
