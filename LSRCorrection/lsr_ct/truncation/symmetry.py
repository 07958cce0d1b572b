"""Let the better-seen side of a patient inform the other.

A patient who lies off centre is cut deeper on one side. The outline's difference from its mirror image is the
patient's own smooth asymmetry plus the errors of both sides, and a Gaussian process tells the three apart.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

FARTHEST_MM, FARTHEST_TURN = 48.0, 0.1  # where the midline is looked for, from the origin and in radians
POINTS_ACROSS = 40
LEAST_SYMMETRY = 0.6  # a slice's correlation with its mirror image
ASYMMETRY_MM, ASYMMETRY_ARC = 8.0, 0.4  # its size, and the angle over which it varies
ERROR_ARC = 0.25  # likewise for the errors
GUESS_PENALTY = 2.0  # two guessed sides share much of their error, so one says less of the other
ROUGHNESS_MM, LARGEST_MM = 4.0, 25.0  # of the difference between the sides


def _mirrored(at: Tensor, offset_mm: Tensor, turn: Tensor) -> Tensor:
    upright = torch.exp(1j * turn)
    return (2 * offset_mm - (at / upright).conj()) * upright


def midline(read: Callable[[Tensor], Tensor], radius_mm: float, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The offset and the turn of the line about which a slice is most symmetric, if it is at all.

    Args:
        read: The slice's values at places, right + i down, within the radius.
    """
    axis = torch.linspace(-radius_mm, radius_mm, POINTS_ACROSS, device=device)
    at = (axis + 1j * axis[:, None]).flatten()
    at = at[at.abs() < radius_mm]
    values, best = read(at), axis.new_zeros(2)
    for reach_mm, offsets, reach, turns in ((FARTHEST_MM, 13, FARTHEST_TURN, 3), (5, 11, FARTHEST_TURN / 2, 5)):
        steps = (
            torch.linspace(-end, end, count, device=device) for end, count in ((reach_mm, offsets), (reach, turns))
        )
        lines = best + torch.cartesian_prod(*steps)
        opposite = _mirrored(at, lines[:, :1], lines[:, 1:])
        both = opposite.abs() < radius_mm
        count = both.sum(1, keepdim=True).clamp(min=1)
        ours, theirs = ((x - (x * both).sum(1, keepdim=True) / count) * both for x in (values, read(opposite)))
        correlations = torch.cosine_similarity(ours, theirs)
        best = lines[correlations.argmax()]
    return (best[0], best[1]) if correlations.max() > LEAST_SYMMETRY and best[0].abs() < FARTHEST_MM else None


def symmetrised(skin_mm: Tensor, error_mm: Tensor, angles: Tensor, line: tuple[Tensor, Tensor]) -> Tensor:
    """An outline less the part of its asymmetry that its errors explain.

    Args:
        skin_mm, error_mm: The skin's radius along each spoke, and the error to expect of it.
        angles: The spokes', clockwise from the front.
    """
    opposite = _mirrored(-1j * skin_mm * torch.exp(1j * angles), *line).cpu().numpy()
    skin, error, angle = (values.cpu().numpy() for values in (skin_mm, error_mm, angles))
    other_skin, other_error = (
        np.interp(angle, np.angle(1j * opposite), values, period=2 * np.pi) for values in (abs(opposite), error)
    )
    apart = (angle[:, None] - angle + np.pi) % (2 * np.pi) - np.pi
    own, other = (
        np.outer(size, size) * np.exp(-((apart / ERROR_ARC) ** 2) / 2) for size in (error, GUESS_PENALTY * other_error)
    )
    asymmetry = ASYMMETRY_MM**2 * np.exp(-((apart / ASYMMETRY_ARC) ** 2) / 2) + ROUGHNESS_MM**2 * np.eye(len(angle))
    difference = (skin - other_skin).clip(-LARGEST_MM, LARGEST_MM)
    # NumPy's solver would leave its threads spinning, and take the cores from torch.
    weights = torch.linalg.solve(torch.from_numpy(own + other + asymmetry), torch.from_numpy(difference).double())
    return skin_mm - (torch.from_numpy(own).double() @ weights).to(skin_mm)
