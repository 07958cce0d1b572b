"""A result beside its input: one window for both, their difference, and the completed sinogram."""

from __future__ import annotations

import dataclasses

import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.volume.hounsfield import AIR_HU
from scipy import ndimage
from slicer import vtkMRMLScalarVolumeNode
from slicer.i18n import tr as _

from ..logic import nodes, output
from ..logic.scan import Scan
from ..logic.state import Watch
from . import sinogram

DIFFERENCE_WINDOW_HU = 400


class Comparison:
    def __init__(self, scan: Scan, result: vtkMRMLScalarVolumeNode, record: Record) -> None:
        self.scan = scan
        scale = scan.stack.scale  # the result is on the input's scale, and need not pass for HU again
        self.result = Scan(result, dataclasses.replace(record.settings, air=scale.air, water=scale.water))
        self._changed = sorted({entry.index for entry in record.slices})
        self._difference: vtkMRMLScalarVolumeNode | None = None
        self._watch = Watch()
        self._to_scan = np.linalg.solve(scan.upright_to_ras, self.result.upright_to_ras).round(6)
        across_slices = self._to_scan[0], self._to_scan[:, 0]
        if self.result.stack.count != scan.stack.count or not np.allclose(across_slices, (1, 0, 0, 0), atol=0.01):
            raise LsrError("The result no longer lies on the scan's slices, so it is not shown beside it.")

    def share_window(self) -> None:
        """Let either volume follow when the user changes the other's window."""
        pair = self.scan.node, self.result.node
        for name, (model, follower) in {"before": pair, "after": pair[::-1]}.items():
            window = _window(model)
            if self._watch.changed(name, window) and window != _window(follower):
                output.copy_window(model, follower)

    def difference(self) -> vtkMRMLScalarVolumeNode:
        """After minus before in HU, on the result's grid. The input counts as air where it has no voxels."""
        if self._difference is None or not nodes.in_scene(self._difference):
            stack = self.result.stack
            change = np.zeros(stack.volume.voxels.shape, np.int16)
            for index in self._changed:
                hu = stack.hu([index])[0] - self._on_result(self.scan.stack.hu([index])[0], outside=AIR_HU)
                stack.upright(change)[index] = np.rint(hu).clip(-32768, 32767)
            self._difference = nodes.add_scratch(nodes.SCALAR_VOLUME, _("After minus before"))
            self._difference.GetDisplayNode().AutoWindowLevelOff()
            self._difference.GetDisplayNode().SetWindowLevel(DIFFERENCE_WINDOW_HU, 0)
            self._difference.SetAndObserveTransformNodeID(self.result.node.GetTransformNodeID())
            nodes.fill_volume(self._difference, change, self.result.to_ras)
        return self._difference

    def completed_sinogram(self, index: int, metal: np.ndarray, width_mm: float) -> np.ndarray:
        """The result's rays, with water in place of the implant that was put back into it."""
        image, grid = self.result.stack.hu([index])[0] / 1000 + 1, self.result.stack.grid
        image[self._on_result(metal.astype(np.float32), outside=0) > 0.5] = 1
        middle = np.linalg.solve(self.scan.upright_to_ras, [*self.result.ras(index), 1])[1:3]
        down, right = (middle - (np.array(self.scan.stack.grid.shape) - 1) / 2) * self.scan.stack.grid.pixel_mm
        return sinogram.project(image, grid, width_mm, (down, right))

    def _on_result(self, image: np.ndarray, outside: float) -> np.ndarray:
        """A slice of the scan on the result's pixels, which may be more, and coarser for a square matrix."""
        matrix, shape = self._to_scan[1:, 1:], self.result.stack.grid.shape
        return ndimage.affine_transform(image, matrix, output_shape=shape, order=1, cval=outside)

    def clear(self) -> None:
        nodes.remove(self._difference)


def _window(volume: vtkMRMLScalarVolumeNode) -> tuple[float, float] | None:
    display = volume.GetDisplayNode()
    return (display.GetWindow(), display.GetLevel()) if display else None
