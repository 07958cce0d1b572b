"""The figures of one slice against its truth. Images are `[row, column]` in HU. Free of torch."""

import numpy as np
from scipy import ndimage

from ..tomo.geometry import Grid

DARKEST_HU = -1024.0  # both images are cut off here, as a stored scan is
BONE_HU = 250.0
SSIM_WINDOW_HU = (-1000.0, 1000.0)
RIM_MM, CLEARANCE_MM, NEAR_MM = 2.0, 2.0, 40.0
LEAST_BONE_MM2 = 100.0


def truncation_figures(result: np.ndarray, truth: np.ndarray, grid: Grid, radius_mm: float) -> dict[str, float]:
    """Mean absolute error inside the field of measurement, short of its rim, and from there to the grid's circle."""
    error, distance = abs(_error(result, truth)), grid.distance_mm()
    outside = (distance > radius_mm) & (distance < grid.size_mm[0] / 2 - 1)
    return {
        "mae_inside": float(error[distance < radius_mm - RIM_MM].mean()),
        "mae_outside": float(error[outside].mean()),
    }


def metal_figures(result: np.ndarray, truth: np.ndarray, grid: Grid, metal: np.ndarray) -> dict[str, float]:
    """RMSE and SSIM over the body beside the metal, and the Dice overlap of bone near it, if there is any."""
    away = ndimage.distance_transform_edt(~metal, grid.pixel_mm)
    body = ndimage.binary_fill_holes(ndimage.binary_opening(truth > -500, iterations=2))
    tissue = body & (away > CLEARANCE_MM)
    figures = {
        "rmse": float(np.sqrt(np.mean(_error(result, truth)[tissue] ** 2))),
        # The truth has no implant, and a result keeps it: SSIM's windows must not see that as a difference.
        "ssim": float(ssim(np.where(away > CLEARANCE_MM, result, truth), truth)[tissue].mean()),
    }
    found, true = ((image > BONE_HU) & tissue & (away < NEAR_MM) for image in (result, truth))
    if true.sum() * grid.pixel_mm[0] * grid.pixel_mm[1] >= LEAST_BONE_MM2:
        figures["bone_dice"] = float(2 * (found & true).sum() / (found.sum() + true.sum()))
    return figures


def ssim(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each pixel's structural similarity, in a Gaussian window of 1.5 pixels (Wang et al., IEEE TIP 2004)."""
    x, y = (np.interp(image, SSIM_WINDOW_HU, (0, 1)) for image in (first, second))
    mean_x, mean_y, xx, yy, xy = (ndimage.gaussian_filter(v, 1.5, truncate=3.5) for v in (x, y, x * x, y * y, x * y))
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    return (
        (2 * product + 0.01**2) / (squares + 0.01**2) * (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)
    )


def _error(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.maximum(result, DARKEST_HU, dtype=np.float32) - np.maximum(truth, DARKEST_HU, dtype=np.float32)
