"""Correct and reconstruct cone-beam projections: replace the rays through metal, fill the missing ones, and run FDK."""

from __future__ import annotations

import dataclasses
import math
import time

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..metal.cone import MetalBand, MetalSlices, search_slices_mm, trace_metal
from ..metal.correction import MOST_REPLACED
from ..metal.segmentation import finder_in
from ..record import Advance, Progress, Record, Result, SliceRecord, silent, slice_records
from ..settings import METAL_METHODS, Settings
from ..tomo.backends import Backend
from ..tomo.completion import Completion
from ..tomo.cone import ConeProjector
from ..tomo.geometry import ConeGeometry, Grid, output_grid
from ..tomo.measurement import Panel, scratch
from ..tomo.units import hounsfield, percent
from ..truncation.cone import MissingRays, guide_fans, guide_heights_mm
from ..volume.volume import Volume, check_memory, check_shape
from .batching import Tally, batches, load_metal_networks, open_backend
from .sinogram import NO_METAL, choose_filler

WIDEST_CONE_DEG = 9.0  # beyond this, FDK itself errs by well over 10 HU in a chest
_MAP_PIXEL_MM = 2.0  # the map of generated rays is smooth, so it is back projected coarsely


def correct_projections(
    projections: np.ndarray,
    geometry: ConeGeometry,
    settings: Settings,
    *,
    size: int,
    measured: np.ndarray | None = None,
    keep_sinogram: bool = False,
    progress: Progress = silent,
) -> Result:
    """See `lsr_ct.correct_projections`."""
    began = time.perf_counter()
    grid = output_grid(size, settings.fov_mm)
    panel = Panel(projections, measured, geometry)
    count = geometry.slice_count(len(panel), geometry.slice_mm)
    check_shape((count, size, size))
    check_memory(4 * count * size**2)
    z_mm = geometry.slices_mm(len(panel), geometry.slice_mm)
    record = Record(settings=settings)
    backend = open_backend(record)
    guides = len(guide_heights_mm(panel))
    tally = Tally(progress, 2 * guides + 2 * len(search_slices_mm(panel)[0]) * settings.metal)
    tally.advance(0)

    values = panel.copy() if keep_sinogram or settings.metal else panel.values
    metal = _replace_metal(panel, values, grid, z_mm, record, backend, tally.advance) if settings.metal else None
    missing = _complete_guides(panel, values, z_mm, record, backend, tally.advance)

    sums = _Sums(panel, missing.completion, metal, grid, z_mm, settings, backend)
    blocks = list(panel.blocks(missing.completion.rays))
    for number, views in enumerate(blocks):
        rays, known = missing.views(views)
        sums.add(rays, known, views)
        if keep_sinogram and views.start < projections.shape[1]:
            scanned = missing.completion.scanned
            panel.replace(values, (slice(None), views), scanned(rays), ~scanned(known))
        tally.advance(guides * (number + 1) // len(blocks) - guides * number // len(blocks))
    voxels, generated, implant = sums.finish()

    source_mm = geometry.rays.source_to_centre_mm
    cone_deg = math.degrees(math.atan(abs(z_mm).max() / source_mm))
    if cone_deg > WIDEST_CONE_DEG:
        limit_mm = source_mm * math.tan(math.radians(WIDEST_CONE_DEG))
        record.notes.append(
            f"The cone reaches {cone_deg:.0f} degrees. Slices beyond z = ±{limit_mm:.0f} mm are less exact."
        )
    record.finish(time.perf_counter() - began)

    def placed(part: np.ndarray) -> Volume:
        volume = Volume.from_array(part, (*grid.pixel_mm, geometry.slice_mm))
        volume.affine[2, 3] = z_mm[0]
        return volume

    return Result(
        volume=placed(voxels),
        generated=placed(generated),
        metal=placed(implant) if settings.metal else None,
        record=record,
        sinogram=values if keep_sinogram else None,
    )


def _replace_metal(
    panel: Panel, into: np.ndarray, output: Grid, z_mm: np.ndarray, record: Record, backend: Backend, advance: Advance
) -> MetalBand | None:
    """Write new rays for those through metal into a copy of the projections. Each searched slice advances by two."""
    settings = record.settings
    method = settings.method_for(METAL_METHODS)
    slices = MetalSlices(panel, output.pixel_mm[0], settings.filter, backend)
    scan = slices.reconstruct(into, advance)
    finder = finder_in(hounsfield(scan * slices.field).numpy(), slices.grid, slices.slice_mm, record)
    band = trace_metal(slices, scan, finder, into, advance)
    advance(2 * len(scan) - (len(band.indices) if band else 0))
    del scan, finder  # each holds a volume
    if band is None:
        record.notes.append(NO_METAL)
        return None

    if networks := load_metal_networks(record, backend):
        corrector = band.corrector(settings, networks)
        records = []
        for batch in batches(band.indices, slices.z_mm, slices.grid.shape, backend, corrector.searcher):
            records += band.repair(corrector, batch)
            advance(len(batch))
    else:
        records = slice_records(band.indices, "metal", method)
        advance(len(records))
    band.fill(method, into)
    record.slices += _by_slice(records, slices.z_mm, z_mm)
    record.account_for_metal([entry.index for entry in record.slices])
    return band


def _complete_guides(
    panel: Panel, values: np.ndarray, z_mm: np.ndarray, record: Record, backend: Backend, advance: Advance
) -> MissingRays:
    """Complete the groups of rows that guide the others, as fans. Each advances by one."""
    fans = guide_fans(panel, values, advance)
    filler = choose_filler(fans, record, backend)
    full = filler.completion
    if full.rays == panel.cone.rays and all(row.all() for row in panel.measured):
        advance(len(fans))
        return MissingRays(panel, values, full, None, backend)
    heights_mm = guide_heights_mm(panel)
    guides = scratch((len(fans), *full.rays.shape), np.float32)
    records = []
    for batch in batches(range(len(fans)), heights_mm, full.rays.shape, backend, filler.searcher):
        given, known = fans.read(batch, backend.device)
        rays, filled = filler.fill(full.widen(given), full.widen(known), batch)
        guides[batch] = rays.cpu().numpy()
        records += filled
        advance(len(batch))
    record.slices += _by_slice(records, heights_mm, z_mm)
    return MissingRays(panel, values, full, guides, backend)


def _by_slice(records: list[SliceRecord], heights_mm: np.ndarray, z_mm: np.ndarray) -> list[SliceRecord]:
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


class _Sums:
    """What one pass over the completed views adds up: the slices, the generated share, and the metal to put back."""

    def __init__(
        self,
        panel: Panel,
        full: Completion,
        metal: MetalBand | None,
        grid: Grid,
        z_mm: np.ndarray,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self._panel = panel
        self._added_bins = full.added_bins
        self._backend = backend
        cone = panel.cone
        projector = ConeProjector(grid, z_mm, cone.slice_mm, full.rays, panel.heights_mm, backend.device)
        self._images = projector.back_projection(settings.filter)

        pixels = min(grid.shape[0], math.ceil(grid.size_mm[0] / _MAP_PIXEL_MM))
        coarse = Grid.square(pixels, grid.size_mm[0] / pixels)
        # Rays that pass above or below the panel are repeats of its last row, so they count as generated.
        beyond_mm = cone.heights_mm(len(panel) + 2)
        self._lost = dataclasses.replace(projector, grid=coarse, heights_mm=beyond_mm).back_projection()

        self._trace = metal.shadow.crossing if metal else None
        self._metal = metal.on_output(grid, z_mm, cone.slice_mm) if metal else {}
        if self._metal:
            with_metal = dataclasses.replace(projector, z_mm=z_mm[list(self._metal)])
            self._removed = with_metal.back_projection(settings.filter)

    def add(self, rays: Tensor, known: Tensor, views: slice) -> None:
        self._images.add(rays, views)
        if self._trace is not None and views.start < self._trace.shape[1]:
            trace = functional.pad(self._backend.tensor(self._trace[:, views]), self._added_bins) & known
            if self._metal:
                original = functional.pad(self._panel.views(views, rays.device)[0], self._added_bins)
                self._removed.add((original - rays) * trace, views)
            known = known & ~trace
        self._lost.add(functional.pad((~known).float(), (0, 0, 0, 0, 1, 1), value=1), views)

    def finish(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slices in HU, the generated percentage, and the implant."""
        images = self._images.finish()

        def enlarged(plane: Tensor) -> Tensor:
            return functional.interpolate(plane[None, None].float(), images.shape[1:], mode="bilinear")[0, 0]

        generated = np.empty(images.shape, np.uint8)
        implant = np.zeros(images.shape, np.uint8)
        scale = torch.from_numpy(self._images.seen) / enlarged(torch.from_numpy(self._lost.seen)).clamp(min=1e-3)
        for index, lost in enumerate(self._lost.finish()):
            generated[index] = percent(enlarged(lost / torch.pi) * scale)
        if self._metal:
            for (index, metal), removed in zip(self._metal.items(), self._removed.finish(), strict=True):
                images[index] += removed * metal
                generated[index][metal.numpy()] = 0
                if not self._panel.truncated:
                    generated[index] = generated[index].clip(max=round(100 * MOST_REPLACED))
                implant[index] = metal.numpy()
        for image in images:  # one at a time, or the volume would be held twice
            image.copy_(hounsfield(image))
        return images.numpy(), generated, implant
