"""Correct and reconstruct measured sinograms."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..errors import LsrError
from ..metal.sinogram import MetalInRays
from ..record import Progress, Record, Result, silent
from ..settings import SINOGRAM_FOV_MM, SIZES, Settings
from ..tomo.geometry import Grid, ScanGeometry
from ..tomo.measurement import Measurement
from ..tomo.resampling import blur
from ..truncation.sinogram import Filler
from ..volume.volume import Volume
from .run import Run, hounsfield, percent


def output_grid(size: int, fov_mm: float | None) -> Grid:
    if not SIZES[0] <= size <= SIZES[1]:
        raise LsrError(f"The image would be {size} pixels wide. Give a size from {SIZES[0]} to {SIZES[1]}.")
    return Grid.square(size, (fov_mm or SINOGRAM_FOV_MM) / size)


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
    """Complete a sinogram and reconstruct it in HU, on `size` x `size` pixels over `settings.fov_mm`.

    Rays that a full scan would have had beyond the detector, or between and after the views, are completed too.

    Args:
        sinogram: `[slice, view, bin]` of line integrals.
        settings: With `metal`, the rays through metal are found and replaced.
        measured: True for the rays to keep; of the sinogram's shape, or one slice's.
        keep_sinogram: Return the completed sinogram as well.
    """
    began = time.perf_counter()
    grid = output_grid(size, settings.fov_mm)
    original = measurement = Measurement(sinogram, measured, geometry)
    count = len(original)
    run = Run(Record(settings=settings), progress, count * (1 + settings.metal))
    completed = np.array(original.values, np.float32) if keep_sinogram or settings.metal else original.values
    in_rays = MetalInRays(run, original, grid) if settings.metal else None
    if in_rays:
        in_rays.replace(completed)
        measurement = Measurement(completed, measured, geometry)

    filler = Filler(run, measurement)
    completion = filler.completion
    projector = run.projector(grid, completion.rays)
    seen = run.tensor(grid.distance_mm() < abs(completion.rays.distances_mm).max())
    voxels, generated = np.empty((count, size, size), np.float32), np.empty((count, size, size), np.uint8)
    implant = np.zeros_like(generated)
    for batch in run.batches(range(count), original.positions_mm, grid, filler.searcher):
        given, known = measurement.read(batch, run.device)
        rays, records = filler.fill(completion.widen(given), completion.widen(known), batch)
        if keep_sinogram:
            measurement.replace(completed, batch, completion.scanned(rays), ~known)
        images = projector.fbp(rays, settings.filter)
        lost = torch.zeros_like(images)
        if records:
            lost = projector.back_project(blur(~completion.widen(known), (0, 1.0))) / torch.pi
        if in_rays and (found := {row: pair for row, index in enumerate(batch) if (pair := in_rays.found(index))}):
            replaced = projector.fbp(completion.widen(original.read(batch, run.device)[0] - given), settings.filter)
            for row, pair in found.items():
                metal, crossing = map(run.tensor, pair)
                implant[batch[row]] = pair[0]
                images[row] += replaced[row] * metal
                lost[row] = (lost[row] + crossing) * ~metal
        voxels[batch], generated[batch] = hounsfield(images * seen), percent(lost * seen)
        run.report(records, len(batch))

    run.record.finish(time.perf_counter() - began)
    spacing = (*grid.pixel_mm, geometry.slice_mm)
    return Result(
        volume=Volume.from_array(voxels, spacing),
        generated=Volume.from_array(generated, spacing),
        metal=Volume.from_array(implant, spacing) if in_rays else None,
        record=run.record,
        sinogram=completed if keep_sinogram else None,
    )
