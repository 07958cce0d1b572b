"""The prior's image of a whole slice, from the part of a finished slice that lies inside the field."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ..pipelines.run import Run
from ..prior.checks import misfit_hu, why_not_extend
from ..prior.prior import TAUGHT_RANGE, Estimate
from ..prior.search.misfits import pixel_misfit
from ..prior.search.searcher import Effort
from ..tomo.resampling import Resampler, blur
from ..volume.stack import Stack
from .field import Field

# No ray outside the field is known, so a search has nothing to add to the encoder's answer.
EFFORT = Effort(first_steps=0, next_steps=0, pull=1e-6, rate=0.05)
ZOOMS = 1.1, 0.9, 0.75


class Outpainter:
    """Averages passes of the encoder at several zooms, each also mirrored. Their errors partly cancel.

    The closest zoom sees the finest detail but too little around the field, so it counts only inside.

    Attributes:
        canvas: The widest canvas, on which the answers lie.
    """

    def __init__(self, run: Run, stack: Stack, field: Field, known: Tensor) -> None:
        self._prior, self._known = run.prior, known
        self.searcher = run.searcher(EFFORT)
        width_mm = min(2 * field.radius_mm, max(stack.grid.size_mm))
        zoom = max(1, (width_mm + 60) / run.prior.canvas().size_mm[0])
        self.canvas, *closer = (
            Resampler(stack.grid, run.prior.canvas(zoom * z), run.device, field.centre, stack.roll)
            for z in ZOOMS
            if z >= ZOOMS[1] or z * zoom * run.prior.canvas().size_mm[0] > width_mm + 40
        )
        self._closer = [(canvas, Resampler(self.canvas.grid, canvas.grid, run.device)) for canvas in closer]
        self._inside = blur(self.canvas.there(known[None]) > 0.01, 2.0).mul_(2).clamp_(max=1)

    def _seen(self, scan: Tensor, canvas: Resampler) -> tuple[Tensor, Tensor]:
        """The slices on a canvas, with no blur across the field's edge, and the pixels that show them."""
        share = canvas.there(self._known[None])
        shown = (share > 0.95).float()
        return canvas.there(scan.clamp(max=TAUGHT_RANGE[1]) * self._known) / share.clamp(min=0.5) * shown, shown

    def estimate(self, scan: Tensor) -> Estimate:
        wide = self._prior.encode(*self._seen(scan, self.canvas), mirror=True)
        images = wide.images
        for count, (canvas, between) in enumerate(self._closer, 2):
            other = between.back(self._prior.encode(*self._seen(scan, canvas), mirror=True).images)
            images = torch.lerp(images, other, (between.reach if count == 2 else self._inside) / count)
        return dataclasses.replace(wide, images=images)

    def search(self, indices: list[int], estimate: Estimate, unbiased: Tensor) -> tuple[Tensor, list[int]]:
        return self.searcher.solve(indices, estimate, lambda: pixel_misfit(*self._seen(unbiased, self.canvas)))

    def misfit_hu(self, images: Tensor, unbiased: Tensor) -> Tensor:
        seen, shown = self._seen(unbiased, self.canvas)
        return misfit_hu(images - seen, (shown * images > 0.6) & (seen < 3), self.canvas.grid.pixel_mm[0])

    def why_not(self, estimate: Estimate, unbiased: Tensor) -> str | None:
        """The reason not to extend slices like these, if there is one."""
        seen, shown = self._seen(unbiased, self.canvas)
        misfits = self.misfit_hu(estimate.images, unbiased)
        return why_not_extend(seen, estimate, shown > 0, self.canvas.grid.pixel_mm[0], misfits)
