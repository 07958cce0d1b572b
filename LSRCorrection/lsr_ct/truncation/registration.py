"""Find where an earlier scan of a patient lies in a later one, whatever their grids and frames of reference.

All shifts are tried at once by normalised cross-correlation within the field (Padfield, IEEE TIP 2012), and SimpleITK
refines the best into a rigid motion. Points are `[..., 3]` in LPS mm.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, signal

from ..tomo.geometry import Grid, centred
from ..volume.stack import Stack

VOXEL_MM = 4.0
SHADING_MM = 20.0  # what varies more slowly than this may be cupping or scatter, and is not compared
ROLLS_DEG = 0, -10, 10
LEAST_OVERLAP = 0.6  # of the shorter scan's length
THINNEST_MM = 30.0  # a thinner slab does not tell how it is tilted
METRIC_POINTS = 12_000


@dataclass(frozen=True)
class Slices:
    """Images with their place in the patient. They may be tilted, and unevenly spaced.

    Attributes:
        values: `[slice, row, column]`.
        middles: Each slice's middle.
        axes: Rows: the unit steps to the right, down, and across the slices.
    """

    values: np.ndarray
    grid: Grid
    middles: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, stack: Stack, values: np.ndarray, grid: Grid, indices: list[int] | slice = slice(None)) -> Slices:
        """Images on a grid that is centred on some of a stack's slices."""
        return cls(values, grid, stack.middles[indices], stack.axes)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points' fractional indices `[3, ...]`, and how far past the first or the last slice they lie, in mm."""
        right, down, height = np.moveaxis(points @ self.axes.T, -1, 0)
        own = self.middles @ self.axes.T
        order = np.argsort(own[:, 2])
        own = own[order]
        rows = (down - np.interp(height, own[:, 2], own[:, 1])) / self.grid.pixel_mm[0] + (self.grid.shape[0] - 1) / 2
        columns = (right - np.interp(height, own[:, 2], own[:, 0])) / self.grid.pixel_mm[1] + (
            self.grid.shape[1] - 1
        ) / 2
        past_mm = np.maximum(own[0, 2] - height, height - own[-1, 2]).clip(0)
        return np.stack([np.interp(height, own[:, 2], order), rows, columns]), past_mm

    def at(self, points: np.ndarray, fill: float = 0.0, order: int = 1) -> np.ndarray:
        """Interpolated values. Beside the slices lies `fill`, and past the ends the last slice repeats."""
        return ndimage.map_coordinates(self.values, self.locate(points)[0], np.float32, order=order, cval=fill)

    def lattice(self, axes: np.ndarray, margin_layers: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates along `axes` of the first corner of a box of voxels around the slices, and its points."""
        corners = np.array([[x, y, 0] for x in (-1, 1) for y in (-1, 1)]) * [*self.grid.size_mm[::-1], 0] / 2
        held = (self.middles[:, None] + corners @ self.axes).reshape(-1, 3) @ axes.T
        counts = (np.ptp(held, axis=0) / VOXEL_MM + 0.5).astype(int) + 1 + [0, 0, 2 * margin_layers]
        middle = (held.min(0) + held.max(0)) / 2
        z, y, x = np.meshgrid(*(middle[k] + centred(counts[k], VOXEL_MM) for k in (2, 1, 0)), indexing="ij")
        local = np.stack([x, y, z], -1)
        return local[0, 0, 0], local @ axes


def contrast(density: np.ndarray) -> np.ndarray:
    """Densities as they are compared: without metal, and with fat, muscle and bone further apart."""
    return density.clip(0, 1.5) + density.clip(0.85, 1.35) - 0.85


def detail(images: np.ndarray, known: np.ndarray, sigma: float) -> np.ndarray:
    """The known pixels of `[..., row, column]` less their Gaussian mean over `sigma` pixels."""
    total, weight = (
        ndimage.gaussian_filter(x.astype(np.float32), sigma, axes=(-2, -1), truncate=2.5)
        for x in (images * known, known)
    )
    return (images - total / weight.clip(1e-3)) * known


def register(scan: Slices, known: Slices, reference: Slices) -> np.ndarray:
    """The 4 x 4 rigid motion from points of the scan to the same anatomy in the reference.

    Args:
        scan, reference: Densities relative to water, at about `VOXEL_MM` resolution.
        known: 1 where the scan's can be trusted.
    """
    axes = scan.axes
    corner, points = scan.lattice(axes)
    fixed = contrast(scan.at(points))
    mask = (known.at(points) > 0.99) & (scan.locate(points)[1] < VOXEL_MM)
    moving_corner, moving_points = reference.lattice(axes, margin_layers=2)
    moving = contrast(reference.at(moving_points))
    covered = reference.locate(moving_points)[1] < VOXEL_MM

    middle = corner + (np.array(fixed.shape[::-1]) - 1) / 2 * VOXEL_MM
    roll_deg, offset = _best_shift(fixed, mask, moving, covered)
    motion = sitk.Euler3DTransform(middle, 0, 0, np.radians(roll_deg), moving_corner - corner + offset[::-1] * VOXEL_MM)
    _refine(motion, _image(fixed, corner), _image(mask.astype(np.uint8), corner), _image(moving, moving_corner))
    matrix = np.eye(4)
    matrix[:3, :3] = axes.T @ np.reshape(motion.GetMatrix(), (3, 3)) @ axes
    matrix[:3, 3] = axes.T @ motion.TransformPoint((0.0, 0.0, 0.0))
    return matrix


def _best_shift(
    fixed: np.ndarray, mask: np.ndarray, moving: np.ndarray, covered: np.ndarray
) -> tuple[float, np.ndarray]:
    """The roll, and the voxel of `moving` on which the first of `fixed` then lies, for which they correlate best."""
    steps = np.array([1 + (min(len(fixed), len(moving)) > 16), 2, 2])

    def thinned(values: np.ndarray) -> np.ndarray:
        smooth = ndimage.gaussian_filter(values.astype(np.float32), 0.4 * steps * (steps > 1))
        return smooth[:: steps[0], :: steps[1], :: steps[2]]

    def correlate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return signal.fftconvolve(a, b[::-1, ::-1, ::-1])

    moving = thinned(detail(moving, np.ones_like(covered), SHADING_MM / VOXEL_MM) * covered)
    fixed = detail(fixed, mask, SHADING_MM / VOXEL_MM)
    weight = thinned(mask)
    # The reference counts as air beside its slices, and as unknown past their ends.
    layers = thinned(covered).max((1, 2))[:, None, None]
    overlap = correlate(layers, weight.sum((1, 2), keepdims=True))
    own_energy = correlate(layers, (thinned(fixed) ** 2).sum((1, 2), keepdims=True)).clip(1e-6)
    # The floor keeps a corner of the field from matching a scrap of the reference.
    norm = np.sqrt(own_energy * correlate(moving**2, weight).clip(0.3 * own_energy))
    enough = overlap >= LEAST_OVERLAP * overlap.max()
    found = []
    for roll_deg in ROLLS_DEG:
        score = (
            enough * correlate(moving, thinned(ndimage.rotate(fixed, -roll_deg, (2, 1), reshape=False, order=1))) / norm
        )
        place = np.array(np.unravel_index(score.argmax(), score.shape)) - weight.shape + 1
        found.append((score.max(), roll_deg, place * steps))
    return max(found, key=lambda candidate: candidate[0])[1:]


def _image(values: np.ndarray, corner: np.ndarray) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    image.SetSpacing([VOXEL_MM] * 3)
    image.SetOrigin(corner.tolist())
    return image


def _refine(motion: sitk.Euler3DTransform, fixed: sitk.Image, mask: sitk.Image, moving: sitk.Image) -> None:
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(mask)
    method.SetMetricSamplingStrategy(method.RANDOM if fixed.GetNumberOfPixels() > METRIC_POINTS else method.NONE)
    method.SetMetricSamplingPercentage(min(1, METRIC_POINTS / fixed.GetNumberOfPixels()), seed=1)
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        learningRate=2, minStep=0.03, numberOfIterations=100, relaxationFactor=0.6, gradientMagnitudeTolerance=1e-8
    )
    method.SetOptimizerScalesFromPhysicalShift()
    tilts = float(min(fixed.GetDepth(), moving.GetDepth() - 4) * VOXEL_MM > THINNEST_MM)
    method.SetOptimizerWeights([tilts, tilts, 1, 1, 1, 1])
    method.SetInitialTransform(motion, inPlace=True)
    method.Execute(fixed, moving)
