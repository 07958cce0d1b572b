"""Latent space reconstruction as published: Kabelac et al., Med Phys 2025;52:e17910, doi 10.1002/mp.17910.

With a decoder D, the X-ray transform X, the measured sinogram q, and the mask M that is 1 on the rays to trust:

    z = argmin |M X D(z) - q|        (Eq. 2)
    p = M q + (1 - M) X D(z)         (Eq. 3)
    image = FBP(p)                   (Eq. 4)

This is `recipe="paper"`. It uses no encoder, no refiner and no guard. Images are `[1, row, column]` of attenuation
relative to water, and sinograms `[1, view, bin]` in mm of water. docs/paper.md lists what the paper leaves open.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .device import choose_device
from .metal.correction import MOST_REPLACED
from .metal.segmentation import RIM_PIXELS, MetalFinder, finder_in
from .metal.trace import Trace, virtual_rays
from .prior.prior import Prior
from .record import Progress, Record, Result, SliceRecord, Task, silent
from .settings import Settings
from .tomo.backends import Backend
from .tomo.completion import Completion
from .tomo.geometry import Grid, Rays, ScanGeometry, output_grid
from .tomo.inpainting import interpolate_gaps
from .tomo.measurement import Measurement
from .tomo.projector import metal_trace
from .tomo.resampling import Resampler
from .tomo.units import hounsfield, percent
from .volume.stack import Stack
from .volume.volume import Volume

FIRST_STEPS = 500  # from random latents (section 2.2)
NEXT_STEPS = 30  # from the previous slice's latents (section 2.2)
ADAM_SHARE = 0.9  # of the steps. The paper gives Adam "the majority", and L-BFGS the rest.
ADAM_RATE = 0.1  # a tenth of the latents' spread. The paper gives no rate for the search.
IMAGE_PIXELS = 512  # along a side of the paper's slices, in which it thresholds the metal
FIELD_RADIUS_MM = 250.0  # of the extended field (Figure 3)
WIDEST_VIEW_STEP = np.radians(1.0)  # views that lie further apart have unmeasured ones between them


def fit_latents(
    generate: Callable[[Tensor], Tensor], sinogram: Tensor, mask: Tensor, start: Tensor, steps: int
) -> Tensor:
    """Eq. 2, by Adam and then L-BFGS (section 2.2). The mean square has the same minimum as the norm.

    Args:
        generate: X D, from latents `[1, coordinate]` to a sinogram.
        sinogram, mask: q and M.
    """
    latents = start.clone().requires_grad_()

    def loss() -> Tensor:
        latents.grad = None
        misfit = (mask * (generate(latents) - sinogram)).square().mean()
        misfit.backward()
        return misfit

    adam_steps = round(ADAM_SHARE * steps)
    adam = torch.optim.Adam([latents], lr=ADAM_RATE)
    for _ in range(adam_steps):
        adam.step(loss)  # type: ignore[arg-type]
    if steps > adam_steps:
        torch.optim.LBFGS([latents], max_iter=steps - adam_steps, line_search_fn="strong_wolfe").step(loss)
    return latents.detach()


class Inpainter:
    """Eq. 2 and 3 for the slices of one scan, in ascending order. What it does goes into `record`.

    Args:
        width_mm: What the decoder's image must cover. It is enlarged only if it is too small for that.
    """

    def __init__(self, record: Record, rays: Rays, width_mm: float, backend: Backend) -> None:
        self._record = record
        self._prior = Prior(record.settings.model, backend.device)
        canvas = self._prior.canvas(max(1.0, width_mm / self._prior.canvas().size_mm[0]))
        self._projector = backend.projector(canvas, rays)
        self._previous: dict[int, Tensor] = {}
        record.model_sha256 = self._prior.sha256

    def generate(self, latents: Tensor) -> Tensor:
        """X D(z)."""
        return self._projector.project(self._prior.decode(latents))

    def inpaint(self, index: int, task: Task, sinogram: Tensor, mask: Tensor) -> Tensor:
        """p of slice `index`, from q and M."""
        settings = self._record.settings
        steps = FIRST_STEPS if settings.steps is None else settings.steps
        start = self._previous.get(index - 1)
        if start is None:
            start = random_latents(self._prior, [abs(settings.seed), index]).to(sinogram.device)
        else:
            steps = min(steps, NEXT_STEPS)
        latents = fit_latents(self.generate, sinogram, mask, start, steps)  # Eq. 2
        self._previous = {index: latents}
        self._record.slices.append(SliceRecord(index=index, task=task, method="lsr", steps=steps))
        return torch.where(mask, sinogram, self.generate(latents))  # Eq. 3


def random_latents(prior: Prior, seed: int | list[int]) -> Tensor:
    """z ~ N(0, 1) as `[1, coordinate]`, on the CPU so that every device starts alike."""
    count = sum(int(np.prod(shape)) for shape in prior.architecture.latent_shapes)
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((1, count), np.float32))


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
    """The method on measured rays, with the arguments of `lsr_ct.correct_sinogram`.

    M is 0 on the rays that a full scan would have had and this one lacks and, with `settings.metal`, in the trace.
    """
    began = time.perf_counter()
    grid = output_grid(size, settings.fov_mm)
    backend = Backend(choose_device(settings.device), settings.projector)
    record = Record(settings=settings, device=backend.device.type)
    scan = Measurement(sinogram, measured, geometry)
    full = Completion(geometry.rays, FIELD_RADIUS_MM * scan.truncated, WIDEST_VIEW_STEP)
    projector = backend.projector(grid, full.rays)
    inpainter = Inpainter(record, full.rays, 2 * scan.radius_mm, backend)
    metal = _MetalInSinogram(scan, record, grid, backend) if settings.metal else None
    reconstructed = backend.tensor(grid.distance_mm() < abs(full.rays.distances_mm).max())

    voxels = np.empty((len(scan), size, size), np.float32)
    generated = np.zeros(voxels.shape, np.uint8)
    implants = np.zeros(voxels.shape, np.uint8)
    completed = np.array(scan.values, np.float32) if keep_sinogram else None
    for index in range(len(scan)):
        progress(index, len(scan))
        given, mask = scan.read([index], backend.device)
        task: Task = "truncation" if scan.truncated else "missing-rays"
        implant = torch.zeros_like(reconstructed)
        if metal and index in metal.slices:
            trace, implant = metal.in_slice(index)
            mask = mask & ~trace
            task = "metal"
        q, full_mask = full.widen(given), full.widen(mask)
        p = q if full_mask.all() else inpainter.inpaint(index, task, q, full_mask)
        image = projector.fbp(p, settings.filter)  # Eq. 4

        if implant.any():
            image = torch.where(implant, projector.fbp(q, settings.filter), image)
        lost = projector.back_project((~full_mask).float()) / torch.pi
        voxels[index] = hounsfield(image * reconstructed)[0].cpu().numpy()
        generated[index] = percent(lost * reconstructed * ~implant)[0]
        implants[index] = implant.cpu().numpy()
        if completed is not None:
            scan.replace(completed, [index], full.scanned(p), ~mask)
    progress(len(scan), len(scan))

    if metal and metal.slices:
        record.account_for_metal(metal.slices)
    if not record.slices:
        record.notes.append("No ray is missing or crosses metal, so the scan was only reconstructed.")
    record.finish(time.perf_counter() - began)
    spacing_mm = (*grid.pixel_mm, geometry.slice_mm)
    return Result(
        volume=Volume.from_array(voxels, spacing_mm),
        generated=Volume.from_array(generated, spacing_mm),
        metal=Volume.from_array(implants, spacing_mm) if metal else None,
        record=record,
        sinogram=completed,
    )


class _MetalInSinogram:
    """The metal, by a threshold on the uncorrected reconstruction (section 2.1).

    Attributes:
        slices: Those that hold metal.
    """

    def __init__(self, scan: Measurement, record: Record, output: Grid, backend: Backend) -> None:
        grid = Grid.square(IMAGE_PIXELS, 2 * max(FIELD_RADIUS_MM, scan.radius_mm) / IMAGE_PIXELS)
        self._projector = backend.projector(grid, scan.geometry.rays)
        self._to_output = Resampler(grid, output, backend.device)
        # A truncated scan's rim is bright, and is no metal.
        within = grid.distance_mm() < scan.radius_mm - RIM_PIXELS * grid.pixel_mm[0] * scan.truncated
        hu = np.empty((len(scan), *grid.shape), np.int16)
        for index in range(len(scan)):
            image = self._projector.fbp(interpolate_gaps(*scan.read([index], backend.device)), record.settings.filter)
            hu[index] = np.where(within, hounsfield(image)[0].cpu().numpy().round().clip(-32768, 32767), -1000)
        self._finder = finder_in(hu, grid, scan.geometry.slice_mm, record)
        self.slices = self._finder.slices(range(len(scan)))

    def in_slice(self, index: int) -> tuple[Tensor, Tensor]:
        """The trace `[1, view, bin]`, and the metal `[row, column]` on the output's grid."""
        metal = torch.tensor(self._finder.mask(index)[None], device=self._projector.device)
        return metal_trace(metal, self._projector), self._to_output.to_target(metal)[0] > 0.5


