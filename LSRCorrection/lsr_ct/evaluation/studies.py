"""Two looks at the prior itself, after Figures 2 and A2 of Kabelac et al. (Med Phys 2025)."""

from __future__ import annotations

import torch
from torch import Tensor

from ..io.pictures import Tile
from ..paper import FIRST_STEPS, NEXT_STEPS, fit_latents, random_latents
from ..prior.prior import Prior
from ..simulation.masks import within_field
from ..simulation.materials import MU_WATER_PER_MM
from ..simulation.pose import Pose
from ..simulation.scanner import hounsfield
from ..tomo.backends import make_projector
from ..tomo.geometry import Rays
from ..tomo.projector import Projector
from .cases import Case
from .findings import Distance
from .plan import PAPER_RADIUS_MM, Plan

SHARES_SHOWN = (0, 0.02, 0.06, 0.2, 1), (0, 0.1, 0.33, 0.67, 1)  # of the steps, from a random start and a neighbour
REACH_MM, MOST_NEIGHBOURS = 60.0, 12


def search_pictures(case: Case, plan: Plan, prior: Prior, device: torch.device) -> list[list[Tile]]:
    """The decoder's image after searches of growing length: from random latents, then from that slice's solution."""
    projector = _projector(prior, device)
    truths = case.images(case.indices[:2], projector.grid, Pose()).to(device)
    sinograms = projector.project(truths)
    inside = within_field(projector.rays, PAPER_RADIUS_MM, device)

    def search(row: int, start: Tensor, steps: int) -> Tensor:
        return fit_latents(lambda z: projector.project(prior.decode(z)), sinograms[row], inside, start, steps)

    rows, start = [], random_latents(prior, abs(plan.settings.seed)).to(device)
    for row, truth in enumerate(hounsfield(truths)):
        most = (FIRST_STEPS, NEXT_STEPS)[row]
        most = most if plan.settings.steps is None else min(most, plan.settings.steps)
        tiles = [Tile(truth, ("Truth", "Truth of the next slice")[row])]
        for steps in sorted({round(share * most) for share in SHARES_SHOWN[row]}):
            found = search(row, start, steps)
            hu = hounsfield(prior.decode(found))[0]
            tiles.append(Tile(hu, f"{steps} steps: {abs(hu - truth).mean():.0f} HU"))
        rows.append(tiles)
        start = found
    return rows


def distances_along_patient(case: Case, prior: Prior, device: torch.device) -> list[Distance]:
    """How one clean slice differs from those that follow it."""
    stretch, positions = case.stretch, case.stack.positions_mm
    reach = min(max(1, round(REACH_MM / case.slice_mm)), len(stretch) - 1)
    first = min(case.indices[0], stretch[-1] - reach)
    indices = range(first, first + reach + 1, max(1, round(reach / MOST_NEIGHBOURS)))
    projector = _projector(prior, device)
    images = case.images(indices, projector.grid, Pose()).to(device)
    domains = 1000 * images, MU_WATER_PER_MM * projector.project(images), _latents(prior, images)
    differences = [(domain[1:] - domain[0]).abs().flatten(1).mean(1).tolist() for domain in domains]
    apart = abs(positions[indices[1:]] - positions[first]).tolist()
    return [Distance(*values) for values in zip(apart, *differences, strict=True)]


def _projector(prior: Prior, device: torch.device) -> Projector:
    canvas = prior.canvas()
    return make_projector(canvas, Rays.parallel(canvas.shape[0], canvas.shape[0], canvas.pixel_mm[0]), device=device)


def _latents(prior: Prior, images: Tensor) -> Tensor:
    return torch.cat([prior.encode(few, torch.ones_like(few)).latents for few in images.split(4)])
