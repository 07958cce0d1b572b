"""Remove truncation artifacts from a finished volume, and extend its field.

Reprojecting such a volume does not give the measured rays. Inside the field it is the truth plus a smooth bias, so the
prior's image is fitted up to that family of biases. The bias is taken off, and the outside comes from the prior.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..pipelines.run import Run, hounsfield, slice_records
from ..prior.checks import mean_over
from ..settings import TRUNCATION_METHODS
from ..tomo.resampling import Resampler, blur
from ..volume.stack import Stack
from .extension import Extension
from .field import Field, cut_slices
from .outpainting import Outpainter
from .rim import FieldEdge

FAINTEST_BIAS = 0.0105  # at the rim; cropped scans gave up to 0.008
POOLING_MM = 5.0
JITTER = 0.008  # how much a slice's fitted bias differs from its neighbours' by chance
SEAM_MM = 3.0
SAMPLED_SLICES = 4


def correct_truncation(run: Run, stack: Stack, field: Field) -> Extension:
    """The corrected, extended volume."""
    run.settings.method_for(TRUNCATION_METHODS)
    extension = Extension(stack, field, run.settings.fov_mm or 500)
    chosen = stack.chosen(run.settings.slices)
    indices = cut_slices(stack, field, chosen)
    run.report([], len(chosen) - len(indices))
    if not indices:
        run.note("The patient lies inside the field, so every scanned value was kept.")
        return extension
    if not extension.adds_room:
        run.note(f"The field is already {run.settings.fov_mm or 500:g} mm wide. Choose a wider one to extend it.")
    task = _Truncation(run, stack, field, extension, indices)
    if not run.learned:
        run.note("A finished volume holds no measured rays to extrapolate, so only the rim was flattened.")
        task.flatten()
    elif cause := task.examine():
        run.note(f"The model does not fit this scan ({cause}), so nothing was generated outside the field.")
        task.flatten()
    else:
        task.extend()
    return extension


class _Truncation:
    def __init__(self, run: Run, stack: Stack, field: Field, extension: Extension, indices: list[int]) -> None:
        self._run, self._stack, self._field, self._extension, self._indices = run, stack, field, extension, indices
        self._known = run.tensor(extension.known)
        self._edge = FieldEdge(stack.grid, field, self._known)
        count = min(SAMPLED_SLICES, max(1, len(indices) // 2))
        self._sample = self._read([indices[int((k + 0.5) * len(indices) / count)] for k in range(count)])
        self._biased = False

    def _read(self, indices: list[int]) -> Tensor:
        return self._run.images(self._stack.hu(indices))

    def examine(self) -> str | None:
        """Decide from a few slices whether the scan has a bias, and return the reason if the prior does not fit it."""
        self._outpainter = outpainter = Outpainter(self._run, self._stack, self._field, self._known)
        scan, valid = self._sample, self._edge.valid(self._sample)
        estimate = outpainter.estimate(scan)
        guess = outpainter.canvas.back(estimate.images)
        fit = self._edge.biases.fit(scan - guess, valid) * self._field.circular
        unbiased = self._edge.unbiased(scan, fit, guess)
        # The encoder finds a small bias in any slice, and finds it again once it is taken off. A true one is then gone.
        again = self._edge.biases.fit(unbiased - outpainter.canvas.back(outpainter.estimate(unbiased).images), valid)
        self._biased = self._field.circular and bool(
            self._edge.biases.at_rim(fit - again, guess > 0.5).mean() > FAINTEST_BIAS
        )
        trusts_encoder = self._run.prior.architecture.reads_damage and not self._run.paper
        return outpainter.why_not(estimate, unbiased) if trusts_encoder else None

    def extend(self) -> None:
        """Search every slice, then assemble each with its neighbours' help."""
        run, stack, outpainter = self._run, self._stack, self._outpainter
        images: dict[int, Tensor] = {}
        fits: dict[int, Tensor] = {}
        for batch in run.batches(self._indices, stack.positions_mm, stack.grid, outpainter.searcher):
            unbiased = scan = self._read(batch)
            estimate = outpainter.estimate(scan)
            if self._biased:
                guess = outpainter.canvas.back(estimate.images)
                fit = self._edge.biases.fit(scan - guess, self._edge.valid(scan))
                unbiased = self._edge.unbiased(scan, fit, guess)
                fits |= dict(zip(batch, fit, strict=True))
            found, steps = outpainter.search(batch, estimate, unbiased)
            images |= dict(zip(batch, found.half(), strict=True))
            run.report(
                slice_records(batch, "truncation", "lsr", outpainter.misfit_hu(found, unbiased), steps), len(batch)
            )
        if not self._biased:
            run.note("The scan shows no cupping, so every scanned value was kept.")

        extension = self._extension
        canvas = Resampler(extension.grid, outpainter.canvas.grid, run.device, extension.centre, stack.roll)
        for batch in run.batches(self._indices, stack.positions_mm, extension.grid):
            whole = canvas.back(self._pooled(images, batch)).clamp_(min=0)
            scan, guess = self._read(batch), whole[(slice(None), *extension.window)]
            if self._biased:
                own, pooled = torch.stack([fits[index] for index in batch]), self._pooled(fits, batch)
                change = mean_over(self._edge.biases.draw(pooled - own) ** 2, self._known[None])[:, None, None]
                scan = self._edge.unbiased(scan, own + (pooled - own) / (1 + change / JITTER**2), guess)
            extension.write(batch, hounsfield(self._joined(scan, whole)), inside=self._biased, outside=True)
            run.report([], 0)

    def _pooled(self, values: dict[int, Tensor], indices: list[int]) -> Tensor:
        """Each slice's value averaged with its neighbours', so that the result does not flicker."""
        pooled = []
        for index in indices:
            distances = (self._stack.positions_mm - self._stack.positions_mm[index]) / POOLING_MM
            near = [other for other in np.flatnonzero(abs(distances) < 2.5).tolist() if other in values]
            weights = np.exp(-(distances[near] ** 2) / 2)
            stacked = torch.stack([values[other] for other in near])
            pooled.append(
                (stacked * self._run.tensor((weights / weights.sum()).astype(np.float32))[:, None, None]).sum(0)
            )
        return torch.stack(pooled)

    def _joined(self, scan: Tensor, whole: Tensor) -> Tensor:
        """The scan set into the generated image. Their difference at the edge fades outward, which leaves no seam."""
        window, sigma = (slice(None), *self._extension.window), SEAM_MM / max(self._stack.grid.pixel_mm)
        known, difference = torch.zeros_like(whole[:1]), torch.zeros_like(whole)
        known[window], difference[window] = self._known, (scan - whole[window]) * self._known
        carried = (whole + 2 * blur(difference.clamp(-0.3, 0.3), sigma)).clamp_(min=0)
        return torch.where(known > 0, whole + difference, carried)

    def flatten(self) -> None:
        """Take off a bright rim with nothing learned, and leave the outside empty."""
        run, stack, extension = self._run, self._stack, self._extension
        if not self._edge.has_rim(self._sample):
            run.note("The scan shows no bright rim, so every scanned value was kept.")
            run.report([], len(self._indices))
            return
        for batch in run.batches(self._indices, stack.positions_mm, extension.grid):
            whole = self._sample.new_zeros(len(batch), *extension.grid.shape)
            whole[(slice(None), *extension.window)] = self._edge.flattened(self._read(batch))
            extension.write(batch, hounsfield(whole), inside=True, outside=False)
            run.report(slice_records(batch, "truncation", "flatten"), len(batch))
