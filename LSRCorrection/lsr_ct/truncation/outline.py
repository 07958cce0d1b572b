"""Where the skin lies beyond the field, as a distance along each spoke.

`estimate_skin` asks the skin network and the prior about one slice, and lets its better-seen side inform the other.
`join_outlines` smooths those estimates along the patient and ties them to the scanned skin. An outline therefore starts
only where the field cuts the patient. Lengths are in mm.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..prior.skin import FAT, MARGIN_MM, SPOKES, SkinNetwork, air_depth_mm, sample_radii, spoke_angles
from .field import LEAST_CUT_MM
from .scan import POOLING_MM, SOLID, CutScan

FINE_SPOKES = 4 * SPOKES  # 3 mm apart at the edge of a 500 mm field
RESOLUTION_MM = 0.9  # the blur that gives a slice the look of the network's 2 mm training slices
DEEPEST_MM = 15.0  # the network does not place skin that lies farther inside the field
TRUNK_MM = 100.0, 120.0  # radii of discs as large as a big head and as a slim trunk
EVEN_ERROR_MM = 6.0  # where the network expects to err by this much, the prior's skin counts half
CUPPED_EVEN_ERROR_MM = 2.0  # only the prior can read from the cupping how much of the patient lies outside
PRIOR_REACH = 2.5  # in expected errors: how far from the network's skin the prior's may lie

SURROUNDING = 0.3  # of the field's radius; a patient who leaves air nearer its middle is no one outline around it
MIDLINE_BLUR_MM = 2.5
MIDLINE_POINTS = 40  # across the field
FARTHEST_MIDLINE_MM = 48.0
MIDLINE_SEARCH = (FARTHEST_MIDLINE_MM, 13, 0.1, 3), (5.0, 11, 0.05, 5)  # reach and count of offsets, then of turns
LEAST_SYMMETRY = 0.6  # a slice's correlation with its mirror image
SEEN_ERROR_MM = 0.7  # of skin that the field shows
DEEP_ERROR_MM = 3.0  # deep down, couch and clothing are in the way
ASYMMETRY_MM = 8.0  # a patient's own
ASYMMETRY_ARC = 0.4  # the angle in radians over which that varies
ERROR_ARC = 0.25  # likewise for the errors
ROUGHNESS_MM = 4.0  # folds of skin, which the other side does not have
LARGEST_ASYMMETRY_MM = 25.0  # more is an arm on one side only
GUESS_PENALTY = 3.5  # two guessed sides share much of their error, so one says less of the other

POOLING_PER_ERROR = 2.0  # a spoke is smoothed along the patient over `POOLING_MM` plus this many expected errors
SLOPE_RIDGE = 0.1  # of that spread squared; it keeps a short slab from tilting the outline
STEEPEST = 3.0  # how fast the skin may leave the edge, in mm outward for each mm along it
SHALLOWEST = 0.1
THINNEST_MM = 1.5  # of tissue beyond a cut
WORST_TRUNK_ERROR = 0.3  # of the field's radius
WORST_HEAD_ERROR_MM = 6.0  # about a skull's thickness; it holds for limbs too

Sampler = Callable[[Tensor], Tensor]
"""From steps from the scan's origin, right + i down with the patient upright, to an image's values there."""


@dataclass(frozen=True)
class Skin:
    """What one slice says of its outline.

    Attributes:
        radius_mm, error_mm, is_cut: For each of `SPOKES`: the skin's distance from the origin, the mean error to expect
            of that, and whether it lies beyond the edge.
        trunk: 1 for a trunk, falling to 0 for a head or a limb. The prior would make a trunk of those.
        at_edge: The slice's last value along each of `FINE_SPOKES`.
    """

    radius_mm: np.ndarray
    error_mm: np.ndarray
    is_cut: np.ndarray
    trunk: float
    at_edge: np.ndarray


@dataclass(frozen=True)
class Outline:
    """A slice's outline along `FINE_SPOKES`.

    Attributes:
        edge_mm: The distance from the origin to the edge of the field.
        beyond_mm: The distance from there to the skin; zero where the edge lies in air.
        error_mm: The mean error to expect where the field cuts the patient.
        trunk, at_edge: As in `Skin`.
    """

    edge_mm: np.ndarray
    beyond_mm: np.ndarray
    error_mm: float
    trunk: float
    at_edge: np.ndarray

    @property
    def radius_mm(self) -> np.ndarray:
        return self.edge_mm + self.beyond_mm

    def reach_mm(self, scan: CutScan) -> float:
        """How far from the field's centre the drawn patient reaches."""
        skin = scan.origin + scan.turn * scan.spokes(FINE_SPOKES).cpu().numpy() * self.radius_mm
        return float(abs(skin - scan.centre)[self.beyond_mm > 0].max(initial=0))


