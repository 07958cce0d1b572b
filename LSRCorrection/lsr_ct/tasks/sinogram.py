"""Correct and reconstruct measured sinograms."""

from __future__ import annotations

import time

import numpy as np
import torch
from torch import Tensor

from ..classical.truncation import adt, water_cylinder
from ..detection.metal import solid_metal
from ..errors import LsrError
from ..progress import Progress, silent
from ..record import Record, SliceRecord
from ..result import Result
from ..settings import Settings
from ..tomo.completion import Completion
from ..tomo.geometry import Grid
from ..tomo.inpainting import bridge
from ..tomo.resampling import blur
from ..tomo.scan import ScanGeometry
from ..volumes.volume import Volume
from .metal_rays import LearnedRepair, Traced, body_outline, canvas_for, repair_classically
from .missing_rays import LearnedCompletion
from . import missing_rays
from .run import Run, hounsfield, percent


def correct_sinogram(
    sinogram: np.ndarray,
    geometry: ScanGeometry,
    settings: Settings,
    *,
    size: int,
    measured: np.ndarray | None = None,
    keep_sinogram: bool = False,
    progress: Progress = silent,
) -> Result:
    began = time.perf_counter()
    sinogram = sinogram[None] if sinogram.ndim == 2 else sinogram
    count, grid = len(sinogram), Grid.square(size, settings.fov_mm / size)
    mask = np.broadcast_to(True if measured is None else measured, sinogram.shape)
    run = Run(Record(settings=settings), progress, count)
    positions = np.arange(count) * geometry.slice_mm
    completion = Completion(geometry.rays, 0, np.radians(1.0))
    projector = run.projector(grid, completion.rays)
    voxels, generated = np.zeros((count, size, size), np.float32), np.zeros((count, size, size), np.uint8)
    completed = np.array(sinogram, np.float32) if keep_sinogram else None

    def read(batch: list[int]) -> tuple[Tensor, Tensor]:
        known = completion.widen(run.tensor(mask[batch] != 0))
        rays = completion.widen(run.tensor(sinogram[batch]).float()) / geometry.mu_water_per_mm
        return torch.where(known, rays, 0), known

    indices = list(range(count))
    if settings.metal:
        scans = torch.cat([projector.fbp(read(b)[0], settings.filter) for b in run.batches(indices, positions, grid)])
        metal = np.stack([solid_metal(hu) if settings.threshold_hu is None else hu >= settings.threshold_hu for hu in hounsfield(scans)])
        learned = LearnedRepair(run, canvas_for(run, grid, body_outline(scans), metal.any(0), 0)) if run.learned else None
        for batch in run.batches(indices, positions, grid, learned and learned.searcher):
            traced = Traced(projector, settings.filter, scans[batch], read(batch)[0], run.tensor(metal[batch]))
            none = torch.zeros_like(traced.metal)
            repaired = learned(traced, batch, none, none) if learned else repair_classically(traced, settings.method, batch)
            voxels[batch] = hounsfield(torch.where(traced.metal, traced.scan, repaired.images))
            generated[batch] = percent(traced.lost * ~traced.metal)
            run.report(repaired.records, len(batch))
    else:
        used = completion.widen(run.tensor(mask.any(0)[None]))[0].cpu().numpy()
        filler = LearnedCompletion(run, completion.rays, used, missing_rays.O["zoom"]) if run.learned else None
        for batch in run.batches(indices, positions, grid, filler and filler.searcher):
            rays, known = read(batch)
            if filler:
                rays, records = filler(rays, known, batch, "truncation")
            else:
                rays = {"adt": adt, "water-cylinder": water_cylinder}[settings.method](rays, known, completion.rays)
                records = [SliceRecord(index=i, task="truncation", method=settings.method) for i in batch]
            voxels[batch] = hounsfield(projector.fbp(rays, settings.filter))
            generated[batch] = percent(projector.back_project(blur(~known, (0, 1.0))) / torch.pi)
            if completed is not None:
                completed[batch] = np.where(mask[batch], completed[batch], (completion.scanned(rays) * geometry.mu_water_per_mm).cpu().numpy())
            run.report(records, len(batch))
    spacing = (*grid.pixel_mm, geometry.slice_mm)
    run.record.seconds = time.perf_counter() - began
    return Result(volume=Volume.from_array(voxels, spacing), generated=Volume.from_array(generated, spacing), record=run.record, sinogram=completed)
