"""A scanner that spoils clean slices on purpose."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import LsrError
from ..tomo.extrapolation import water_cylinder
from ..tomo.geometry import BEAMS, Grid, Rays, even_angles
from ..tomo.projector import Projector, metal_trace
from . import masks
from .exposure import expose, split_tissue
from .implants import Implant, metal_shares

STORED_HU = (-1024, 3071)
SOURCE_TO_CENTRE_MM, SOURCE_TO_DETECTOR_MM = 595.0, 1085.0


@dataclass(frozen=True, kw_only=True)
class Damage:
    """What goes wrong in a scan.

    Attributes:
        fom_radius_mm: Rays that pass further from the isocentre are lost.
        extrapolate: The scanner continues truncated views with a water cylinder before it reconstructs.
        implants: Metal, which makes the scan polychromatic.
        kvp: The tube's voltage for such a scan.
        photons: What a bin counts then with nothing in the beam.
        arc_deg: Only the views within this angle from the first are measured.
        view_step: Only every so many views are measured.
    """

    fom_radius_mm: float | None = None
    extrapolate: bool = False
    implants: tuple[Implant, ...] = ()
    kvp: float = 120.0
    photons: float = 1e6
    arc_deg: float | None = None
    view_step: int = 1

    def __post_init__(self) -> None:
        for name in ("fom_radius_mm", "photons", "arc_deg", "view_step"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise LsrError(f"The simulation's {name} is {value:g}. Give a number above zero.")
        if not 60 <= self.kvp <= 150:
            raise LsrError(f"The tube voltage is {self.kvp:g} kVp. Give 60 to 150.")


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A batch of simulated slices. Sinograms are in millimetres of water.

    Attributes:
        sinogram: What the scanner read, and zero for the rays that it lost.
        measured: False for those rays. Rays through metal count as measured.
        true_sinogram: Every ray of the same patient without implants, with the same noise.
        metal: `[slice, row, column]`, the share of each pixel that is metal.
    """

    sinogram: torch.Tensor
    measured: torch.Tensor
    true_sinogram: torch.Tensor
    metal: torch.Tensor


def scanner_rays(beam: str, views: int, bins: int, field_mm: float) -> Rays:
    """Rays whose detector just covers a field: parallel ones over half a turn, or a clinical fan over a whole one."""
    if views < 2 or bins < 2:
        raise LsrError(f"The scanner has {views} views of {bins} bins. Give at least two of each.")
    if beam == BEAMS[0]:
        return Rays.parallel(views, bins, field_mm / bins)
    if field_mm > 1.5 * SOURCE_TO_CENTRE_MM:
        raise LsrError(f"A field of {field_mm:g} mm does not fit the simulated fan. Give a smaller one.")
    half = math.asin(field_mm / 2 / SOURCE_TO_CENTRE_MM)
    return Rays(
        beam=beam,
        angles=even_angles(views, 360),
        bins=bins,
        bin_mm=2 * SOURCE_TO_DETECTOR_MM * (math.tan(half) if beam == "fan-flat" else half) / bins,
        source_to_centre_mm=SOURCE_TO_CENTRE_MM,
        source_to_detector_mm=SOURCE_TO_DETECTOR_MM,
    )


class Scanner:
    """Scans slices of attenuation relative to water that lie on the projector's grid, with one kind of damage."""

    def __init__(self, projector: Projector, damage: Damage) -> None:
        self.projector, self.damage = projector, damage
        grid, rays, device = projector.grid, projector.rays, projector.device
        self._bore = torch.from_numpy(_disc(grid, abs(rays.distances_mm).max() - 2 * max(grid.pixel_mm))).to(device)
        measured = masks.every_nth_view(rays, damage.view_step, device).expand(rays.shape)
        if damage.arc_deg:
            measured = measured & masks.within_arc(rays, damage.arc_deg / (360 if rays.is_fan else 180), device)
        if damage.fom_radius_mm:
            measured = measured & masks.within_field(rays, damage.fom_radius_mm, device)
        if not measured.any():
            raise LsrError("The simulated scan measures no ray at all. Give a larger field of measurement.")
        self._measured = measured
        shares = {name: share.to(device) for name, share in metal_shares(damage.implants, grid).items()}
        self._metal = sum(shares.values(), torch.zeros(1, *grid.shape, device=device))
        self._metal_paths = {name: metal_path(share, projector) for name, share in shares.items()}

    def scan(self, images: torch.Tensor, random: np.random.Generator) -> Scan:
        """Whatever lies beyond the whole detector's reach is left out, so that the true sinogram is complete."""
        images = images.to(self.projector.device).clamp(min=0) * self._bore
        if self._metal_paths:
            pairs = [self._with_and_without_metal(image[None], random) for image in images]
            read, true = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        else:
            read = true = self.projector.project(images)
        measured = self._measured.expand_as(read)
        return Scan(
            sinogram=read * measured, measured=measured, true_sinogram=true, metal=self._metal.expand_as(images)
        )

    def truth(self, scan: Scan) -> np.ndarray:
        """The reconstruction of the true sinogram, in HU."""
        return hounsfield(self.projector.fbp(scan.true_sinogram))

    def uncorrected(self, scan: Scan) -> np.ndarray:
        """The reconstruction of what was read, in HU, over the whole grid and on an unlimited scale."""
        sinogram = scan.sinogram
        if self.damage.extrapolate:
            sinogram = water_cylinder(sinogram, scan.measured, self.projector.rays)
        return hounsfield(self.projector.fbp(sinogram * self.damage.view_step))

    def finished(self, scan: Scan) -> np.ndarray:
        """That reconstruction as a scanner stores it: whole HU on a 12-bit scale, and padded outside its field."""
        field = _disc(self.projector.grid, self.damage.fom_radius_mm or math.inf)
        return np.where(field, np.rint(self.uncorrected(scan)).clip(*STORED_HU), STORED_HU[0]).astype(np.int16)

    def _with_and_without_metal(self, image: torch.Tensor, random: np.random.Generator) -> list[torch.Tensor]:
        noise = torch.from_numpy(random.standard_normal((1, *self.projector.rays.shape), np.float32)).to(image.device)
        tissues = split_tissue(torch.cat([image * (1 - self._metal), image]))
        beside, without = zip(*(self.projector.project(amounts).split(1) for amounts in tissues.values()), strict=True)
        objects = dict(zip(tissues, beside, strict=True)) | self._metal_paths, dict(zip(tissues, without, strict=True))
        return [expose(paths, noise, kvp=self.damage.kvp, photons=self.damage.photons) for paths in objects]


def metal_path(share: torch.Tensor, projector: Projector) -> torch.Tensor:
    """Millimetres of metal along each ray. A dense metal would magnify any ringing, so rays beside it get exactly 0."""
    return projector.project(share).clamp(min=0) * metal_trace(share > 0.1, projector)


def hounsfield(images: torch.Tensor) -> np.ndarray:
    return ((images - 1) * 1000).cpu().numpy()


def _disc(grid: Grid, radius_mm: float) -> np.ndarray:
    return grid.distance_mm() <= radius_mm
