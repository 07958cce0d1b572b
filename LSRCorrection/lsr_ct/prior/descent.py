"""Minimise many independent objectives at once: Adam first, then L-BFGS.

`torch.optim` would tie the slices together in one line search, and importing it takes longer than correcting a slice.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]
"""From points `[slice, coordinate]` to each slice's loss."""

_MEMORY = 8  # steps that L-BFGS remembers, and so the temporaries that it holds
_PATIENCE = 4  # steps; L-BFGS may reject a few in a row while it halves their length
_BETAS = 0.8, 0.99  # Adam's; the usual ones remember for longer than a search lasts
_WARM_UP = 2  # steps, over which Adam's rate rises
_FLOOR = 0.3  # of a slice's mean RMS gradient, added to each, so that latents that the data hardly see stay put
_TINY = 1e-20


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
    """Each slice's best point, which is never worse than its start, and the steps spent.

    >>> goals = torch.tensor([[1.0], [-2.0]])
    >>> minimise(lambda x: ((x - goals) ** 2).sum(1), torch.zeros(2, 1), Schedule(steps=12))[0].round(decimals=3)
    tensor([[ 1.],
            [-2.]])
    """

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            loss = objective(point)
            return loss.detach()[:, None], torch.autograd.grad(loss.sum(), point)[0]

    if not schedule.steps:
        return start, 0
    best = point = start
    best_loss, best_gradient = evaluate(start)
    gradient = best_gradient
    mean = power = torch.zeros_like(start)
    adam_steps = max(1, round(schedule.steps * schedule.adam_share))
    scale = schedule.rate / (gradient.abs().amax(1, keepdim=True) + _TINY)
    damping = torch.ones_like(best_loss)
    pairs: list[tuple[Tensor, Tensor, Tensor]] = []
    losses = []
    for count in range(1, schedule.steps + 1):
        if count <= adam_steps:
            mean = mean.lerp(gradient, 1 - _BETAS[0])
            power = power.lerp(gradient**2, 1 - _BETAS[1])
            spread = (power / (1 - _BETAS[1] ** count)).sqrt()
            spread = spread + _FLOOR * spread.mean(1, keepdim=True) + _TINY
            step = -schedule.rate * min(1, count / _WARM_UP) * mean / (1 - _BETAS[0] ** count) / spread
        else:
            point, gradient = best, best_gradient
            step = damping * _quasi_newton(gradient, pairs, scale)
        point = point + step
        loss, new_gradient = evaluate(point)
        change = (new_gradient - gradient).nan_to_num(0, 0, 0)
        gradient = new_gradient

        # Adam's steps teach L-BFGS the curvature too, and its spread is the preconditioner.
        curvature = _dot(step, change)
        convex = curvature > _TINY
        pairs = [*pairs[1 - _MEMORY :], (step.nan_to_num(0, 0, 0), change, torch.where(convex, 1 / curvature, 0))]
        scale = torch.where(convex, curvature / _dot(change / spread, change) / spread, scale)

        better = loss < best_loss
        best = torch.where(better, point, best)
        best_gradient = torch.where(better, gradient, best_gradient)
        best_loss = torch.where(better, loss, best_loss)
        if count > adam_steps:
            damping = torch.where(better, (2 * damping).clamp(max=1), damping / 2)
            losses.append(best_loss)
            if len(losses) > _PATIENCE and (best_loss > (1 - schedule.tolerance) * losses[-1 - _PATIENCE]).all():
                break
    return best, count
