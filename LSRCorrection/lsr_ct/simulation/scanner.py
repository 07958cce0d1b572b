"""The simulated scanner, as stages: stored(fbp(measured * detect(transmit(paths(place(slices)))))).

`Scanner` runs them all, for `lsr simulate`, `lsr evaluate` and the demo. Training runs the same stages with parameters
that it draws for each slice. Images are `[slice, row, column]` of attenuation relative to water, and sinograms
`[slice, view, bin]` in mm of water.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import LsrError
from ..tomo.extrapolation import water_cylinder
from ..tomo.geometry import Beam, Grid, Rays, even_angles
from ..tomo.projector import Projector
from ..tomo.resampling import Resampler
from ..tomo.units import attenuation, hounsfield, line_integrals
from .exposure import Exposure, split_tissue
from .implants import Implant, metal_paths, metal_share
from .materials import MU_WATER_PER_MM

STORED_HU = (-1024, 3071)  # a 12-bit scale
SOURCE_TO_CENTRE_MM, SOURCE_TO_DETECTOR_MM = 595.0, 1085.0  # usual in a clinical scanner
FIELD_MM = 500.0  # likewise
SUBPIXELS = 12  # along a pixel's side, in the true map of the metal
GRAZING_MM = 1e-3  # Less metal than this along a bin's rays is rounding.


@dataclass(frozen=True)
class Pose:
    """A shift in millimetres, (right, down) in the image, and an enlargement around the image's middle."""

    shift_mm: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(sum(self.shift_mm)) and 0.1 <= self.scale <= 10):
            raise LsrError("The shift or the enlargement is out of range. Give millimetres, and a factor such as 1.15.")


def random_shift(random: np.random.Generator) -> tuple[float, float]:
    """25 to 50 mm either way along each axis, as in Appendix A.3 of Kabelac et al. (Med Phys 2025)."""
    right, down = (random.uniform(25, 50, 2) * random.choice([-1, 1], 2)).tolist()
    return right, down


def random_scale(random: np.random.Generator) -> float:
    """1.1 to 1.2, likewise."""
    return float(random.uniform(1.1, 1.2))


def place(hu: np.ndarray, source: Grid, target: Grid, pose: Pose, roll: float = 0.0) -> Tensor:
    """Slices in HU as attenuation relative to water on another grid, with air around them.

    Args:
        roll: The angle in radians by which the patient lies turned, clockwise, in the source. It is undone.
    """
    before_enlarging = Grid(target.shape, (target.pixel_mm[0] / pose.scale, target.pixel_mm[1] / pose.scale))
    centre = -pose.shift_mm[1] / pose.scale, -pose.shift_mm[0] / pose.scale
    images = attenuation(torch.from_numpy(np.maximum(hu, -1000, dtype=np.float32)))
    return Resampler(source, before_enlarging, images.device, centre, roll).to_target(images).clamp(min=0)


def scanner_rays(beam: Beam, views: int, bins: int, field_mm: float, *, short_scan: bool = False) -> Rays:
    """Rays whose detector just covers a field: parallel ones over half a turn, or a clinical fan.

    Args:
        short_scan: The fan goes through half a turn plus its own angle, and not through a whole one.
    """
    if views < 2 or bins < 2:
        raise LsrError(f"The scanner has {views} views of {bins} bins. Give at least two of each.")
    if beam == "parallel":
        return Rays.parallel(views, bins, field_mm / bins)
    if field_mm > 1.5 * SOURCE_TO_CENTRE_MM:
        raise LsrError(f"A field of {field_mm:g} mm does not fit the simulated fan. Give a smaller one.")
    half_fan = math.asin(field_mm / 2 / SOURCE_TO_CENTRE_MM)
    return Rays(
        beam=beam,
        angles=even_angles(views, 180 + 2 * math.degrees(half_fan) if short_scan else 360),
        bins=bins,
        bin_mm=2 * SOURCE_TO_DETECTOR_MM * (math.tan(half_fan) if beam == "fan-flat" else half_fan) / bins,
        source_to_centre_mm=SOURCE_TO_CENTRE_MM,
        source_to_detector_mm=SOURCE_TO_DETECTOR_MM,
    )


def paper_rays(views: int = 720, bins: int = 500) -> Rays:
    """The fan of section 2.3 of Kabelac et al. Its 180 degrees are taken as a short scan, the least that FBP needs."""
    return scanner_rays("fan-curved", views, bins, FIELD_MM, short_scan=True)


def within_field(rays: Rays, radius_mm: float | Tensor, device: torch.device) -> Tensor:
    """The bins whose rays pass through a centred field. Here and below, a tensor `[slice, 1, 1]` gives each its own."""
    return torch.from_numpy(abs(rays.distances_mm)).float().to(device) <= radius_mm


def within_arc(rays: Rays, share: float | Tensor, device: torch.device, start: float | Tensor = 0.0) -> Tensor:
    """A run of views. Its length and its start are shares of all views, and it wraps around."""
    views = len(rays.angles)
    return (torch.arange(views, device=device)[:, None] - start * views) % views < share * views


def every_nth_view(rays: Rays, step: float | Tensor, device: torch.device) -> Tensor:
    return torch.arange(len(rays.angles), device=device)[:, None] % step == 0


def within_bore(projector: Projector) -> Tensor:
    """`[row, column]`: the pixels that every view sees. A patient who is cut to these has a complete sinogram."""
    radius_mm = abs(projector.rays.distances_mm).max() - 2 * max(projector.grid.pixel_mm)
    return torch.from_numpy(projector.grid.distance_mm() <= radius_mm).to(projector.device)


