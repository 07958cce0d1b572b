"""Normalised metal artifact reduction."""

import numpy as np
import torch
from scipy import ndimage

from ..tomo.inpainting import interpolate_gaps
from ..tomo.projector import Projector

SMOOTHING_MM = 0.8  # keeps noise from crossing the two thresholds
AIR_BELOW = 0.5  # relative to water
BONE_ABOVE = 1.25
PEDESTAL_MM = 5.0  # keeps the quotient finite where rays pass through air alone


def nmar(sinogram: torch.Tensor, measured: torch.Tensor, metal: torch.Tensor, projector: Projector) -> torch.Tensor:
    """Replace the metal's trace by NMAR (Meyer et al., Med Phys 2010).

    A linearly interpolated image is reduced to air, water and bone. The sinogram is divided by that image's
    projection, which leaves it nearly flat, is interpolated across the trace, and is multiplied back.

    Args:
        sinogram: `[slice, view, bin]` in millimetres of water.
        measured: True for the rays that miss the metal.
        metal: `[slice, row, column]` on the projector's grid, true in the metal.
    """
    tissues = tissue_classes(projector.fbp(interpolate_gaps(sinogram, measured)), metal, projector.grid.pixel_mm)
    expected = projector.project(tissues).clamp(min=0) + PEDESTAL_MM
    filled = interpolate_gaps((sinogram + PEDESTAL_MM) / expected, measured) * expected - PEDESTAL_MM
    return torch.where(measured, sinogram, filled)


def tissue_classes(images: torch.Tensor, metal: torch.Tensor, pixel_mm: tuple[float, float]) -> torch.Tensor:
    """Air as 0, soft tissue and the metal's place as 1, and bone as it is."""
    smooth = ndimage.gaussian_filter(images.cpu().numpy(), (0, *(SMOOTHING_MM / mm for mm in pixel_mm)))
    classes = np.where(smooth > BONE_ABOVE, smooth, smooth > AIR_BELOW)
    classes[ndimage.maximum_filter(metal.cpu().numpy(), (1, 3, 3)) > 0] = 1
    return torch.from_numpy(classes).to(images)