def correct_metal(stack: Stack, finder: MetalFinder, indices: list[int], record: Record, progress: Progress) -> Result:
    """The method on the slices `indices` of a finished volume f. Its rays are q = X f, as the paper's are (2.3).

    Eq. 4 is taken as f + FBP(p - q), since FBP(q) is f. The metal and the padding keep their values.
    """
    backend = Backend(choose_device(record.settings.device), record.settings.projector)
    record.device = backend.device.type
    projector = backend.projector(stack.grid, virtual_rays(stack.grid))
    inpainter = Inpainter(record, projector.rays, max(stack.grid.size_mm), backend)
    corrected, generated, implants = (stack.blank(dtype) for dtype in (stack.voxels.dtype, np.uint8, np.uint8))
    corrected.voxels[:] = stack.volume.voxels
    for done, index in enumerate(indices):
        progress(done, len(indices))
        scan_hu = stack.hu([index])
        image = backend.images(scan_hu)
        metal = finder.mask(index)
        trace = Trace(projector, backend.tensor(metal[None]))
        q = projector.project(image)
        p = inpainter.inpaint(index, "metal", q, ~trace.rays)
        image = image + trace.reconstruct(p - q)  # Eq. 4

        stored = stack.voxels[index]
        kept = metal | stack.scale.is_padding(stored)
        hu = hounsfield(image)[0].cpu().numpy().clip(min(scan_hu.min(), -1000), scan_hu.max())
        stack.upright(corrected.voxels)[index] = np.where(kept, stored, stack.scale.from_hu(hu))
        stack.upright(generated.voxels)[index] = percent(trace.lost().clamp(max=MOST_REPLACED))[0] * ~kept
        stack.upright(implants.voxels)[index] = metal
    progress(len(indices), len(indices))
    record.account_for_metal(indices)
    return Result(volume=corrected, generated=generated, metal=implants, record=record)