def estimate_skin(
    network: SkinNetwork, scan: CutScan, index: int, image: Tensor, prior: Sampler, *, cupped: bool
) -> Skin:
    """The skin of one slice, which `image` shows without its bias."""
    spokes = scan.spokes(SPOKES)
    edge_mm = scan.edge_mm(index, spokes)
    smooth = scan.edge(index).smoothed(image, RESOLUTION_MM)
    samples = scan.sample(smooth, spokes[:, None] * sample_radii(edge_mm))
    both_ways = network(torch.stack([samples, samples.flip(0)]), torch.stack([edge_mm, edge_mm.flip(0)]))
    beyond_mm, error_mm = ((straight + mirrored.flip(0)) / 2 for straight, mirrored in both_ways)
    is_cut = beyond_mm > 0
    is_deep = beyond_mm < -DEEPEST_MM
    seen_mm = edge_mm - MARGIN_MM - air_depth_mm(samples, edge_mm)
    radius_mm = torch.where(is_deep, seen_mm, edge_mm + beyond_mm)

    trunk = float(np.interp(float(radius_mm.square().mean().sqrt()), TRUNK_MM, (0, 1)))
    even_mm = CUPPED_EVEN_ERROR_MM if cupped else EVEN_ERROR_MM
    priors_share = trunk * is_cut * error_mm**2 / (error_mm**2 + even_mm**2)
    radius_mm = radius_mm.lerp(_outermost_tissue_mm(prior, spokes, radius_mm, PRIOR_REACH * error_mm), priors_share)
    if (seen_mm > SURROUNDING * edge_mm)[~is_cut].all():
        coarse = scan.edge(index).smoothed(image.clamp(0, 1.4), MIDLINE_BLUR_MM)
        within_mm = float(edge_mm.min()) - 2 * MIDLINE_BLUR_MM
        if line := midline(lambda steps: scan.sample(coarse, steps), within_mm, image.device):
            spread_mm = torch.where(is_cut, error_mm, torch.where(is_deep, DEEP_ERROR_MM, SEEN_ERROR_MM))
            radius_mm = symmetrised(radius_mm, spread_mm, line)
    # A neighbour whose skin is cut must not be dragged to the bottom of a gap.
    radius_mm = torch.where(is_deep, edge_mm + beyond_mm, radius_mm)

    fine = scan.spokes(FINE_SPOKES)
    at_edge = scan.sample(smooth, fine * (scan.edge_mm(index, fine) - max(scan.stack.grid.pixel_mm)))
    return Skin(radius_mm.cpu().numpy(), error_mm.cpu().numpy(), is_cut.cpu().numpy(), trunk, at_edge.cpu().numpy())


def _outermost_tissue_mm(image: Sampler, spokes: Tensor, near_mm: Tensor, reach_mm: Tensor) -> Tensor:
    """The radius at which an image last falls through half the density of fat, within reach of another outline."""
    radii_mm = near_mm[:, None] + reach_mm[:, None] * torch.linspace(-1, 1, 33, device=spokes.device)
    densest_beyond = image(spokes[:, None] * radii_mm).flip(-1).cummax(-1).values.flip(-1)
    inside = (0.5 + 4 * (densest_beyond - FAT / 2)).clamp(0, 1)
    return radii_mm[:, 0] + torch.trapezoid(inside, radii_mm)


