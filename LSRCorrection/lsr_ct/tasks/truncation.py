"""Remove truncation artifacts from a finished volume, and extend its field.

Reprojecting such a volume does not give the measured rays. Inside the field it is the truth plus a smooth bias, so the
prior's image is fitted up to that family of biases. The bias is taken off, and the outside comes from the prior.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..detection.field import Field
from ..prior.prior import Estimate
from ..record import SliceRecord
from ..search.misfits import pixel_misfit
from ..search.searcher import Effort
from ..tomo.geometry import Grid
from ..tomo.interior import InteriorBiases
from ..tomo.resampling import Resampler, blur, grow
from ..volumes.stack import Stack
from ..volumes.volume import Volume
from .extension import Extension
from .run import Run, hounsfield, percent

EFFORT = Effort(first_steps=0, next_steps=0, pull=1e-7)
O = dict(zooms=(1.1, 0.9), mirror=True, sigma=3.0, gate=0.016, margin=0.6)


class Outpainter:
    """The prior's image of a whole slice, from the part inside the field."""

    def __init__(self, run: Run, stack: Stack, field: Field, known: Tensor) -> None:
        self._prior, self._known = run.prior, known
        self.searcher = run.searcher(EFFORT)
        native_mm = run.prior.canvas().size_mm[0]
        width_mm = min(2 * field.radius_mm, max(stack.grid.size_mm))
        zoom = max(min(1, width_mm / (0.22 * native_mm)), (width_mm + 60) / native_mm)
        self.canvases = [Resampler(stack.grid, run.prior.canvas(zoom * z), run.device, field.centre, stack.roll) for z in O["zooms"]]
        self._shares = [canvas.there(known[None]) for canvas in self.canvases]
        self._to_first = [Resampler(self.canvases[0].grid, canvas.grid, run.device) for canvas in self.canvases[1:]]

    def _seen(self, scan: Tensor, which: int) -> tuple[Tensor, Tensor]:
        share = self._shares[which]
        shown = share > 0.95
        return self.canvases[which].there(scan * self._known) / share.clamp(min=0.5) * shown, shown.float()

    def estimate(self, scan: Tensor) -> Estimate:
        """The mean of several passes, at different zooms, on the first and widest canvas."""
        scan = scan.clamp(max=4.071)
        first, *others = (self._prior.encode(*self._seen(scan, i), mirror=O["mirror"]) for i in range(len(self.canvases)))
        images = first.images
        for count, (other, resampler) in enumerate(zip(others, self._to_first, strict=True), 2):
            images = torch.lerp(images, resampler.back(other.images), resampler.reach / count)
        return Estimate(first.latents, first.decoded, images)

    def search(self, indices: list[int], estimate: Estimate, unbiased: Tensor) -> tuple[Tensor, list[int], Tensor]:
        misfit = pixel_misfit(*self._seen(unbiased.clamp(max=3), 0))
        images, steps = self.searcher.solve(indices, estimate, misfit)
        return images, steps, misfit(images, list(range(len(indices)))).sqrt() * 1000


def _along_z(positions_mm: np.ndarray, index: int, among: list[int]) -> dict[int, float]:
    """Gaussian weights of the neighbours of a slice."""
    distances = (positions_mm[among] - positions_mm[index]) / O["sigma"]
    near = np.flatnonzero(abs(distances) < 2.5)
    weights = np.exp(-(distances[near] ** 2) / 2)
    return dict(zip(np.array(among)[near].tolist(), (weights / weights.sum()).tolist(), strict=True))


def correct_truncation(run: Run, stack: Stack, field: Field) -> tuple[Volume, Volume]:
    """The corrected, extended volume and its generated share."""
    extension = Extension(stack, field, run.settings.fov_mm)
    chosen = stack.chosen(run.settings.slices)
    indices = [index for index in chosen if extension.is_cut(index)]
    run.report([], len(chosen) - len(indices))
    if not indices:
        run.record.notes.append("The patient lies inside the field, so every scanned value was kept.")
        return extension.corrected, extension.generated
    known = run.tensor(extension.known)
    biases = InteriorBiases(stack.grid, field.centre, field.radius_mm, run.device)
    outpainter = Outpainter(run, stack, field, known)
    canvas = outpainter.canvases[0]
    images, fits, rims = {}, {}, {}
    for batch in run.batches(indices, stack.positions_mm, stack.grid, outpainter.searcher):
        scan = run.images(stack.hu(batch))
        estimate = outpainter.estimate(scan)
        guess = canvas.back(estimate.images)
        valid = known & (scan > scan.min().clamp(max=0)) & (scan < 4.07)
        fit = biases.fit(scan - guess, valid) * field.circular
        found, steps, misfits = outpainter.search(batch, estimate, scan - biases.draw(fit))
        rim = biases.at_rim(fit, guess > 0.5)
        for row, index in enumerate(batch):
            images[index], fits[index], rims[index] = found[row].half(), fit[row], float(rim[row])
        run.report([SliceRecord(index=i, task="truncation", method="lsr", misfit_hu=round(m, 1), steps=n) for i, m, n in zip(batch, misfits.tolist(), steps, strict=True)], len(batch))
    O["rims"] = rims
    biased = np.mean(list(rims.values())) > O["gate"]

    wide = Resampler(extension.grid, canvas.grid, run.device, extension.centre, stack.roll)
    depth_mm = field.radius_mm - run.tensor(stack.grid.distance_mm(field.centre))
    rim_share = (2.5 - depth_mm / max(stack.grid.pixel_mm)).div(1.5).clamp(0, 1)
    window = (slice(None), *extension.window)
    for batch in run.batches(indices, stack.positions_mm, extension.grid):
        neighbours = [_along_z(stack.positions_mm, index, indices) for index in batch]
        whole = wide.back(torch.stack([sum(w * images[i].float() for i, w in near.items()) for near in neighbours])).clamp_(min=0)
        scan = run.images(stack.hu(batch))
        if biased:
            bias = biases.draw(torch.stack([fits[index] for index in batch]))
            share = rim_share * (bias.abs() / 0.3).clamp(max=1)
            scan = torch.lerp(scan - bias, whole[window], share).clamp(min=-0.024)
        whole[window] = torch.where(known, scan, whole[window])
        extension.write(batch, hounsfield(whole), inside_too=biased)
    return extension.corrected, extension.generated