def tissue_paths(images: Tensor, projector: Projector) -> dict[str, Tensor]:
    """For water and for bone, `[slice, view, bin]`: how many mm each ray runs through it."""
    return {name: projector.project(amounts).clamp_(min=0) for name, amounts in split_tissue(images).items()}


def transmit(
    exposure: Exposure, tissue_mm: Mapping[str, Tensor], metal_mm: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The share of the beam that reaches each bin without the metal and with it, and the bins in the metal's trace.

    The metal takes the place of as much water, and a bin gets the mean of its rays' transmissions.

    Args:
        tissue_mm, metal_mm: As from `tissue_paths` and `metal_paths`. One slice's metal serves for all.
    """
    without = exposure.transmission(tissue_mm)
    metal_mm = {name: path.expand(*without.shape, -1) for name, path in metal_mm.items()}
    displaced_mm = torch.stack(list(metal_mm.values())).sum(0)
    trace = displaced_mm.sum(-1) > GRAZING_MM
    displaced_mm = displaced_mm[trace]
    paths_mm = {name: path[trace][:, None].expand_as(displaced_mm) for name, path in tissue_mm.items()}
    paths_mm["water"] = (paths_mm["water"] - displaced_mm).clamp_(min=0)
    paths_mm |= {name: path[trace] for name, path in metal_mm.items()}
    return without, without.masked_scatter(trace, exposure.transmission(paths_mm).mean(-1)), trace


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
class Acquisition:
    """A batch of simulated slices.

    Attributes:
        sinogram: What the scanner read, and zero for the rays that it lost.
        measured: False for those rays. Rays through metal count as measured.
        true_sinogram: Every ray of the same patient without implants, with the same noise.
        metal: `[slice, row, column]`, the share of each pixel that is metal.
    """

    sinogram: Tensor
    measured: Tensor
    true_sinogram: Tensor
    metal: Tensor


class Scanner:
    """Scans slices that lie on the projector's grid, with one kind of damage."""

    def __init__(self, projector: Projector, damage: Damage) -> None:
        self.projector = projector
        self.damage = damage
        grid, rays, device = projector.grid, projector.rays, projector.device
        self._measured = every_nth_view(rays, damage.view_step, device).expand(rays.shape)
        if damage.arc_deg:
            self._measured = self._measured & within_arc(rays, damage.arc_deg / (360 if rays.is_fan else 180), device)
        if damage.fom_radius_mm:
            self._measured = self._measured & within_field(rays, damage.fom_radius_mm, device)
        if not self._measured.any():
            raise LsrError("The simulated scan measures no ray at all. Give a larger field of measurement.")
        for implant in damage.implants:
            if not metal_share([implant.part], grid).any():
                raise LsrError(f"The implant at {implant.start} mm lies outside the field. Move it toward (0, 0).")
        parts = [implant.part for implant in damage.implants]
        self._metal = metal_share(parts, grid, SUBPIXELS).to(device)
        self._metal_mm = metal_paths(parts, rays, device)

    def scan(self, images: Tensor, random: np.random.Generator) -> Acquisition:
        """A scan without metal is a plain projection, and one with metal is polychromatic and noisy."""
        images = images.to(self.projector.device).clamp(min=0) * within_bore(self.projector)
        if self._metal_mm:
            pairs = [self._without_and_with_metal(image[None], random) for image in images]
            true, read = (torch.cat(sinograms) for sinograms in zip(*pairs, strict=True))
        else:
            true = read = self.projector.project(images)
        measured = self._measured.expand_as(read)
        metal = self._metal.expand_as(images)
        return Acquisition(sinogram=read * measured, measured=measured, true_sinogram=true, metal=metal)

    def truth(self, scan: Acquisition) -> np.ndarray:
        """The reconstruction of the true sinogram, in HU."""
        return as_hu(self.projector.fbp(scan.true_sinogram))

    def uncorrected(self, scan: Acquisition) -> np.ndarray:
        """The reconstruction of what was read, in HU, over the whole grid and on an unlimited scale."""
        sinogram = scan.sinogram
        if self.damage.extrapolate:
            sinogram = water_cylinder(sinogram, scan.measured, self.projector.rays)
        return as_hu(self.projector.fbp(sinogram * self.damage.view_step))

    def finished(self, scan: Acquisition) -> np.ndarray:
        """That reconstruction as a scanner stores it: whole HU on a 12-bit scale, and padded outside its field."""
        field = self.projector.grid.distance_mm() <= (self.damage.fom_radius_mm or math.inf)
        return np.where(field, np.rint(self.uncorrected(scan)).clip(*STORED_HU), STORED_HU[0]).astype(np.int16)

    def _without_and_with_metal(self, image: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Two readings of one slice with the same noise, so that they differ by the metal alone."""
        exposure = Exposure(kvp=self.damage.kvp, photons=self.damage.photons)
        without, with_metal, _ = transmit(exposure, tissue_paths(image, self.projector), self._metal_mm)
        noise = torch.from_numpy(random.standard_normal(without.shape, np.float32)).to(image.device)
        return exposure.detect(without, noise), exposure.detect(with_metal, noise)


def as_hu(images: Tensor) -> np.ndarray:
    return hounsfield(images).cpu().numpy()


def as_line_integrals(sinograms: Tensor) -> np.ndarray:
    """-log(I / I0), as a user gives rays to a correction."""
    return line_integrals(sinograms, MU_WATER_PER_MM).cpu().numpy()
