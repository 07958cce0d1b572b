"""Decide whether a finished scan is cupped, and take the bias off.

Inside the field a scan is the truth plus a smooth bias (`tomo/interior.py`), which is fitted to the scan's difference
from a guess at the truth. Any guess has errors of its own, which the fit takes for a bias too. So the bias must prove
itself: a true one spreads the histogram's peaks of fat and muscle, and taking it off narrows them. A false one does
the opposite, whatever the grey scale.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy import ndimage, special
from torch import Tensor

from ..prior.checks import mean_over
from ..tomo.resampling import dilate
from ..tomo.units import HU_PER_WATER
from ..volume.stack import Stack
from .field import Field
from .outline import FINE_SPOKES
from .scan import CutScan

# The least gain and spread in HU that count as cupping. Correct slices of trunks gave gains of up to 0.065.
USUAL_BOUNDS = 0.08, 11.0
STATED_BOUNDS = 0.04, 8.0  # where the header says that the rays end at the field's edge
DOUBTED_BOUNDS = 0.25, 40.0  # streaks, and heads and limbs that the prior misjudges, mimic less
AMPLE_TISSUE_MM2 = 18_000.0  # less soft tissue gains more by chance, so the least gain rises in proportion
AIR = 0.06
MOST_AIR = 0.35  # a field that holds more shows limbs, or cuts a trunk so little that only a rim counts
LEAST_RIM_GAIN = -0.05  # a rim on one arm hardly changes the histogram
FAINTEST_RISE = 0.15  # of a rim above the tissue within; skin is about 0.1 denser than the fat under it
SHORTEST_RIM_MM = 25.0  # or the radius of a smaller field
RIM_DEPTHS_PIXELS = 1, 3, 8
TISSUE = 0.7
SOFT_TISSUE = 0.8, 1.2
FEWEST_PIXELS = 100  # of soft tissue, for a histogram
DENOISING_MM = 1.4
MOST_DENOISING = 0.02  # of the radius of a small field, whose bias more would blur
HISTOGRAM_BLUR_HU = 4.0
HISTOGRAM_REACH_HU = 1500
SAME_CIRCLE = 0.95  # a field that reaches this share of the data collection radius ends where the rays do
JITTER = 0.015  # how much a slice's fitted bias differs from its neighbours' by chance

StatedRays = Literal["complete", "truncated"] | None


def stated_rays(stack: Stack, field: Field) -> StatedRays:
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


def fit_bias(scan: CutScan, index: int, image: Tensor, guess: Tensor) -> Tensor:
    """The coefficients of the bias that best explains a slice's difference from a guess at it."""
    edge = scan.edge(index)
    return edge.biases.fit(image - guess, edge.valid(image))


def pooled_bias(scan: CutScan, index: int, fits: Mapping[int, Tensor]) -> Tensor:
    """A slice's bias. Where that differs little from the neighbours', their mean is the better guess."""
    edge = scan.edge(index)
    shift = scan.pooled(index, fits) - fits[index]
    change = mean_over(edge.biases.draw(shift) ** 2, edge.known[None])
    return fits[index] + shift / (1 + change / JITTER**2)


@dataclass(frozen=True)
class Evidence:
    """What one slice says of a bias.

    Attributes:
        spread_hu: The fitted bias's standard deviation in soft tissue. Its mean could be the scanner's calibration.
        gain: By how much the entropy of the soft tissue's histogram falls without it.
        soft_mm2: The area of that tissue.
        air: The share of the field that is air.
        rim: Whether the slice has the bright rim of rays that were not extrapolated.
        unbiased: The slice without the bias.
    """

    spread_hu: float
    gain: float
    soft_mm2: float
    air: float
    rim: bool
    unbiased: Tensor

    @classmethod
    def of(cls, scan: CutScan, index: int, guess: Tensor) -> Evidence:
        image = scan.read(index)
        edge = scan.edge(index)
        fit = fit_bias(scan, index, image, guess)
        soft = edge.valid(image) & ~dilate((guess < SOFT_TISSUE[0]) | (guess > SOFT_TISSUE[1]) | ~edge.known)
        spread_hu = gain = 0.0
        if soft.sum() >= FEWEST_PIXELS:
            smooth = edge.smoothed(image, min(DENOISING_MM, MOST_DENOISING * scan.field.radius_mm))[soft]
            bias = edge.biases.draw(fit)[soft]
            spread_hu = HU_PER_WATER * float(bias.std())
            gain = _entropy(smooth) - _entropy(smooth - bias)
        air = float((guess < AIR)[:, edge.known].float().mean())
        rim = gain > LEAST_RIM_GAIN and _rises_to_rim(scan, index, image)
        soft_mm2 = int(soft.sum()) * float(np.prod(scan.stack.grid.pixel_mm))
        return cls(spread_hu, gain, soft_mm2, air, rim, edge.unbiased(image, fit, guess))


def _rises_to_rim(scan: CutScan, index: int, image: Tensor) -> bool:
    """Whether most of the cut tissue brightens toward the edge. A vertebra or a rib does so only here and there."""
    spokes = scan.spokes(FINE_SPOKES)
    edge_mm = scan.edge_mm(index, spokes)
    depths_mm = max(scan.stack.grid.pixel_mm) * image.new_tensor(RIM_DEPTHS_PIXELS)[:, None]
    last, near, within = scan.sample(image, spokes * (edge_mm - depths_mm))
    cut = (last > TISSUE) & (within > TISSUE)
    cut_mm = 2 * np.pi * (edge_mm * cut).mean()
    if cut_mm < min(SHORTEST_RIM_MM, scan.field.radius_mm) or (last - within)[cut].median() < FAINTEST_RISE:
        return False
    # A rim steepens, with a fifth of its rise before `near` and a third after it, unless the grey scale clips it.
    steady = torch.minimum(5 * (near - within), 3 * (last - near))
    return bool(steady[cut].median() > FAINTEST_RISE) or scan.edge(index).has_rim(image)


def _entropy(values: Tensor) -> float:
    hu = (HU_PER_WATER * (values - values.median())).clamp(-HISTOGRAM_REACH_HU, HISTOGRAM_REACH_HU).round().long()
    counts = np.bincount(hu.cpu().numpy() + HISTOGRAM_REACH_HU, minlength=2 * HISTOGRAM_REACH_HU + 1)
    shares = ndimage.gaussian_filter1d(counts / counts.sum(), HISTOGRAM_BLUR_HU)
    return float(special.entr(shares).sum())


def is_cupped(slices: list[Evidence], rays: StatedRays, *, doubted: bool) -> bool:
    """Whether a volume without a rim is cupped. Medians decide, so more slices give a false bias no more chances."""
    if rays == "complete" or not slices:
        return False
    gain, spread_hu, soft_mm2, air = np.median([(one.gain, one.spread_hu, one.soft_mm2, one.air) for one in slices], 0)
    bounds = STATED_BOUNDS if rays == "truncated" else USUAL_BOUNDS
    least_gain, least_spread_hu = bounds
    least_gain = min(least_gain * max(1, AMPLE_TISSUE_MM2 / max(1, soft_mm2)), DOUBTED_BOUNDS[0])
    if doubted or air > MOST_AIR:
        least_gain, least_spread_hu = DOUBTED_BOUNDS
    return bool(gain > least_gain and spread_hu > least_spread_hu)
