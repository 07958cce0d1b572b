"""What a detector reads behind tissue and metal: beam hardening, scatter and noise.

Readings are water-corrected, as a scanner's are: water alone reads its own thickness in millimetres.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .materials import ATTENUATION_PER_MM, BONE_TO_WATER, KEV, MU_WATER_PER_MM

SCATTER_BINS = 61  # how widely scatter spreads along the detector
SCATTERING = 0.01  # A ray that transmits more lies mostly beside the patient, and scatters no more than this one.
WATER_TABLE_MM = -20, 1400, 2.0  # from, to and step: from noise in air to the reading of a bin that counts nothing
LOUDEST_NOISE_MM = 28.0  # of `expose_by_curve`, since a count cannot fall below a few photons


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """A tube with a Kramers spectrum, and the detector that faces it.

    Attributes:
        kvp: The tube's voltage.
        filter_mm: Aluminium in the beam, with the bow-tie filter's middle.
        photons: What a bin counts with nothing in the beam.
        scatter_share: Scatter, as a share of the primary beam behind the patient.
        electronic_noise: In photons.
        crosstalk: The share of a bin's signal that reaches each neighbour.
        least_count: Lower counts are raised to this before the logarithm.
    """

    kvp: float = 120.0
    filter_mm: float = 9.0
    photons: float | Tensor = 1e6
    scatter_share: float = 0.008
    electronic_noise: float = 5.0
    crosstalk: float = 0.1
    least_count: float = 1.0

    def transmission(self, paths_mm: Mapping[str, Tensor]) -> Tensor:
        """The share of the beam that passes, sum_E w(E) exp(-sum_m mu_m(E) l_m), for paths of any one shape."""
        kev, aluminium = torch.tensor(KEV, dtype=torch.float64), torch.tensor(ATTENUATION_PER_MM["aluminium"])
        # Kramers' law gives (kvp - E) / E photons, and the detector weighs each by its energy.
        weights = (self.kvp - kev).clamp(min=0) * (-self.filter_mm * aluminium).exp()
        passed = torch.zeros_like(next(iter(paths_mm.values())))
        for band, weight in enumerate((weights / weights.sum())[weights > 0].tolist()):
            depth = torch.zeros_like(passed)
            for name, path in paths_mm.items():
                depth.sub_(path, alpha=ATTENUATION_PER_MM[name][band])
            passed.add_(depth.clamp_(min=-60).exp_(), alpha=weight)
        return passed

    def detect(self, passed: Tensor, noise: Tensor) -> Tensor:
        """The reading in mm of water for a transmission `[..., bin]`, given standard normal `noise` of that shape."""
        # Scatter arises in the patient, not in the rays that pass them by, and spreads widely.
        source = passed.clamp(max=SCATTERING)
        scatter = source @ _spreading(passed.shape[-1]).to(passed.device)
        counts = self.photons * (passed + self.scatter_share * scatter)
        counts = counts + noise * (counts + self.electronic_noise**2).sqrt()
        counts[..., 1:-1] += self.crosstalk * counts.diff(2)
        return self._as_water(-(counts.clamp(min=self.least_count) / self.photons).log())

    def _as_water(self, depth: Tensor) -> Tensor:
        """The thickness of water that attenuates as much."""
        step = WATER_TABLE_MM[2]
        water = torch.arange(*WATER_TABLE_MM, device=depth.device)
        table = -self.transmission({"water": water}).log()
        above = torch.bucketize(depth.contiguous(), table).clamp(1, len(table) - 1)
        return water[above] - step * (table[above] - depth) / (table[above] - table[above - 1])


def _spreading(bins: int) -> Tensor:
    """The matrix that takes a running mean over `SCATTER_BINS`."""
    near = ((torch.arange(bins)[:, None] - torch.arange(bins)).abs() <= SCATTER_BINS // 2).float()
    return near / near.sum(0)


def split_tissue(images: Tensor) -> dict[str, Tensor]:
    """Amounts of water and of cortical bone that add up to these images at 70 keV."""
    bone = ((images - 1.1) / (BONE_TO_WATER - 1.1)).clamp(0, 1) * images
    return {"water": images - bone, "bone": bone / BONE_TO_WATER}


def expose_by_curve(
    tissue_mm: Tensor,
    metal_mm: Tensor,
    noise: Tensor,
    *,
    density: Tensor,
    knee_mm: Tensor,
    ceiling_mm: Tensor,
    headroom_mm: Tensor,
    grain: Tensor,
) -> Tensor:
    """The same three effects as curves with free parameters, which span many metals, voltages and scanners at once.

    Rays that miss the metal read `tissue_mm` exactly. The bundled model was trained with this.

    Args:
        density: The metal's attenuation relative to water, before hardening.
        knee_mm: The thickness at which hardening sets in.
        ceiling_mm: The reading at which scatter outweighs the primary beam.
        headroom_mm: That reading lies at least this far above half the tissue's.
        grain: The noise's size, in millimetres of water, behind no object.
    """
    ceiling_mm = ceiling_mm.maximum(tissue_mm / 2 + headroom_mm)

    def capped(reading: Tensor) -> Tensor:
        return -torch.logaddexp(-MU_WATER_PER_MM * reading, -MU_WATER_PER_MM * ceiling_mm) / MU_WATER_PER_MM

    hardened = knee_mm * torch.log1p(density * metal_mm / (knee_mm + tissue_mm)) * (1 + tissue_mm / knee_mm).sqrt()
    reading = tissue_mm + capped(tissue_mm + hardened) - capped(tissue_mm)
    spread_mm = (grain * (MU_WATER_PER_MM * reading / 2).exp()).clamp(max=LOUDEST_NOISE_MM)
    return reading + (metal_mm > 0) * noise * spread_mm
