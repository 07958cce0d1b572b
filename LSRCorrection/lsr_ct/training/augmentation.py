"""Makes new patients of the known ones."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .chance import Chance

ENHANCED_ABOVE = 1.06  # bone and contrast agent, whose brightness varies with the tube's voltage


def augment(images: Tensor, small: Tensor) -> Tensor:
    """Vary the pose, size, shape and contrast of square images. Lengths here are in half widths of the canvas.

    Args:
        small: For each image, whether it shows a head, neck or limb. These are often magnified as well, as they are
            when a correction draws its canvas tight around them.
    """
    chance, (count, size, _) = Chance(images), images.shape
    magnified = small[:, None, None] & chance.happens(0.6)
    zoom = chance.uniform(-0.17, 0.2).exp() * torch.where(magnified, chance.uniform(1, 1.9), 1)
    aspect = chance.uniform(-0.1, 0.1).exp()
    turn = chance.normal(0.07) + math.pi * chance.happens(0.04)
    mirror = torch.where(chance.happens(0.5), -1, 1)
    reach = torch.where(chance.happens(0.7), 0.1, 0.25)

    axis = torch.linspace(-1, 1, size, device=images.device)
    x, y = axis - reach * chance.uniform(-1, 1), axis[:, None] - reach * chance.uniform(-1, 1)
    across, down = x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos()
    source = torch.stack([across * mirror * aspect, down / aspect], 1)
    pliancy = chance.uniform(0.3, 1.3)[:, None]
    for knots, spread in ((5, 0.03), (12, 0.012)):
        pushes = spread * pliancy * torch.randn(count, 2, knots, knots, device=images.device)
        source = source + functional.interpolate(pushes, size, mode="bicubic", align_corners=True)
    source = (source / zoom[:, None]).permute(0, 2, 3, 1)
    moved = functional.grid_sample(images[:, None], source, "bicubic", align_corners=True)[:, 0].clamp(min=0)

    enhancement = (moved - ENHANCED_ABOVE).clamp(min=0) * chance.uniform(-0.3, 0.5)
    return (moved + enhancement) * chance.uniform(0.992, 1.008)
