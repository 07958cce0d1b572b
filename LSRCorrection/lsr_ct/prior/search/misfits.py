"""How far a generated image is from the data that can be trusted."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from ...tomo.projector import Projector
from ...tomo.resampling import blur

Misfit = Callable[[Tensor, list[int]], Tensor]
"""From the images of some rows of a batch, and those rows, to each one's misfit."""


def ray_misfit(projector: Projector, rays: Tensor, weights: Tensor) -> Misfit:
    """`|M (X D(z) - q)|^2`, Eq. 2 of Kabelac et al. (Med Phys 2025), as a mean over the measured rays.

    It is taken mostly on the differences between neighbouring bins. That weighs edges as the
    reconstruction does, and converges about three times as fast. The finest differences are softened: fitting them
    teaches the decoder the resampling, not the patient.
    """
    weights = weights / weights.mean((1, 2), keepdim=True).clamp(min=1e-6)
    pairs = weights[..., 1:].minimum(weights[..., :-1])

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        residual = projector.project(images) - rays[rows]
        level = (weights[rows] * residual**2).mean((1, 2))
        return (blur(pairs[rows] * residual.diff(), (0, 0.5)) ** 2).mean((1, 2)) + 1e-3 * level

    return misfit


def pixel_misfit(target: Tensor, weights: Tensor, block: int = 1) -> Misfit:
    """The weighted mean squared difference from `target`, or that of its means over blocks of pixels."""
    weights = weights.expand_as(target)
    share = weights.mean((1, 2)).clamp(min=1e-6)

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        means = functional.avg_pool2d((images - target[rows]) * weights[rows], block)
        return (means**2).mean((1, 2)) / share[rows]

    return misfit


def vagueness(where: Tensor) -> Misfit:
    """Penalises values below air, and between air and fat. An unsure prior blurs the skin into such a haze."""

    def misfit(images: Tensor, rows: list[int]) -> Tensor:
        haze = images.clamp(0, 0.9) * (0.9 - images).clamp(0, 0.9) * where[rows]
        return (haze + 10 * images.clamp(max=0) ** 2).mean((1, 2))

    return misfit


def weighted_sum(*terms: tuple[float, Misfit]) -> Misfit:
    return lambda images, rows: sum(
        (weight * term(images, rows) for weight, term in terms), images.new_zeros(len(rows))
    )
