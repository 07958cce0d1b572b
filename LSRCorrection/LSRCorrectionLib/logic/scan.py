"""A volume node as the engine will see it, and what can be found in it without torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.metal.segmentation import MetalFinder
from lsr_ct.settings import Settings
from lsr_ct.truncation.field import Field, cut_slices, find_field
from lsr_ct.volume.stack import Stack
from lsr_ct.volume.volume import shifted
from numpy.typing import ArrayLike
from slicer import vtkMRMLScalarVolumeNode, vtkMRMLSegmentationNode

from . import handover, nodes, segments
from .state import State, Watch


@dataclass(frozen=True, eq=False)
class Findings:
    """What the engine would find with the present settings, in all slices.

    Attributes:
        mask_of: The metal of one slice, upright.
        metal: The slices with metal.
        cut: The slices in which the field's edge cuts the patient.
    """

    field: Field
    threshold_hu: float
    mask_of: Callable[[int], np.ndarray]
    metal: list[int]
    cut: list[int]


class Scan:
    """Valid for as long as `fingerprint` stays the same. Points are (down, right) mm from a slice's middle."""

    def __init__(self, node: vtkMRMLScalarVolumeNode, settings: Settings) -> None:
        self.node = node
        self.stack = Stack(handover.volume_of(node), settings)
        if min(self.stack.grid.shape) < 2:
            raise LsrError("The volume is one slice that is not axial. Select the whole CT series.")
        self.to_ras = nodes.ijk_to_ras(node)
        self.upright_to_ras = self.to_ras @ self.stack.to_ijk

    @staticmethod
    def fingerprint(node: vtkMRMLScalarVolumeNode | None, settings: Settings) -> tuple[object, ...]:
        image = node.GetImageData() if node else None
        geometry = (image.GetMTime(), nodes.ijk_to_ras(node).tobytes()) if node and image else None
        return node, geometry, settings.air, settings.water

    def hand_mask(self, state: State) -> np.ndarray | None:
        """The segment that stands for the metal, if one does."""
        by_hand = state.settings.metal and state.use_segment
        return segments.read_metal(state.segmentation, state.segment_id, self.node) if by_hand else None

    def editable_metal(self, threshold_hu: float | None, field: Field) -> vtkMRMLSegmentationNode:
        """The metal of every slice as an ordinary segmentation, the user's to edit and to keep."""
        finder = MetalFinder(self.stack, threshold_hu, None, field)
        masks = np.zeros(self.stack.voxels.shape, bool)
        for index in finder.slices(range(self.stack.count)):
            masks[index] = finder.mask(index)
        segmentation = segments.add_segmentation(self.node, "metal")
        segments.add_segment(segmentation, segments.HAND_MASK, *self.place(0, masks))
        return segmentation

    def ras(self, index: float, points: ArrayLike = (0.0, 0.0)) -> np.ndarray:
        """Points `[..., 2]` of a slice in the volume's own RAS, `[..., 3]`."""
        grid = self.stack.grid
        steps = self.upright_to_ras[:3].T
        pixels = np.divide(points, grid.pixel_mm) + (np.array(grid.shape) - 1) / 2
        return index * steps[0] + pixels @ steps[1:3] + steps[3]

    def world(self, index: float, point: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        """A point of a slice in the world, which is RAS after any parent transform."""
        return np.array(nodes.transform_between(self.node, None).TransformPoint(self.ras(index, point).tolist()))

    def index_at(self, world: np.ndarray) -> int:
        """The slice nearest to a point of the world."""
        ras = nodes.transform_between(None, self.node).TransformPoint(world[:3].tolist())
        index = np.linalg.solve(self.upright_to_ras, [*ras, 1])[0]
        return int(np.clip(np.rint(index), 0, self.stack.count - 1))

    def view_axes(self, index: int) -> np.ndarray:
        """Columns right, up and normal, in the world, of a view that shows a slice as Slicer shows an axial one."""
        right, up = (self.world(index, point) - self.world(index) for point in ((0, 1), (-1, 0)))
        normal = np.cross(up, right)
        axes = np.stack([right, np.cross(right, normal), normal], axis=1)
        return axes / np.linalg.norm(axes, axis=0)

    def place(self, first: int, upright: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Consecutive upright slices in the node's storage order, and their matrix to RAS."""
        return self.stack.stored(upright), shifted(self.to_ras, first * self.stack.to_ijk[:3, 0])


class Examination:
    """The chosen scan, its field and its metal, each made anew by `update` only when its inputs have changed.

    Attributes:
        error: Why one of them is missing.
    """

    _found_field: Field  # of `scan`, whatever the user gives
    _cut: list[int]  # of `scan` by `field`

    def __init__(self) -> None:
        self.scan: Scan | None = None
        self.field: Field | None = None
        self.findings: Findings | None = None
        self.error: LsrError | None = None
        self._watch = Watch()

    def update(self, state: State, hurry: bool) -> None:
        """In a `hurry` the findings may lag, since each step of a dragged radius would search for the metal again."""
        settings = state.settings
        try:
            if self._watch.update("scan", Scan.fingerprint(state.source, settings)):
                self._turn_to(state.source, settings)
            if self.scan and self._watch.update("field", self.scan, settings.fom_radius_mm, settings.fom_centre_mm):
                self._choose_field(self.scan.stack, settings)
                if hurry and self.findings:
                    return
            mask = settings.metal and state.use_segment and segments.fingerprint(state.segmentation, state.segment_id)
            if self.scan and self.field and self._watch.update("findings", settings.threshold_hu, mask):
                self._find(self.scan, self.field, state)
        except LsrError as error:
            self.findings = None
            self.error = error.with_traceback(None)

    def _turn_to(self, node: vtkMRMLScalarVolumeNode | None, settings: Settings) -> None:
        self.scan = None
        self.field = None
        self.findings = None
        self.error = None
        if node:
            self.scan = Scan(node, settings)
            self._found_field = find_field(self.scan.stack)

    def _choose_field(self, stack: Stack, settings: Settings) -> None:
        """The engine's field. It is given the centre that was found, so that dragging the radius costs nothing."""
        self._watch.forget("findings")
        self.field = None
        if settings.fom_radius_mm is None and settings.fom_centre_mm is None:
            self.field = self._found_field
        else:
            centre_mm = settings.fom_centre_mm or stack.to_patient(self._found_field.centre)
            self.field = find_field(stack, settings.fom_radius_mm, centre_mm)

    def _find(self, scan: Scan, field: Field, state: State) -> None:
        indices = range(scan.stack.count)
        if self._watch.update("cut", scan, field):
            self._cut = cut_slices(scan.stack, field, indices)
        finder = MetalFinder(scan.stack, state.settings.threshold_hu, scan.hand_mask(state), field)
        self.findings = Findings(field, finder.threshold_hu, finder.mask, finder.slices(indices), self._cut)
        self.error = None
