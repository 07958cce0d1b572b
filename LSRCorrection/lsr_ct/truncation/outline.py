"""The patient beyond the field: a sharp skin where the skin network puts it, the prior's values beneath, air beyond.

Everything is drawn along spokes that start at the field's edge, so nothing arises apart from what the field cuts.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ..prior.skin import MARGIN_MM, SPOKES, air_depth_mm, load_skin, sample_radii, spoke_angles
from ..tomo.geometry import Grid
from ..tomo.units import hounsfield
from .couch import Couch
from .extension import Extension
from .field import LEAST_CUT_MM
from .outpainting import Outpainter
from .scan import CutScan, places, sample
from .symmetry import midline, symmetrised

FINE_SPOKES = 4 * SPOKES
STEP_MM = 2.0  # along a spoke; the prior resolves no more
RESOLUTION_MM = 0.9  # the blur that gives a slice the look of the network's 2 mm training slices
SOLID = 0.5
SUBCUTANEOUS = 0.92
DERMIS, DERMIS_MM = 0.08, 5.0  # how much denser than that the skin reads, and the depth at which this has faded
SUBCUTANEOUS_MM = 3.0, 7.0  # down to the first depth all is subcutaneous, and from the second on all is the prior's
SEAM_MM = 5.0  # the scan's difference from the prior at the edge fades over this distance
STEEPEST, SHALLOWEST = 3.0, 0.1  # how the skin may leave the edge, in mm outward for each mm along it
THINNEST_MM = 1.5  # of tissue beyond a cut
# The prior's skin counts half where the network expects to err by this much. Only the prior can read the mass outside
# from the cupping.
EVEN_ERROR_MM, CUPPED_EVEN_ERROR_MM = 6.0, 3.0
TRUNK_MM = 100.0, 120.0  # mean radii between a head's and a trunk's; the prior would make a trunk of either
WORST_TRUNK_ERROR = 0.3  # of the field's radius
WORST_HEAD_ERROR_MM = 5.0  # the prior draws no skull, so a head or a limb is only completed where little is missing
SURROUNDING = 0.3  # of the field's radius; a patient who leaves air nearer its middle is no one outline around it
DEEPEST_MM = 15.0  # the network does not place skin that lies farther inside the field
SEEN_ERROR_MM, DEEP_ERROR_MM = 0.7, 3.0  # of skin that the field shows; deep down, couch and clothing are in the way
MIDLINE_BLUR_MM = 2.5
PRIOR_REACH = 2.5  # in expected errors: how far from the network's skin the prior's may lie


class Outliner:
    """Estimates each slice's outline with `see`, and then draws them, each with its neighbours' help."""

    def __init__(self, scan: CutScan, outpainter: Outpainter, *, cupped: bool) -> None:
        self._scan, self._outpainter = scan, outpainter
        self._network = load_skin(scan.backend.device)
        self._even_mm = CUPPED_EVEN_ERROR_MM if cupped else EVEN_ERROR_MM
        self._coarse, self._fine = (
            scan.directions(spoke_angles(n, scan.backend.device)) for n in (SPOKES, FINE_SPOKES)
        )
        self._skins: dict[int, Tensor] = {}  # the skin's radius times its weight, and the weight
        self._edge_values: dict[int, Tensor] = {}
        self._outlines: dict[int, tuple[Tensor, Tensor]] = {}
        self._errors_mm: list[float] = []
        self._trunks: list[float] = []

    def see(self, index: int, unbiased: Tensor) -> None:
        scan, grid = self._scan, self._scan.stack.grid
        smooth = scan.edge(index).smoothed(unbiased, RESOLUTION_MM)
        edge_mm = scan.edge_mm(index, self._coarse)
        samples = sample(smooth, grid, scan.origin + self._coarse[:, None] * sample_radii(edge_mm))
        both = self._network(torch.stack([samples, samples.flip(0)]), torch.stack([edge_mm, edge_mm.flip(0)]))
        beyond_mm, error_mm = ((straight + mirrored.flip(0)) / 2 for straight, mirrored in both)
        skin_mm = edge_mm + beyond_mm
        priors_mm = self._priors_skin_mm(index, skin_mm, PRIOR_REACH * error_mm)
        is_trunk = ((skin_mm.mean() - TRUNK_MM[0]) / (TRUNK_MM[1] - TRUNK_MM[0])).clamp(0, 1)
        self._trunks.append(float(is_trunk))
        share = is_trunk * (beyond_mm > 0) * error_mm**2 / (error_mm**2 + self._even_mm**2)
        skin_mm = torch.lerp(skin_mm, priors_mm, share)
        seen_mm = edge_mm - MARGIN_MM - air_depth_mm(samples, edge_mm)
        if (seen_mm > SURROUNDING * edge_mm)[beyond_mm < 0].all() and (line := self._midline(index, unbiased, edge_mm)):
            deep, angles = beyond_mm < -DEEPEST_MM, spoke_angles(device=edge_mm.device)
            errors_mm = torch.where(beyond_mm > 0, error_mm, torch.where(deep, DEEP_ERROR_MM, SEEN_ERROR_MM))
            evened_mm = symmetrised(torch.where(deep, seen_mm, skin_mm), errors_mm, angles, line)
            skin_mm = torch.where(deep, skin_mm, evened_mm)
        self._skins[index] = torch.stack([skin_mm, torch.ones_like(skin_mm)]) / (error_mm + 1)
        self._errors_mm += error_mm[beyond_mm > 0].tolist()
        last_mm = scan.edge_mm(index, self._fine) - max(grid.pixel_mm)
        self._edge_values[index] = sample(smooth, grid, scan.origin + self._fine * last_mm)

    def _midline(self, index: int, unbiased: Tensor, edge_mm: Tensor) -> tuple[Tensor, Tensor] | None:
        scan, turn = self._scan, complex(np.exp(1j * self._scan.stack.roll))
        image = scan.edge(index).smoothed(unbiased.clamp(0, 1.4), MIDLINE_BLUR_MM)
        radius_mm = float(edge_mm.min()) - 2 * MIDLINE_BLUR_MM
        return midline(lambda at: sample(image, scan.stack.grid, scan.origin + at * turn), radius_mm, image.device)

    @property
    def error_mm(self) -> float:
        """The mean error that the network expects of the outlines seen so far, where the field cuts them."""
        return float(np.mean(self._errors_mm or [0]))

    @property
    def is_reliable(self) -> bool:
        """Whether that error is small enough for the outlines to be worth drawing."""
        is_trunk = max(self._trunks) > 0.5
        return self.error_mm < (WORST_TRUNK_ERROR * self._scan.field.radius_mm if is_trunk else WORST_HEAD_ERROR_MM)

    def _prior(self, index: int, directions: Tensor, radii_mm: Tensor) -> Tensor:
        """The prior's image along spokes. Its canvas lies upright around the field's centre."""
        scan, canvas = self._scan, self._outpainter.canvas
        at = scan.origin - scan.centre + directions[:, None] * radii_mm
        return sample(self._outpainter.whole(index), canvas.grid, at * complex(np.exp(-1j * canvas.roll)), "zeros")

    def _priors_skin_mm(self, index: int, near_mm: Tensor, reach_mm: Tensor) -> Tensor:
        """The radius of the prior's outermost tissue, within reach of another outline."""
        radii_mm = near_mm[:, None] + reach_mm[:, None] * torch.linspace(-1, 1, 33, device=near_mm.device)
        solid = (4 * (_densest_beyond(self._prior(index, self._coarse, radii_mm)) - SUBCUTANEOUS / 2) + 0.5).clamp(0, 1)
        return radii_mm[:, 0] + torch.trapezoid(solid, radii_mm)

    def _beyond_mm(self, index: int) -> Tensor:
        """How far the patient reaches past the edge along each of the fine spokes; zero where the edge lies in air."""
        weighted, weight = self._scan.pooled(index, self._skins)
        coarse = weighted / weight - self._scan.edge_mm(index, self._coarse)
        ring = torch.cat([coarse[-2:], coarse, coarse[:2]]).view(1, 1, 1, -1)
        ratio = FINE_SPOKES // SPOKES
        fine = functional.interpolate(ring, scale_factor=(1, ratio), mode="bicubic").flatten()[2 * ratio : -2 * ratio]
        arc_mm = float(self._scan.edge_mm(index, self._fine).mean()) * 2 * np.pi / FINE_SPOKES
        solid = (self._edge_values[index] > SOLID).cpu().numpy()
        return self._scan.backend.tensor(anchored(fine.cpu().numpy(), solid, arc_mm))

    def _outline(self, index: int) -> tuple[Tensor, Tensor]:
        """The edge's distance along the fine spokes, and the skin's beyond it."""
        if index not in self._outlines:
            self._outlines[index] = self._scan.edge_mm(index, self._fine), self._beyond_mm(index)
        return self._outlines[index]

    def reach_mm(self, index: int, around: complex) -> float:
        """How far from a place the drawn patient reaches."""
        edge_mm, beyond_mm = self._outline(index)
        skin = self._scan.origin + self._fine * (edge_mm + beyond_mm)
        return float(((skin - around).abs() * (beyond_mm > 0)).max())

    def draw(self, index: int, radius_mm: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
        """The tissue's value and share in pixels outside the field, by their distance and angle from the origin."""
        edge_mm, beyond_mm = self._outline(index)
        skin_mm = edge_mm + beyond_mm
        first_mm = float(edge_mm.min()) - STEP_MM
        radii_mm = torch.arange(first_mm, float(skin_mm.max()) + 2 * STEP_MM, STEP_MM, device=edge_mm.device)
        past_mm, depth_mm = radii_mm - edge_mm[:, None], skin_mm[:, None] - radii_mm

        # An unsure prior fades out toward its skin. Where nothing solid follows, it is raised to fat.
        values = self._prior(index, self._fine, radii_mm).clamp(min=0.01)
        values = values * (SUBCUTANEOUS / _densest_beyond(values)).clamp(min=1)
        at_edge = values.gather(1, past_mm.abs().argmin(1, keepdim=True))
        seam = self._edge_values[index].clamp(max=2.5)[:, None] - at_edge
        values = (values + seam * torch.exp(-past_mm.clamp(min=0) / SEAM_MM)).clamp(min=0)
        deep = ((depth_mm - SUBCUTANEOUS_MM[0]) / (SUBCUTANEOUS_MM[1] - SUBCUTANEOUS_MM[0])).clamp(0, 1)
        dermis = DERMIS * (1.5 * (1 - depth_mm / DERMIS_MM)).clamp(0, 1)
        values = SUBCUTANEOUS + dermis + deep * (values - SUBCUTANEOUS)

        # The skin's own depth is interpolated, and not its image, so that it is one pixel sharp on any grid.
        slope = (skin_mm.roll(-1) - skin_mm.roll(1)) / (skin_mm * 4 * torch.pi / FINE_SPOKES)
        depth_mm = (depth_mm - 2 * STEP_MM * (beyond_mm[:, None] == 0)) / (1 + slope[:, None] ** 2).sqrt()
        table = Grid((FINE_SPOKES + 2, len(radii_mm)), (2 * np.pi / FINE_SPOKES, STEP_MM))
        at = torch.complex(radius_mm - float(radii_mm.mean()), angle - torch.pi)
        value, depth = (sample(torch.cat([x[-1:], x, x[:1]])[None], table, at) for x in (values, depth_mm))
        return value, (0.5 + depth / (1.5 * max(self._scan.stack.grid.pixel_mm))).clamp(0, 1)


def _densest_beyond(spokes: Tensor) -> Tensor:
    return spokes.flip(-1).cummax(-1).values.flip(-1)


def anchored(beyond_mm: np.ndarray, solid: np.ndarray, arc_mm: float) -> np.ndarray:
    """An outline that meets the edge of the field exactly where the scanned skin does.

    Args:
        beyond_mm: The estimated distance from the edge to the skin, for each spoke around the field.
        solid: Whether the scan shows tissue where the spoke crosses the edge.
        arc_mm: The distance between spokes there.
    """
    count = len(solid)
    beyond_mm, solid = np.tile(beyond_mm, 3), np.tile(solid, 3)
    # A gap that the outline passes well clear of is lung or gas. A sliver that it does not pass is couch or clothing.
    gaps, _ = ndimage.label(~solid)
    body = solid | ~np.isin(gaps, gaps[beyond_mm < THINNEST_MM])
    parts, _ = ndimage.label(body)
    wide = np.bincount(parts) * arc_mm > LEAST_CUT_MM
    body &= wide[parts] | np.isin(parts, parts[beyond_mm > 2 * THINNEST_MM])
    from_air_mm = ndimage.distance_transform_edt(body) * arc_mm if not body.all() else np.inf
    least_mm = np.minimum(SHALLOWEST * from_air_mm, THINNEST_MM)
    return beyond_mm.clip(least_mm, STEEPEST * from_air_mm)[count : 2 * count].astype(np.float32)


class Painter:
    """Puts the outliner's patient and the couch into an extension's new pixels."""

    def __init__(self, scan: CutScan, extension: Extension, outliner: Outliner, images: list[Tensor]) -> None:
        self._backend, self._extension, self._outliner = scan.backend, extension, outliner
        self._origin = scan.origin
        stack, upright = scan.stack, np.exp(-1j * scan.stack.roll)
        at = (places(extension.grid) + extension.shift - scan.origin) * upright
        self._radius_mm, self._angle = abs(at).astype(np.float32), (np.angle(1j * at) % (2 * np.pi)).astype(np.float32)
        own = places(stack.grid)
        in_image_mm = np.minimum(stack.grid.size_mm[0] / 2 - abs(own.imag), stack.grid.size_mm[1] / 2 - abs(own.real))
        depth_mm = np.minimum(scan.field.depth_mm(stack.grid), in_image_mm)
        typical = torch.cat(images).median(0).values.cpu().numpy()
        self._couch = Couch(typical, stack.grid, (own - scan.origin) * upright, depth_mm)
        self._sheets = [sheet.astype(np.float32) for sheet in self._couch.draw(at)]

    def paint(self, index: int, image: Tensor, *, is_cut: bool) -> np.ndarray:
        """The HU of a slice's new pixels."""
        new, tensor = self._extension.new(index), self._backend.tensor
        density = np.zeros(new.shape, np.float32)
        for sheet, present in zip(self._sheets, self._couch.present(image[0].cpu().numpy()), strict=True):
            if present:
                np.maximum(density, sheet, out=density)
        if is_cut:
            near = new & (self._radius_mm < self._outliner.reach_mm(index, self._origin) + 5)
            value, share = self._outliner.draw(index, tensor(self._radius_mm[near]), tensor(self._angle[near]))
            density[near] = torch.lerp(tensor(density[near]), value, share).cpu().numpy()
        return hounsfield(density[new])
