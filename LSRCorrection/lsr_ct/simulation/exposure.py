"""What a detector reads behind tissue and metal: beam hardening, scatter and noise.

Readings are water-corrected, as a scanner's are: water alone reads its own thickness in millimetres.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from .materials import ATTENUATION_PER_MM, BONE_TO_WATER, KEV, MU_WATER_PER_MM

FILTER_MM = 9.0  # of aluminium, with the bow-tie filter's middle
ELECTRONIC_NOISE = 5.0  # photons
SCATTER_SHARE = 0.008
SCATTER_BINS = 61
CROSSTALK = 0.1  # the share of a bin's signal that reaches each neighbour


def split_tissue(images: torch.Tensor) -> dict[str, torch.Tensor]:
    """Amounts of water and of cortical bone that add up to these images at 70 keV."""
    bone = ((images - 1.1) / (BONE_TO_WATER - 1.1)).clamp(0, 1) * images
    return {"water": images - bone, "bone": bone / BONE_TO_WATER}


def expose(
    paths_mm: Mapping[str, torch.Tensor],
    noise: torch.Tensor,
    *,
    kvp: float = 120.0,
    photons: float | torch.Tensor = 1e6,
) -> torch.Tensor:
    """A polychromatic scan, from a Kramers spectrum behind aluminium.

    Args:
        paths_mm: For each material, `[slice, view, bin]`: how far each ray runs through it.
        noise: Standard normal numbers of that shape. Two scans with the same numbers differ by their objects alone.
        kvp: The tube's voltage.
        photons: What a bin counts with nothing in the beam.
    """
    spectrum = _spectrum(kvp)
    passed = _transmission({name: path.clamp(min=0) for name, path in paths_mm.items()}, spectrum)
    # Scatter arises in the patient, not in the rays that pass them by, and spreads widely.
    source = passed.clamp(max=0.01).flatten(0, -2)[:, None]
    scatter = F.avg_pool1d(source, SCATTER_BINS, 1, SCATTER_BINS // 2, count_include_pad=False).view_as(passed)
    counts = photons * (passed + SCATTER_SHARE * scatter)
    counts = counts + noise * (counts + ELECTRONIC_NOISE**2).sqrt()
    counts[..., 1:-1] += CROSSTALK * counts.diff(2)
    return _as_water(-(counts.clamp(min=1) / photons).log(), spectrum)


def _spectrum(kvp: float) -> dict[int, float]:
    """The share of the photons in each band that has any."""
    kev, aluminium = torch.tensor(KEV, dtype=torch.float64), torch.tensor(ATTENUATION_PER_MM["aluminium"])
    # Kramers' law gives (kvp - E) / E photons, and the detector weighs each by its energy.
    weights = (kvp - kev).clamp(min=0) * (-FILTER_MM * aluminium).exp()
    return {band: float(weight) for band, weight in enumerate(weights / weights.sum()) if weight > 0}


def _transmission(paths_mm: Mapping[str, torch.Tensor], spectrum: Mapping[int, float]) -> torch.Tensor:
    passed = torch.zeros_like(next(iter(paths_mm.values())))
    for band, weight in spectrum.items():
        depth = torch.zeros_like(passed)
        for name, path in paths_mm.items():
            depth.sub_(path, alpha=ATTENUATION_PER_MM[name][band])
        passed.add_(depth.clamp_(min=-60).exp_(), alpha=weight)
    return passed


def _as_water(depth: torch.Tensor, spectrum: Mapping[int, float]) -> torch.Tensor:
    """The thickness of water that attenuates as much."""
    step = 2.0
    water = torch.arange(-20, 1400, step, device=depth.device)
    table = -_transmission({"water": water}, spectrum).log()
    above = torch.bucketize(depth.contiguous(), table).clamp(1, len(table) - 1)
    return water[above] - step * (table[above] - depth) / (table[above] - table[above - 1])


def expose_by_curve(
    tissue_mm: torch.Tensor,
    metal_mm: torch.Tensor,
    noise: torch.Tensor,
    *,
    density: torch.Tensor,
    knee_mm: torch.Tensor,
    ceiling_mm: torch.Tensor,
    grain: torch.Tensor,
) -> torch.Tensor:
    """The same three effects as curves with free parameters, which span many metals, voltages and scanners at once.

    Rays that miss the metal read `tissue_mm` exactly. The bundled model was trained with this.

    Args:
        density: The metal's attenuation relative to water, before hardening.
        knee_mm: The thickness at which hardening sets in.
        ceiling_mm: The reading at which scatter outweighs the primary beam.
        grain: The noise's size, in millimetres of water, behind no object.
    """

    def capped(reading: torch.Tensor) -> torch.Tensor:
        return -torch.logaddexp(-MU_WATER_PER_MM * reading, -MU_WATER_PER_MM * ceiling_mm) / MU_WATER_PER_MM

    hardened = knee_mm * torch.log1p(density * metal_mm / (knee_mm + tissue_mm)) * (1 + tissue_mm / knee_mm).sqrt()
    reading = tissue_mm + capped(tissue_mm + hardened) - capped(tissue_mm)
    return reading + (metal_mm > 0) * noise * (grain * (MU_WATER_PER_MM * reading / 2).exp()).clamp(max=28)
