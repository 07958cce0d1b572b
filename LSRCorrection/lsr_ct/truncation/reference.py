"""An earlier scan of the patient, laid onto a truncated one: rigidly, and then bent a little within each slice.

The bend is a sum of wide Gaussians that is fitted inside the field. It closes the step at the field's edge, and fades
to the rigid motion beyond. Places are complex, right + i down, in mm from the middle of the scan's slices.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..errors import LsrError
from ..record import Advance
from ..tomo.geometry import Grid, centred
from ..tomo.resampling import Resampler, blur, masked_blur
from ..tomo.units import attenuation, hounsfield
from ..volume.stack import Stack
from ..volume.volume import COPIED, WHOLLY_GENERATED
from .extension import Extension
from .registration import SHADING_MM, VOXEL_MM, Slices, contrast, detail, register
from .scan import CutScan, places, sample

PIXEL_MM = 3.0  # on which the bend is fitted
BEND_SPACING_MM = 6.0  # between the slices that get a fit of their own
BEND_WIDTH_MM = 60.0  # the Gaussians' spread and spacing
STIFFNESS = 2e-3  # the squared ratio of a pixel's likely error to a Gaussian's likely height in mm
OUTLIER = 0.15  # a larger difference is gas or contrast agent that came or went
BLURS_MM = 6.0, 4.0, 3.0, 2.0, 2.0  # of each step of the fit
RIM_MM = 5.0  # of the field's edge, which is not compared
PAST_END_MM = 5.0  # the reference's last slice stands for this much beyond it
WIDEST_MM = 900.0  # around the field, that the reference's patient is looked for
SEAM_MM = 10.0  # over which the copied tissue is brought to the scan's level
TISSUE = 0.7  # relative to water; the level is compared only in what is denser
LARGEST_SEAM = 0.1  # a larger difference at the edge is anatomy, and not a level
DETAIL_MM = 6.0  # any two patients agree in what is coarser
LEAST_MATCH = 0.6  # scans of one patient gave 0.75 or more, and scans of two at most 0.5


class Reference:
    """Registers when made, and refuses a reference that does not fit.

    Attributes:
        covered: Those of the wanted slices that the reference reaches.
        match: The correlation of the two scans' detail inside the patient, after the bend.
        bend_mm: The bend's mean size there.
        reach_mm: How far from the field's centre the reference's patient reaches.
    """

    def __init__(self, scan: CutScan, stack: Stack, wanted: list[int], cut: list[int], advance: Advance) -> None:
        self._scan = scan
        self._backend = scan.backend
        self.use(stack)
        self._has_rim = any(scan.edge(index).has_rim(scan.read(index)) for index in cut[:: max(1, len(cut) // 4)])
        sides = np.divide(scan.stack.grid.size_mm, PIXEL_MM).astype(int) + 12
        self._grid = Grid((int(sides[0]), int(sides[1])), (PIXEL_MM, PIXEL_MM))
        self._shrink = Resampler(scan.stack.grid, self._grid, scan.backend.device)
        keys = _every(scan.stack, list(range(scan.stack.count)), VOXEL_MM)
        seen = {index: self._seen(index) for index in keys}
        images, known = (torch.cat(planes).cpu().numpy() for planes in zip(*seen.values(), strict=True))
        self._motion = register(
            Slices.of(scan.stack, ndimage.gaussian_filter(images, (0, 0.6, 0.6)), self._grid, keys),
            Slices.of(scan.stack, known, self._grid, keys),
            self._coarse(stack),
        )
        middle = np.array([scan.origin])
        self.covered = [index for index in wanted if self._slices.locate(self._points(index, middle))[1] < PAST_END_MM]
        if not self.covered:
            raise LsrError("The reference shows none of the slices to correct. Give a scan of the same region.")

        self._knots = [centred(int(size / BEND_WIDTH_MM) + 2, BEND_WIDTH_MM) for size in self._grid.size_mm]
        self._bends: dict[int, Tensor] = {}
        sums = np.zeros(5)
        for index in _every(scan.stack, self.covered, BEND_SPACING_MM):
            sums += self._fit_bend(index, *(seen.get(index) or self._seen(index)))
            advance(0)
        self.match = float(sums[0] / np.sqrt(sums[1] * sums[2] + 1e-12))
        self.bend_mm = float(sums[3] / max(sums[4], 1))
        if not self.match >= LEAST_MATCH:
            raise LsrError(
                f"The reference does not fit this scan: at best their anatomy correlates by {self.match:.2f}, and "
                f"{LEAST_MATCH} is needed. Give a scan of the same patient, region and posture."
            )

    def use(self, stack: Stack) -> None:
        """Copy from this volume, which lies where the reference does."""
        self._stack = stack
        self._slices = Slices.of(stack, stack.voxels, stack.grid)
        marks = stack.volume.generated
        self._marks = None if marks is None else Slices.of(stack, stack.upright(marks), stack.grid)

    def _coarse(self, stack: Stack) -> Slices:
        grid = Grid.square(int(max(stack.grid.size_mm) / VOXEL_MM) + 1, VOXEL_MM)
        shrink = Resampler(stack.grid, grid, self._backend.device)
        keys = _every(stack, list(range(stack.count)), VOXEL_MM)
        images = [
            shrink.to_target(self._backend.images(stack.hu([index])).clamp_(0, 2)).cpu().numpy() for index in keys
        ]
        return Slices.of(stack, np.concatenate(images), grid, keys)

    def _seen(self, index: int) -> tuple[Tensor, Tensor]:
        """A slice without its bright rim on the coarse grid, and where it can be compared."""
        edge = self._scan.edge(index)
        image = self._scan.read(index)
        image = edge.flattened(image) if self._has_rim else image
        share = self._shrink.to_target(edge.known[None])
        known = blur(share, RIM_MM / PIXEL_MM / 2) > 0.97
        return self._shrink.to_target(image.clamp(0, 2) * edge.known) / share.clamp(min=0.05), known.float()

    def _points(self, index: int, at: np.ndarray) -> np.ndarray:
        """Where places of one of the scan's slices lie in the reference."""
        stack = self._scan.stack
        turn = self._motion[:3, :3]
        middle = turn @ stack.middles[index] + self._motion[:3, 3]
        return middle + np.stack([at.real, at.imag], -1) @ (stack.axes[:2] @ turn.T)

    def _density(self, points: np.ndarray) -> np.ndarray:
        scale = self._stack.scale
        return attenuation(scale.hu_of(self._slices.at(points, scale.air))).clip(0)

    def _gaussians(self, grid: Grid, shift: complex = 0) -> list[Tensor]:
        """`[row, knot]` and `[column, knot]`, whose products are the Gaussians on a grid."""
        axes = zip(grid.shape, grid.pixel_mm, (shift.imag, shift.real), self._knots, strict=True)
        apart = [(centred(n, mm)[:, None] + at - knots) / BEND_WIDTH_MM for n, mm, at, knots in axes]
        return [self._backend.tensor(np.exp(-(distance**2) / 2).astype(np.float32)) for distance in apart]

    def _fit_bend(self, index: int, image: Tensor, known: Tensor) -> list[float]:
        """Gauss-Newton steps on the difference in detail. Returns the sums from which `match` and `bend_mm` follow."""
        grid = self._grid
        backend = self._backend
        at = places(self._grid)
        fine = Grid((2 * grid.shape[0], 2 * grid.shape[1]), (PIXEL_MM / 2, PIXEL_MM / 2))
        rigid = torch.nn.functional.avg_pool2d(
            backend.tensor(self._density(self._points(index, places(fine))))[None], 2
        )
        fixed, moving = (backend.tensor(contrast(x.cpu().numpy())) for x in (image, rigid))
        rows, columns = self._gaussians(grid)
        used = known[0] > 0
        row, column = used.nonzero(as_tuple=True)
        basis = (rows[row, :, None] * columns[column, None]).flatten(1)
        heights = basis.new_zeros(2 * basis.shape[1])
        ridge = STIFFNESS * torch.eye(len(heights), device=backend.device)

        def mean(values: Tensor, mm: float) -> Tensor:
            return masked_blur(values, known, mm / PIXEL_MM)

        def bent() -> tuple[Tensor, Tensor]:
            bend = torch.complex(*(rows @ heights.view(2, rows.shape[1], -1) @ columns.T))
            return sample(moving, grid, backend.tensor(at) + bend)[None], bend

        for blur_mm in BLURS_MM:
            moved = bent()[0]
            residual = (mean(fixed - moved, blur_mm) - mean(fixed - moved, SHADING_MM))[0][used]
            down, right = (
                slope[used] for slope in torch.gradient(blur(moved, blur_mm / PIXEL_MM)[0], spacing=PIXEL_MM)
            )
            jacobian = torch.cat([basis * right[:, None], basis * down[:, None]], 1)
            weighted = jacobian.T / (1 + (residual / OUTLIER) ** 2)
            heights += torch.linalg.solve(weighted @ jacobian + ridge, weighted @ residual - ridge @ heights)
        self._bends[index] = heights.view(2, rows.shape[1], -1)

        moved, bend = bent()
        patient = (used & (blur(fixed, DETAIL_MM / PIXEL_MM)[0] > 0.08)).cpu().numpy()
        ours, theirs = (detail(x[0].cpu().numpy(), patient, DETAIL_MM / PIXEL_MM) for x in (fixed, moved))
        bend_mm = bend.abs().cpu().numpy()[patient]
        return [(ours * theirs).sum(), (ours**2).sum(), (theirs**2).sum(), bend_mm.sum(), bend_mm.size]

    def _bent_points(self, index: int, grid: Grid, shift: complex = 0) -> np.ndarray:
        rows, columns = self._gaussians(grid, shift)
        bend = torch.complex(*(rows @ self._scan.pooled(index, self._bends) @ columns.T))
        return self._points(index, places(grid) + shift + bend.cpu().numpy())

    def inside(self, index: int) -> Tensor:
        """The reference on the scan's grid."""
        return self._backend.tensor(self._density(self._bent_points(index, self._scan.stack.grid)))[None]

    def outside(self, index: int, extension: Extension, image: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The HU and the marks of a slice's new pixels. What the reference holds as generated stays generated.

        Args:
            image: The slice, to whose level the copied tissue is brought at the edge.
        """
        grid = extension.grid
        new = extension.new(index)
        points = self._bent_points(index, grid, extension.shift)
        density = self._density(points)
        marks = 0 if self._marks is None else self._marks.at(points[new], order=0)
        guess = self._backend.tensor(density[extension.window])
        both = self._scan.edge(index).known & (image[0] > TISSUE) & (guess > TISSUE)
        planes = image.new_zeros(2, *grid.shape)
        difference = (image[0] - guess).clamp(-LARGEST_SEAM, LARGEST_SEAM)
        planes[(slice(None), *extension.window)] = torch.stack([difference * both, both])
        step, weight = blur(planes, SEAM_MM / max(grid.pixel_mm)).cpu().numpy()[:, new]
        density = density[new] + density[new].clip(max=1) * step / (weight + 0.03)
        return hounsfield(density), np.where(marks == WHOLLY_GENERATED, WHOLLY_GENERATED, COPIED)

    def used_slices(self) -> range:
        """The reference's slices from which the covered ones are copied."""
        corners = WIDEST_MM / 3 * np.array([1, 1j, -1, -1j])
        points = np.stack([self._points(index, corners) for index in (self.covered[0], self.covered[-1])])
        indices = self._slices.locate(points)[0][0]
        return range(int(indices.min()), int(np.ceil(indices.max())) + 1)

    @property
    def reach_mm(self) -> float:
        grid = Grid.square(int(WIDEST_MM / 6), 6.0)
        centre = self._scan.centre
        solid = np.zeros(grid.shape, bool)
        for index in self._bends:
            solid |= ndimage.binary_opening(self._density(self._bent_points(index, grid, centre)) > 0.5)
        return float(grid.distance_mm()[solid].max(initial=0)) + 6


def _every(stack: Stack, indices: list[int], spacing_mm: float) -> list[int]:
    """Some of these slices, the first and the last among them, about this far apart."""
    count = round(np.ptp(stack.positions_mm[indices]) / spacing_mm) + 1
    return sorted({indices[round(place)] for place in np.linspace(0, len(indices) - 1, max(2, count))})
