"""Correct and reconstruct measured sinograms."""

from __future__ import annotations

import time

import numpy as np
import torch
from torch import Tensor

from ..errors import LsrError
from ..progress import Progress, silent
from ..record import Record, SliceRecord
from ..result import Result
from ..settings import TRUNCATION_METHODS, Settings
from ..tomo.completion import Completion
from ..tomo.geometry import Grid
from ..tomo.resampling import blur
from ..tomo.scan import ScanGeometry
from ..volumes.volume import Volume
from .measurement import Measurement
from .missing_rays import LearnedCompletion, complete_classically
from .run import Run, hounsfield, percent, slice_records
from .sinogram_metal import MetalInRays, find_metal

PATIENT_RADIUS_MM = 256.0
SPARSE_STEP = np.radians(1.0)
SIZES = 8, 4096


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
    if not SIZES[0] <= size <= SIZES[1]:
        raise LsrError(f"The image would be {size} pixels wide. Give a size from {SIZES[0]} to {SIZES[1]}.")
    original = measurement = Measurement(sinogram, measured, geometry)
    count, grid = len(original), Grid.square(size, settings.fov_mm / size)
    run = Run(Record(settings=settings), progress, count * (1 + settings.metal))
    completed = np.array(original.values, np.float32) if keep_sinogram or settings.metal else original.values
    crossing, with_metal = np.zeros(completed.shape if settings.metal else (0,), bool), []
    if settings.metal:
        with_metal = MetalInRays(run, original, grid.pixel_mm[0]).replace(completed, crossing)
        measurement = Measurement(completed, measured, geometry)

    filler = _Filler(run, measurement)
    completion = filler.completion
    projector = run.projector(grid, completion.rays)
    seen = run.tensor(grid.distance_mm() < abs(completion.rays.distances_mm).max())
    voxels, generated = np.empty((count, size, size), np.float32), np.empty((count, size, size), np.uint8)
    for batch in run.batches(range(count), np.arange(count) * geometry.slice_mm, grid, filler.searcher):
        given, known = measurement.read(batch, run.device)
        rays, records = filler.fill(completion.widen(given), completion.widen(known), batch)
        if keep_sinogram:
            measurement.replace(completed, batch, completion.scanned(rays), ~known)
        images, metal = projector.fbp(rays, settings.filter), torch.zeros_like(seen)
        if set(batch) & set(with_metal):
            through_metal = completion.widen(original.read(batch, run.device)[0] - given)
            uncorrected = images + projector.fbp(through_metal, settings.filter)
            metal = find_metal(uncorrected * seen, settings.threshold_hu)
            images, known = torch.where(metal, uncorrected, images), known & ~run.tensor(crossing[batch])
        voxels[batch] = hounsfield(images * seen)
        lost = projector.back_project(blur(~completion.widen(known), (0, 1.0))) / torch.pi
        generated[batch] = percent(lost * (seen & ~metal))
        run.report(records, len(batch))

    run.record.slices.sort(key=lambda entry: entry.index)
    run.record.seconds = time.perf_counter() - began
    spacing = (*grid.pixel_mm, geometry.slice_mm)
    return Result(
        volume=Volume.from_array(voxels, spacing),
        generated=Volume.from_array(generated, spacing),
        record=run.record,
        sinogram=completed if keep_sinogram else None,
    )


class _Filler:
    """Decides which rays a full scan would add, and what fills them."""

    def __init__(self, run: Run, measurement: Measurement) -> None:
        self._task = "truncation" if measurement.truncated else "missing-rays"
        reach_mm = (
            max(PATIENT_RADIUS_MM, measurement.radius_mm + 50) if measurement.truncated else measurement.radius_mm
        )
        self.completion = completion = Completion(
            measurement.geometry.rays, reach_mm * measurement.truncated, SPARSE_STEP
        )
        self._method, self._learned, self.searcher = "water-cylinder", None, None
        if completion.rays == measurement.geometry.rays and measurement.measured.all():
            return
        if not run.learned:
            self._method = self._method if run.settings.metal else run.settings.method_for(TRUNCATION_METHODS)
            return
        used = completion.widen(torch.from_numpy(measurement.used)[None])[0].numpy()
        zoom = max(0.6, (reach_mm + 6 * (not measurement.truncated)) / (run.prior.canvas().size_mm[0] / 2))
        learned = LearnedCompletion(run, completion.rays, used, max(zoom, 1) if run.paper else zoom)
        if measurement.truncated and used.any(1).all() and run.prior.architecture.reads_damage and not run.paper:
            sample = sorted({len(measurement) * sixth // 6 for sixth in (1, 3, 5)})
            if cause := learned.why_not(*map(completion.widen, measurement.read(sample, run.device))):
                run.note(f"The model does not fit this scan ({cause}), so water cylinders extended it.")
                return
        self._learned, self.searcher = learned, learned.searcher

    def fill(self, sinograms: Tensor, measured: Tensor, indices: list[int]) -> tuple[Tensor, list[SliceRecord]]:
        if measured.all():
            return sinograms, []
        if self._learned:
            return self._learned(sinograms, measured, indices, self._task)
        completed = complete_classically(self._method, sinograms, measured, self.completion.rays)
        return completed, slice_records(indices, self._task, self._method)
