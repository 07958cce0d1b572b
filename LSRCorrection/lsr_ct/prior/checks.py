"""Evidence on whether the prior fits a scan. Where it does not, a classical method takes over.

The bounds lie between what real trunks gave and what phantoms, limbs, animals and sagittal slices gave.
"""

import torch
from torch import Tensor

from ..tomo.resampling import blur
from .prior import Encoding

WORST_MISFIT_HU = 40.0
_NARROWEST_FIELD_MM = 120.0
_LEAST_TEXTURE = 0.15
_WORST_DISAGREEMENT = 0.27


def mean_over(values: Tensor, where: Tensor) -> Tensor:
    """Each slice's mean over the marked pixels."""
    return (values * where).sum((1, 2)) / where.sum((1, 2)).clamp(min=1)


def misfit_hu(difference: Tensor, trusted: Tensor, pixel_mm: float) -> Tensor:
    """The mean size of the difference between the prior's image and trusted data, without the noise."""
    return 1000 * mean_over(blur(difference * trusted, 2 / pixel_mm).abs(), trusted)


def why_not_extend(seen: Tensor, images: Tensor, inside: Tensor, pixel_mm: float, misfits_hu: Tensor) -> str | None:
    """The reason not to trust the prior outside the field, if there is one.

    Args:
        seen: Some slices on the prior's canvas, with no more than a smooth bias inside the field.
        images: The encoder's answer for them, as the mean of several passes.
        inside: The field.
    """
    inside = inside.expand_as(seen)
    if 2 * pixel_mm * (inside.sum((1, 2)).max() / torch.pi).sqrt() < _NARROWEST_FIELD_MM - 2 * pixel_mm:
        return f"the field is under {_NARROWEST_FIELD_MM:.0f} mm wide"
    if misfits_hu.median() > WORST_MISFIT_HU:
        return "it does not reproduce the scanned part"
    # Soft tissue is a patchwork of fat, muscle and organs. Noise is not, since the prior's image lacks it.
    soft = blur(((images - 1).abs() > 0.25) | ~inside, 4 / pixel_mm) < 0.01
    scanned, imagined = (blur(image, 2 / pixel_mm) - blur(image, 4 / pixel_mm) for image in (seen, images))
    textured = (scanned * imagined > 0) & (scanned.abs().minimum(imagined.abs()) > 0.003)
    if soft.any() and textured[soft].float().mean() < _LEAST_TEXTURE:
        return "the object is as uniform as a phantom"
    return None


def why_not_trust(estimate: Encoding, inside: Tensor) -> str | None:
    """The reason not to trust an outline that comes from the encoder alone, if there is one."""
    body, first_body = estimate.images > 0.5, estimate.decoded > 0.5
    disagree = ((body != first_body) & ~inside).sum() > _WORST_DISAGREEMENT * body.sum()
    return "its guesses at the outline disagree" if disagree else None
