"""Decide whether a finished scan is cupped, and take the bias off.

Inside the field a scan is the truth plus a smooth bias (`tomo/interior.py`), which is fitted to the scan's difference
from a guess at the truth. Any guess has errors of its own, which the fit takes for a bias too. So the bias must prove
itself: a true one spreads the histogram's peaks of fat and muscle, and taking it off narrows them. A false one does
the opposite, whatever the grey scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage, special
from torch import Tensor

from ..prior.checks import mean_over
from ..prior.skin import SPOKES, spoke_angles
from ..tomo.resampling import dilate
from ..tomo.units import HU_PER_WATER
from ..volume.stack import Stack
from .field import Field
from .scan import CutScan, sample

# Among 94 correct slices, of which half had another scale, more contrast or more noise, the largest gain was 0.065.
LEAST_GAIN, LEAST_SPREAD_HU = 0.08, 11.0
LEAST_STATED_GAIN, LEAST_STATED_SPREAD_HU = 0.04, 8.0  # where the header says that the rays end at the field's edge
LEAST_DOUBTED_GAIN, LEAST_DOUBTED_SPREAD_HU = 0.25, 40.0  # streaks, and limbs that the prior misjudges, mimic less
AIR, MOST_AIR = 0.06, 0.35  # a field that holds more air shows limbs, or cuts a trunk so little that only a rim counts
LEAST_RIM_GAIN = -0.05  # a rim on one arm hardly changes the histogram
FAINTEST_THIN_RIM, SHORTEST_RIM_MM = 0.15, 25.0  # skin is about 0.1 denser than the fat under it
SOFT_TISSUE = 0.8, 1.2
DENOISING_MM, HISTOGRAM_BLUR_HU = 1.4, 4.0
SAME_CIRCLE = 0.95  # a field that reaches this share of the data collection radius ends where the rays do
JITTER = 0.015  # how much a slice's fitted bias differs from its neighbours' by chance

Guess = Callable[[int], Tensor]
"""From a slice's index to an unbiased estimate of it, `[1, row, column]`."""


def stated_rays(stack: Stack, field: Field) -> Literal["complete", "truncated"] | None:
    """What the header says of the rays: whether they reach well past the field, or end at its edge."""
    stated = stack.volume.fields
    if not stated or not stated.data_collection_diameter_mm:
        return None
    centre_mm = stated.data_collection_centre_mm
    apart_mm = np.hypot(*np.subtract(stack.from_patient(centre_mm), field.centre)) if centre_mm else 0
    shown_mm = min(2 * field.radius_mm, *(field.sides_mm or stack.grid.size_mm)) / 2
    same_mm = SAME_CIRCLE * stated.data_collection_diameter_mm / 2
    if apart_mm + (field.radius_mm if field.circular else shown_mm) < same_mm:
        return "complete"
    return "truncated" if shown_mm > same_mm else None


@dataclass(frozen=True)
class Evidence:
    """What one slice says of a bias.

    Attributes:
        spread_hu: The fitted bias's standard deviation in soft tissue. Its mean could be the scanner's calibration.
        gain: By how much the entropy of the soft tissue's histogram falls without it.
        air: The share of the field that is air.
        rim: Whether the slice has the bright rim of rays that were not extrapolated.
        unbiased: The slice without it.
    """

    spread_hu: float
    gain: float
    air: float
    rim: bool
    unbiased: Tensor

    @classmethod
    def of(cls, scan: CutScan, index: int, guess: Tensor) -> Evidence:
        image, edge = scan.read(index), scan.edge(index)
        fit = edge.biases.fit(image - guess, edge.valid(image))
        unbiased, rim = edge.unbiased(image, fit, guess), edge.has_rim(image) or _has_thin_rim(scan, index, image)
        soft = edge.valid(image) & ~dilate((guess < SOFT_TISSUE[0]) | (guess > SOFT_TISSUE[1]) | ~edge.known)
        air = float((guess < AIR)[:, edge.known].float().mean())
        if soft.sum() < 100:
            return cls(0, 0, air, rim, unbiased)
        smooth = edge.smoothed(image, DENOISING_MM)[soft]
        bias = edge.biases.draw(fit)[soft]
        return cls(HU_PER_WATER * float(bias.std()), _entropy(smooth) - _entropy(smooth - bias), air, rim, unbiased)


def _has_thin_rim(scan: CutScan, index: int, image: Tensor) -> bool:
    """Whether most of the cut tissue brightens steadily in its last pixels. Bone does so only here and there."""
    grid, directions = scan.stack.grid, scan.directions(spoke_angles(4 * SPOKES, image.device))
    edge_mm = scan.edge_mm(index, directions)
    depths_mm = max(grid.pixel_mm) * image.new_tensor([[1], [3], [8]])
    last, near, within = sample(image, grid, scan.origin + directions * (edge_mm - depths_mm))
    cut = (last > 0.7) & (within > 0.7)
    if 2 * np.pi * (edge_mm * cut).mean() < SHORTEST_RIM_MM:
        return False
    rises = (last - within).minimum(5 * (near - within)).minimum(3 * (last - near))
    return bool(rises[cut].median() > FAINTEST_THIN_RIM)


def _entropy(values: Tensor) -> float:
    hu = (HU_PER_WATER * (values - values.median())).clamp(-1500, 1500).round().long() + 1500
    counts = ndimage.gaussian_filter1d(np.bincount(hu.cpu().numpy(), minlength=3001).astype(float), HISTOGRAM_BLUR_HU)
    return float(special.entr(counts / counts.sum()).sum())


def is_cupped(slices: list[Evidence], rays: str | None, *, streaked: bool) -> bool:
    """The verdict on a volume. It rests on medians, so that more slices give a false bias no more chances.

    A bright rim overrules the header, which registration may have copied from another scan.
    """
    if any(one.rim and one.gain > LEAST_RIM_GAIN for one in slices):
        return True
    if rays == "complete":
        return False
    gain, spread_hu, air = np.median([(one.gain, one.spread_hu, one.air) for one in slices], 0)
    if streaked or air > MOST_AIR:
        return bool(gain > LEAST_DOUBTED_GAIN and spread_hu > LEAST_DOUBTED_SPREAD_HU)
    if rays == "truncated":
        return bool(gain > LEAST_STATED_GAIN and spread_hu > LEAST_STATED_SPREAD_HU)
    return bool(gain > LEAST_GAIN and spread_hu > LEAST_SPREAD_HU)


class Biases:
    """The fitted biases of a scan's slices."""

    def __init__(self, scan: CutScan, guess: Guess) -> None:
        self._scan, self._guess = scan, guess
        self._fits: dict[int, Tensor] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._fits

    def fit(self, index: int) -> Tensor:
        """Fit a slice's bias, and return the slice without it."""
        image, edge, guess = self._scan.read(index), self._scan.edge(index), self._guess(index)
        self._fits[index] = edge.biases.fit(image - guess, edge.valid(image))
        return edge.unbiased(image, self._fits[index], guess)

    def unbiased(self, index: int) -> Tensor:
        """A slice without its bias. Where that differs little from the neighbours', their mean is the better guess."""
        edge, own = self._scan.edge(index), self._fits[index]
        shift = self._scan.pooled(index, self._fits) - own
        change = mean_over(edge.biases.draw(shift) ** 2, edge.known[None])
        return edge.unbiased(self._scan.read(index), own + shift / (1 + change / JITTER**2), self._guess(index))
