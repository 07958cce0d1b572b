"""A result beside its input: one window for both, their difference, and the completed sinogram."""

from __future__ import annotations

import dataclasses

import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.record import Record

from . import nodes, output, sinogram
from .nodes import Node
from .scan import Scan
from .watch import Watch

DIFFERENCE_WINDOW_HU = 400


class Comparison:
    def __init__(self, scan: Scan, result: Node, record: Record) -> None:
        self.scan = scan
        scale = scan.stack.scale  # the result is on the input's scale, and need not pass for HU again
        self.result = Scan(result, dataclasses.replace(record.settings, air=scale.air, water=scale.water))
        self._changed = sorted({entry.index for entry in record.slices})
        self._difference: Node = None
        self._watch = Watch()
        self._corner = np.rint(np.linalg.solve(self.result.upright_to_ras, scan.upright_to_ras)[:3, 3]).astype(int)
        ends = self._corner + scan.stack.voxels.shape
        if self._corner[0] or self._corner.min() < 0 or (ends > self.result.stack.voxels.shape).any():
            raise LsrError("The result no longer covers the input's voxels, so it is not shown beside it.")
        self._inside = slice(self._corner[1], ends[1]), slice(self._corner[2], ends[2])

    def nearest_changed(self, index: int) -> int:
        return min(self._changed, key=lambda changed: abs(changed - index), default=index)

    def share_window(self) -> None:
        """Let either volume follow when the user changes the other's window."""
        pair = self.scan.node, self.result.node
        for name, (model, follower) in {"before": pair, "after": pair[::-1]}.items():
            window = _window(model)
            if self._watch.changed(name, window) and window != _window(follower):
                output.copy_window(model, follower)

    def difference(self) -> Node:
        """After minus before in HU, on the result's grid. The input counts as air where it has no voxels."""
        if not nodes.in_scene(self._difference):
            stack = self.result.stack
            change = np.zeros(stack.volume.voxels.shape, np.int16)
            for index in self._changed:
                hu = stack.hu([index])[0] + 1000
                hu[self._inside] -= self.scan.stack.hu([index])[0] + 1000
                stack.upright(change)[index] = np.rint(hu).clip(-32768, 32767)
            self._difference = nodes.add_scratch(nodes.SCALAR_VOLUME, "LSR difference")
            self._difference.GetDisplayNode().AutoWindowLevelOff()
            self._difference.GetDisplayNode().SetWindowLevel(DIFFERENCE_WINDOW_HU, 0)
            self._difference.SetAndObserveTransformNodeID(self.result.node.GetTransformNodeID())
            nodes.fill_volume(self._difference, change, self.result.to_ras)
        return self._difference

    def completed_sinogram(self, index: int, metal: np.ndarray, width_mm: float) -> np.ndarray:
        """The result's rays, with water in place of the implant that was put back into it."""
        image, grid = self.result.stack.hu([index])[0] / 1000 + 1, self.result.stack.grid
        image[self._inside][metal] = 1
        margins = np.subtract(grid.shape, self.scan.stack.grid.shape)
        down, right = (margins / 2 - self._corner[1:]) * grid.pixel_mm
        return sinogram.project(image, grid, width_mm, (down, right))

    def clear(self) -> None:
        nodes.remove(self._difference)


def _window(volume: Node) -> tuple[float, float] | None:
    display = volume.GetDisplayNode()
    return (display.GetWindow(), display.GetLevel()) if display else None