def _mirrored(at: Tensor, offset_mm: Tensor, turn: Tensor) -> Tensor:
    upright = torch.exp(1j * turn)
    return (2 * offset_mm - (at / upright).conj()) * upright


def midline(image: Sampler, radius_mm: float, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The offset and the turn in radians of the line about which a disc is most symmetric, if it is at all."""
    axis = torch.linspace(-radius_mm, radius_mm, MIDLINE_POINTS, device=device)
    at = (axis + 1j * axis[:, None]).flatten()
    at = at[at.abs() < radius_mm]
    values = image(at)
    best = axis.new_zeros(2)
    for reach_mm, offsets, reach, turns in MIDLINE_SEARCH:
        steps = torch.cartesian_prod(torch.linspace(-reach_mm, reach_mm, offsets), torch.linspace(-reach, reach, turns))
        lines = best + steps.to(device)
        opposite = _mirrored(at, lines[:, :1], lines[:, 1:])
        both = opposite.abs() < radius_mm
        count = both.sum(1, keepdim=True).clamp(min=1)
        ours, theirs = ((x - (x * both).sum(1, keepdim=True) / count) * both for x in (values, image(opposite)))
        correlations = torch.cosine_similarity(ours, theirs)
        best = lines[correlations.argmax()]
    return (best[0], best[1]) if correlations.max() > LEAST_SYMMETRY and best[0].abs() < FARTHEST_MIDLINE_MM else None


def symmetrised(radius_mm: Tensor, error_mm: Tensor, line: tuple[Tensor, Tensor]) -> Tensor:
    """An outline r less the part of its asymmetry that its errors explain.

    Its difference from its mirror image r' is the sum of three Gaussian processes around the spokes: its own error
    (covariance E), that of the other side (E'), and the patient's asymmetry (A). So the best estimate is

        r - E (E + E' + A)^-1 (r - r').
    """
    angles = spoke_angles(len(radius_mm), radius_mm.device)
    opposite = _mirrored(-1j * radius_mm * torch.exp(1j * angles), *line).cpu().numpy()
    radius, error, angle = (values.cpu().numpy() for values in (radius_mm, error_mm, angles))
    other_radius, other_error = (
        np.interp(angle, np.angle(1j * opposite), values, period=2 * np.pi) for values in (abs(opposite), error)
    )
    apart = (angle[:, None] - angle + np.pi) % (2 * np.pi) - np.pi
    correlation = np.exp(-((apart / ERROR_ARC) ** 2) / 2)
    own = np.outer(error, error) * correlation
    other = GUESS_PENALTY**2 * np.outer(other_error, other_error) * correlation
    asymmetry = ASYMMETRY_MM**2 * np.exp(-((apart / ASYMMETRY_ARC) ** 2) / 2) + ROUGHNESS_MM**2 * np.eye(len(angle))
    difference = (radius - other_radius).clip(-LARGEST_ASYMMETRY_MM, LARGEST_ASYMMETRY_MM)
    # NumPy's solver would leave its threads spinning, and take the cores from torch.
    weights = torch.linalg.solve(torch.from_numpy(own + other + asymmetry), torch.from_numpy(difference).double())
    return radius_mm - (torch.from_numpy(own).double() @ weights).to(radius_mm)


def join_outlines(scan: CutScan, skins: dict[int, Skin]) -> dict[int, Outline]:
    """The outlines of those slices in which, as in their neighbours, little enough error is expected."""
    positions_mm = scan.stack.positions_mm[list(skins)]
    errors_mm = np.stack([skin.error_mm for skin in skins.values()])
    radii_mm = smoothed_along(positions_mm, np.stack([skin.radius_mm for skin in skins.values()]), errors_mm)
    mean_errors_mm = {
        i: float(skin.error_mm[skin.is_cut].sum() / max(1, skin.is_cut.sum())) for i, skin in skins.items()
    }
    worst_mm = WORST_HEAD_ERROR_MM, max(WORST_HEAD_ERROR_MM, WORST_TRUNK_ERROR * scan.field.radius_mm)
    between = (np.arange(FINE_SPOKES) + 0.5) * SPOKES / FINE_SPOKES - 0.5
    outlines = {}
    for (index, skin), radius_mm in zip(skins.items(), radii_mm, strict=True):
        near = scan.neighbours(index, skins).items()
        error_mm = sum(share * mean_errors_mm[other] for other, share in near)
        trunk = sum(share * skins[other].trunk for other, share in near)
        if error_mm < np.interp(trunk, (0, 1), worst_mm):
            beyond_mm = radius_mm - scan.edge_mm(index, scan.spokes(SPOKES)).cpu().numpy()
            beyond_mm = ndimage.map_coordinates(beyond_mm, [between], mode="grid-wrap")
            edge_mm = scan.edge_mm(index, scan.spokes(FINE_SPOKES)).cpu().numpy()
            arc_mm = edge_mm.mean() * 2 * np.pi / FINE_SPOKES
            beyond_mm = anchored(beyond_mm, skin.at_edge > SOLID, arc_mm)
            outlines[index] = Outline(edge_mm, beyond_mm, error_mm, trunk, skin.at_edge)
    return outlines


def smoothed_along(positions_mm: np.ndarray, radii_mm: np.ndarray, errors_mm: np.ndarray) -> np.ndarray:
    """Radii `[slice, spoke]`, each from a straight line through its neighbours: the farther, the less sure it is.

    A mean would blunt the shoulders and the ends of the scan.
    """
    smooth = np.empty_like(radii_mm)
    errors_mm = ndimage.uniform_filter1d(errors_mm, 5, axis=0)  # or their flicker would roughen the outline
    for row, (position_mm, error_mm) in enumerate(zip(positions_mm, errors_mm, strict=True)):
        sigma_mm = POOLING_MM + POOLING_PER_ERROR * error_mm
        near = abs(positions_mm - position_mm) < 3 * sigma_mm.max()
        along = (positions_mm[near, None] - position_mm) / sigma_mm
        weights = np.exp(-(along**2) / 2) / (errors_mm[near] + 1)
        middle = np.average(along, 0, weights)
        variance = np.average((along - middle) ** 2, 0, weights)
        slope_mm = np.average((along - middle) * radii_mm[near], 0, weights) / (variance + SLOPE_RIDGE)
        smooth[row] = np.average(radii_mm[near], 0, weights) - slope_mm * middle
    return smooth


def anchored(beyond_mm: np.ndarray, solid: np.ndarray, arc_mm: float) -> np.ndarray:
    """An outline that meets the edge of the field exactly where the scanned skin does.

    Args:
        beyond_mm: The estimated distance from the edge to the skin, for each spoke around the field.
        solid: Whether the scan shows tissue where the spoke crosses the edge.
        arc_mm: The distance between spokes there.
    """
    count = len(solid)
    beyond_mm = np.tile(beyond_mm, 3)
    solid = np.tile(solid, 3)
    # A gap that the outline passes well clear of is lung or gas. What it does not pass is couch or clothing.
    gaps, _ = ndimage.label(~solid)
    body = solid | ~np.isin(gaps, gaps[beyond_mm < THINNEST_MM])
    parts, _ = ndimage.label(body)
    wide = np.bincount(parts) * arc_mm > LEAST_CUT_MM
    body &= np.isin(parts, parts[beyond_mm > np.where(wide[parts], 0, 2 * THINNEST_MM)])
    from_air_mm = ndimage.distance_transform_edt(body) * arc_mm if not body.all() else np.inf
    least_mm = np.minimum(SHALLOWEST * from_air_mm, THINNEST_MM)
    return beyond_mm.clip(least_mm, STEEPEST * from_air_mm)[count : 2 * count].astype(np.float32)
