"""Correct and reconstruct measured sinograms: replace the rays through metal, fill the missing ones, and run FBP."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..metal.correction import MetalCorrector
from ..metal.reconstruction import body_outline
from ..metal.segmentation import finder_in
from ..metal.sinogram import MetalInRays, ReplacedMetal, restore_metal
from ..record import Advance, Progress, Record, Result, silent
from ..settings import TRUNCATION_METHODS, Settings
from ..tomo.backends import Backend
from ..tomo.geometry import Grid, ScanGeometry, output_grid
from ..tomo.measurement import Measurement
from ..tomo.resampling import blur
from ..tomo.units import hounsfield, percent
from ..truncation.sinogram import Filler, LearnedCompletion, full_scan
from ..volume.volume import Volume
from .batching import Tally, batches, load_metal_networks, load_prior, open_backend

NO_METAL = "No metal was found, so no ray was replaced for it."
_MASK_BLUR_BINS = 1.0  # keeps the edge of the measured rays from ringing in the map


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
    """See `lsr_ct.correct_sinogram`."""
    began = time.perf_counter()
    grid = output_grid(size, settings.fov_mm)
    original = Measurement(sinogram, measured, geometry)
    count = len(original)
    record = Record(settings=settings)
    backend = open_backend(record)
    tally = Tally(progress, count * (1 + settings.metal))
    tally.advance(0)

    completed = np.array(original.values, np.float32) if keep_sinogram or settings.metal else original.values
    scan = original
    metal: dict[int, ReplacedMetal] = {}
    if settings.metal:
        metal = _replace_metal(original, completed, grid, record, backend, tally.advance)
        scan = Measurement(completed, measured, geometry)

    filler = choose_filler(scan, record, backend)
    full = filler.completion
    projector = backend.projector(grid, full.rays)
    seen = backend.tensor(grid.distance_mm() < abs(full.rays.distances_mm).max())
    voxels = np.empty((count, size, size), np.float32)
    generated = np.empty(voxels.shape, np.uint8)
    implants = np.zeros(voxels.shape, np.uint8)
    for batch in batches(range(count), scan.positions_mm, grid.shape, backend, filler.searcher):
        given, known = scan.read(batch, backend.device)
        rays, records = filler.fill(full.widen(given), full.widen(known), batch)
        if keep_sinogram:
            scan.replace(completed, batch, full.scanned(rays), ~known)
        images = projector.fbp(rays, settings.filter)
        lost = torch.zeros_like(images)
        if records:
            lost = projector.back_project(blur(~full.widen(known), (0, _MASK_BLUR_BINS))) / torch.pi
        if replaced := {row: metal.pop(index) for row, index in enumerate(batch) if index in metal}:
            removed = original.read(batch, backend.device)[0] - given
            implants[batch] = restore_metal(images, lost, projector.fbp(full.widen(removed), settings.filter), replaced)
        voxels[batch] = hounsfield(images * seen).cpu().numpy()
        generated[batch] = percent(lost * seen)
        record.slices += records
        tally.advance(len(batch))

    record.finish(time.perf_counter() - began)
    spacing_mm = (*grid.pixel_mm, geometry.slice_mm)
    return Result(
        volume=Volume.from_array(voxels, spacing_mm),
        generated=Volume.from_array(generated, spacing_mm),
        metal=Volume.from_array(implants, spacing_mm) if settings.metal else None,
        record=record,
        sinogram=completed if keep_sinogram else None,
    )


def _replace_metal(
    scan: Measurement, into: np.ndarray, output: Grid, record: Record, backend: Backend, advance: Advance
) -> dict[int, ReplacedMetal]:
    """Write new rays for those through metal into a copy of the sinogram. Each slice advances by one."""
    settings = record.settings
    in_rays = MetalInRays(scan, output, settings.filter, backend)
    grid = in_rays.grid
    hu = np.empty((len(scan), *grid.shape), np.int16)
    body = np.zeros(grid.shape, bool)
    for batch in batches(range(len(scan)), scan.positions_mm, grid.shape, backend):
        images = in_rays.reconstruct(batch)
        hu[batch] = hounsfield(images).round_().clamp_(-32768, 32767).cpu().numpy()
        body |= body_outline(images)
        advance(0)
    finder = finder_in(hu, grid, scan.geometry.slice_mm, record)
    indices = finder.slices(range(len(scan)))
    advance(len(scan) - len(indices))
    if not indices:
        record.notes.append(NO_METAL)
        return {}

    networks = load_metal_networks(record, backend)
    metal = finder.anywhere(indices)
    corrector = MetalCorrector(
        settings, backend, networks, grid, body, metal, obey=not finder.automatic, cupped=scan.truncated
    )
    replaced: dict[int, ReplacedMetal] = {}
    for batch in batches(indices, scan.positions_mm, grid.shape, backend, corrector.searcher):
        corrected = in_rays.replace(corrector, finder, hu[batch], batch, into)
        replaced |= zip(batch, in_rays.on_output(corrected), strict=True)
        record.slices += corrected.records
        advance(len(batch))
    record.account_for_metal(indices)
    return replaced


def choose_filler(scan: Measurement, record: Record, backend: Backend) -> Filler:
    """What fills a scan's missing rays: the prior if it is asked for and fits, or else a classical method."""
    settings = record.settings
    completion = full_scan(scan, learned=settings.is_learned)
    water_cylinders = Filler(scan, completion, "water-cylinder")
    if completion.rays == scan.geometry.rays and scan.measured.all():
        if not settings.metal:
            record.notes.append(
                "No ray is missing and the patient lies inside the field, so the scan was only reconstructed."
            )
        return water_cylinders
    prior = load_prior(record, backend)
    if prior is None:
        return water_cylinders if settings.metal else Filler(scan, completion, settings.method_for(TRUNCATION_METHODS))
    learned = LearnedCompletion(prior, settings, backend, scan, completion)
    if cause := learned.why_not():
        record.notes.append(f"The model does not fit this scan ({cause}), so water cylinders extended it.")
        return water_cylinders
    return Filler(scan, completion, learned)
