"""A volume node as the engine will see it, for the presets and the previews."""

from __future__ import annotations

import functools

import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.metal.segmentation import MetalFinder
from lsr_ct.settings import Settings
from lsr_ct.truncation.field import find_field
from lsr_ct.volume.stack import Stack
from lsr_ct.volume.volume import Volume

from . import nodes
from .nodes import Node


class Scan:
    """Valid for as long as `fingerprint` stays the same. Points are (down, right) mm from a slice's middle."""

    def __init__(self, node: Node, settings: Settings) -> None:
        self.node = node
        self.stack = Stack(Volume(nodes.voxels_of(node), nodes.affine_of(node)), settings)
        if min(self.stack.grid.shape) < 2:
            raise LsrError("The volume is one slice that is not axial. Select the whole CT series.")
        self.to_ras = nodes.ijk_to_ras(node)
        self.finder = functools.lru_cache(2)(functools.partial(MetalFinder, self.stack))
        self.field = functools.lru_cache(2)(functools.partial(find_field, self.stack))
        self.upright_to_ras = self.to_ras @ self._upright_to_ijk()

    @staticmethod
    def fingerprint(node: Node, settings: Settings) -> tuple[object, ...]:
        image = node.GetImageData() if node else None
        geometry = image and (image.GetMTime(), nodes.ijk_to_ras(node).tobytes())
        return node, geometry, settings.air, settings.water

    def ras(self, index: float, point: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        """A point of a slice in the volume's own RAS."""
        grid = self.stack.grid
        row, column = np.divide(point, grid.pixel_mm) + (np.array(grid.shape) - 1) / 2
        return (self.upright_to_ras @ (index, row, column, 1))[:3]

    def world(self, index: float, point: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        return nodes.move_point(self.ras(index, point), self.node, None)

    def index_at(self, world: np.ndarray) -> int:
        """The slice nearest to a point of the world."""
        index = np.linalg.solve(self.upright_to_ras, [*nodes.move_point(world, None, self.node), 1])[0]
        return int(np.clip(np.rint(index), 0, self.stack.count - 1))

    def view_axes(self, index: int) -> np.ndarray:
        """Columns right, up and normal, in the world, of a view that shows a slice as Slicer shows an axial one."""
        right, up = (self.world(index, point) - self.world(index) for point in ((0, 1), (-1, 0)))
        normal = np.cross(up, right)
        axes = np.stack([right, np.cross(right, normal), normal], axis=1)
        return axes / np.linalg.norm(axes, axis=0)

    def place(self, first: int, upright: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Consecutive upright slices in the node's storage order, and their matrix to RAS."""
        return self.stack.stored(upright), self.to_ras @ nodes.translation(first * np.eye(3)[2 - self.stack.axis])

    def _upright_to_ijk(self) -> np.ndarray:
        """From (slice, row, column) to (i, j, k), read off from where `Stack.upright` takes its first voxels."""
        shape = self.stack.volume.voxels.shape
        ramps = np.ix_(*map(np.arange, shape))[::-1]
        indices = [self.stack.upright(np.broadcast_to(ramp, shape)) for ramp in ramps]
        matrix = np.eye(4)
        matrix[:3, 3] = [each[0, 0, 0] for each in indices]
        matrix[:3, 0] = np.eye(3)[2 - self.stack.axis]
        matrix[:3, 1] = [each[0, 1, 0] - each[0, 0, 0] for each in indices]
        matrix[:3, 2] = [each[0, 0, 1] - each[0, 0, 0] for each in indices]
        return matrix
