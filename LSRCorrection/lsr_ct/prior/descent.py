"""Minimise many independent objectives at once: Adam first, then L-BFGS.

`torch.optim` would tie the slices together in one line search, and importing it takes longer than correcting a slice.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]
"""From points `[slice, coordinate]` to each slice's loss."""

_MEMORY = 8
_PATIENCE = 4


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How to descend. A step is one evaluation of the objective and its gradient.

    Attributes:
        steps: The most steps.
        rate: Adam's step length.
        adam_share: The share of the steps that Adam takes.
        tolerance: Stop when `_PATIENCE` steps of L-BFGS lower no slice's loss by this fraction.
    """

    steps: int
    rate: float = 0.1
    adam_share: float = 0.3
    tolerance: float = 0.01


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _quasi_newton(gradient: Tensor, pairs: list[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion of Nocedal (1980), over (step, change of gradient, inverse of their product)."""
    shares = []
    for step, change, inverse in reversed(pairs):
        shares.append(inverse * _dot(step, gradient))
        gradient = gradient - shares[-1] * change
    direction = gradient * scale
    for step, change, inverse in pairs:
        direction = direction + (shares.pop() - inverse * _dot(change, direction)) * step
    return -direction


def minimise(objective: Objective, start: Tensor, schedule: Schedule) -> tuple[Tensor, int]:
    """Each slice's best point, which is never worse than its start, and the steps spent."""

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            loss = objective(point)
            return loss.detach()[:, None], torch.autograd.grad(loss.sum(), point)[0]

    if not schedule.steps:
        return start, 0
    best = point = start
    best_loss, best_gradient = evaluate(start)
    gradient, mean, power = best_gradient, torch.zeros_like(start), torch.zeros_like(start)
    adam_steps = max(1, round(schedule.steps * schedule.adam_share))
    scale, damping = schedule.rate / (gradient.abs().amax(1, keepdim=True) + 1e-20), torch.ones_like(best_loss)
    pairs: list[tuple[Tensor, Tensor, Tensor]] = []
    losses = []
    for count in range(1, schedule.steps + 1):
        if count <= adam_steps:
            mean, power = mean.lerp(gradient, 0.2), power.lerp(gradient**2, 0.01)
            spread = (power / (1 - 0.99**count)).sqrt()
            spread = spread + 0.3 * spread.mean(1, keepdim=True) + 1e-20
            step = -schedule.rate * min(1, count / 2) * mean / (1 - 0.8**count) / spread
        else:
            point, gradient = best, best_gradient
            step = damping * _quasi_newton(gradient, pairs, scale)
        loss, new_gradient = evaluate(point + step)
        change = (new_gradient - gradient).nan_to_num(0, 0, 0)
        point, gradient = point + step, new_gradient
        curvature = _dot(step, change)
        convex = curvature > 1e-20
        pairs = [*pairs[1 - _MEMORY :], (step.nan_to_num(0, 0, 0), change, torch.where(convex, 1 / curvature, 0))]
        scale = torch.where(convex, curvature / _dot(change / spread, change) / spread, scale)
        better = loss < best_loss
        best, best_gradient = torch.where(better, point, best), torch.where(better, gradient, best_gradient)
        best_loss = torch.where(better, loss, best_loss)
        if count > adam_steps:
            damping = torch.where(better, (2 * damping).clamp(max=1), damping / 2)
            losses.append(best_loss)
            if len(losses) > _PATIENCE and (best_loss > (1 - schedule.tolerance) * losses[-1 - _PATIENCE]).all():
                break
    return best, count
