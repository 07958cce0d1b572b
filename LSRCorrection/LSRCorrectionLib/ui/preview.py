"""Keep the overlays and the views in step with the panel's state and the current slice."""

from __future__ import annotations

import dataclasses

import numpy as np
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.settings import Settings
from lsr_ct.tomo.units import attenuation
from lsr_ct.truncation.field import Field
from lsr_ct.volume.hounsfield import AIR_HU
from scipy import ndimage
from slicer import vtkMRMLModelNode, vtkMRMLScalarVolumeNode, vtkMRMLSegmentationNode
from slicer.i18n import tr as _

from ..logic import handover, nodes, segments, surfaces
from ..logic.scan import Findings, Scan
from ..logic.state import State, Watch
from . import overlays, sinogram, views
from .views import AFTER, BEFORE, DIFFERENCE, Layout, layout_node

SINOGRAM_MARGIN = 1.1  # times the image's width
DIFFERENCE_WINDOW_HU = 400


class Comparison:
    """A result beside its input: one window for both, their difference, and the completed sinogram."""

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
            window = nodes.window_of(model)
            if self._watch.update(name, window) and window != nodes.window_of(follower):
                nodes.copy_window(model, follower)

    def ensure_difference(self) -> vtkMRMLScalarVolumeNode:
        """After minus before in HU, on the result's grid. The input counts as air where it has no voxels."""
        if difference := nodes.if_in_scene(self._difference):
            return difference
        stack = self.result.stack
        change = np.zeros(stack.volume.voxels.shape, np.int16)
        for index in self._changed:
            hu = stack.hu([index])[0] - self._on_result(self.scan.stack.hu([index])[0], outside=AIR_HU)
            stack.upright(change)[index] = np.rint(hu).clip(-32768, 32767)
        self._difference = nodes.add_scratch(vtkMRMLScalarVolumeNode(), _("After minus before"))
        self._difference.SetAndObserveTransformNodeID(self.result.node.GetTransformNodeID())
        nodes.set_window(self._difference, DIFFERENCE_WINDOW_HU, 0)
        nodes.fill_volume(self._difference, change, self.result.to_ras)
        return self._difference

    def completed_sinogram(self, index: int, metal: np.ndarray, width_mm: float) -> np.ndarray:
        """The result's rays, with water in place of the implant that was put back into it."""
        image = attenuation(self.result.stack.hu([index])[0])
        image[self._on_result(metal.astype(np.float32), outside=0) > 0.5] = 1
        middle = np.linalg.solve(self.scan.upright_to_ras, [*self.result.ras(index), 1])[1:3]
        down, right = (middle - (np.array(self.scan.stack.grid.shape) - 1) / 2) * self.scan.stack.grid.pixel_mm
        return sinogram.project(image, self.result.stack.grid, width_mm, (down, right))

    def _on_result(self, image: np.ndarray, outside: float) -> np.ndarray:
        """A slice of the scan on the result's pixels, which may be more, and coarser for a square matrix."""
        shape = self.result.stack.grid.shape
        return ndimage.affine_transform(image, self._to_scan[1:, 1:], output_shape=shape, order=1, cval=outside)

    def clear(self) -> None:
        nodes.remove(self._difference)


class Preview:
    """`update` is called many times a second, and does only the work whose inputs have changed.

    Whatever the layout, the metal and the fields are drawn on the views that show the scan, and the outlines on those
    that show the result.
    """

    def __init__(self) -> None:
        self.views = views.Views()
        self._watch = Watch()
        self._metal: overlays.MetalOverlay | None = None
        self._measured = overlays.FieldOverlay(_("Measured field"), overlays.MEASURED_COLOUR)
        self._extended = overlays.FieldOverlay(_("Extended field"), overlays.EXTENDED_COLOUR)
        self._comparison: Comparison | None = None
        self._presented: tuple[object, ...] = ()
        self._outlined: vtkMRMLSegmentationNode | None = None
        self._hidden_mask: vtkMRMLSegmentationNode | None = None

    def update(self, scan: Scan, state: State, field: Field | None, findings: Findings | None) -> None:
        """`field` and `findings` are `None` while the settings give none."""
        if self._watch.update("scan", scan, scan.node.GetTransformNodeID()):
            self._remove_nodes()
        self._arrange(scan, state)
        index = self.views.current_index(scan)
        settings = state.to_apply(index)
        on_the_scan = [view for view in views.all_views() if views.volume_in(view) is scan.node]
        given = settings.fom_radius_mm is not None or settings.fom_centre_mm is not None
        self._draw_fields(scan, settings, field if state.show_overlays and (settings.truncation or given) else None)
        self._measured.show_in(on_the_scan)
        self._extended.show_in(on_the_scan)
        self._draw_metal(scan, settings, findings if settings.metal and state.show_overlays else None, index)
        if self._metal:
            for view in views.all_views():
                self._metal.show_in(view, view in on_the_scan)
        self._hide_hand_mask(scan, state)
        self._draw_outlines(state)
        if state.show_sinogram and findings and layout_node():
            self._draw_sinograms(scan, settings, findings, index)

    def clear(self) -> None:
        """Leave nothing of the preview in the scene, and give the user's layout back."""
        self.views.give_back()
        self._remove_nodes()
        self._watch = Watch()
        self._outline(None, [])
        segments.set_visible(nodes.if_in_scene(self._hidden_mask), (segments.HAND_MASK,), True)
        self._hidden_mask = None

    def _remove_nodes(self) -> None:
        self._drop_metal()
        self._measured.clear()
        self._extended.clear()
        self._drop_comparison()
        self._watch.forget_all_but("scan")

    def _drop_comparison(self) -> None:
        if self._comparison:
            self._comparison.clear()
        self._comparison = None

    def _arrange(self, scan: Scan, state: State) -> None:
        self.views.settle()
        result = state.result if state.show_comparison else None
        if self._watch.update("result", Scan.fingerprint(result, state.settings)):
            self._drop_comparison()
            if result and (record := handover.record_of(result)):
                self._comparison = Comparison(scan, result, record)
        volumes = {BEFORE: scan.node}
        comparison = self._comparison
        if comparison:
            comparison.share_window()
            volumes[AFTER] = comparison.result.node
            if state.show_difference:
                volumes[DIFFERENCE] = comparison.ensure_difference()
        three_d = comparison is not None and state.show_3d
        layout = Layout(AFTER in volumes, DIFFERENCE in volumes, three_d, state.show_sinogram)
        if self._watch.update("layout", layout, comparison):
            if layout.sinogram and layout_node():
                sinogram.sinogram_view()
            self.views.arrange(layout, scan, volumes)
        run = state.result, state.result and state.result.GetAttribute(handover.SUMMARY_ATTRIBUTE)
        if state.result and run != self._presented:
            self._presented = run
            _present(state.result, scan.node)

    def _draw_fields(self, scan: Scan, settings: Settings, field: Field | None) -> None:
        if not self._watch.update("fields", field, settings.fov_mm, settings.slices):
            return
        grid = scan.stack.grid
        indices = scan.stack.chosen(settings.slices)
        if field:
            self._measured.show(scan, overlays.rings_of(field, grid, indices))
        else:
            self._measured.clear()
        if field and (width_mm := settings.fov_mm):
            square = Field(width_mm, field.centre, circular=False, sides_mm=(width_mm, width_mm))
            self._extended.show(scan, overlays.rings_of(square, grid, indices))
        else:
            self._extended.clear()

    def _draw_metal(self, scan: Scan, settings: Settings, findings: Findings | None, index: int) -> None:
        if self._watch.update("metal", findings, settings.slices):
            if findings is None:
                self._drop_metal()
                return
            chosen = scan.stack.chosen(settings.slices)
            self._metal = self._metal or overlays.MetalOverlay(scan)
            self._metal.restart(findings.mask_of, [index for index in findings.metal if index in chosen])
        if self._metal:
            self._metal.advance(index)

    def _drop_metal(self) -> None:
        if self._metal:
            self._metal.clear()
        self._metal = None

    def _hide_hand_mask(self, scan: Scan, state: State) -> None:
        """The red overlay stands for the segment that we made for editing. That returns on leaving, if in use."""
        ours = state.segmentation and state.segmentation.GetName().startswith(f"{scan.node.GetName()} metal")
        if self._watch.update("hand mask", state.segmentation, state.use_segment):
            self._hidden_mask = state.segmentation if ours and state.use_segment else None
            if ours:
                segments.set_visible(state.segmentation, (segments.HAND_MASK,), False)

    def _draw_outlines(self, state: State) -> None:
        region = handover.region_of(state.result)
        wanted = [view.GetSliceNode().GetID() for view in views.all_views() if views.volume_in(view) is state.result]
        if self._watch.update("outlines", region, state.show_outlines):
            segments.set_visible(region, segments.OUTLINES, state.show_outlines)
        # Views are chosen for a whole segmentation, so one that the user has painted into stays in all of them.
        only_ours = {kind.name for kind in segments.OUTLINES}.issuperset(segments.segment_ids(region))
        self._outline(region if only_ours else None, wanted)

    def _outline(self, region: vtkMRMLSegmentationNode | None, view_ids: list[str]) -> None:
        if self._outlined is not region and (earlier := nodes.if_in_scene(self._outlined)):
            overlays.restrict(earlier, [])
        self._outlined = region
        if region:
            overlays.restrict(region, view_ids)

    def _draw_sinograms(self, scan: Scan, settings: Settings, findings: Findings, index: int) -> None:
        grid = scan.stack.grid
        comparison = self._comparison
        width_mm = SINOGRAM_MARGIN * max(*grid.size_mm, *(comparison.result.stack.grid.size_mm if comparison else ()))
        if not self._watch.update("sinograms", index, findings, settings.metal, settings.truncation, comparison):
            return
        mask = findings.mask_of(index) if settings.metal else np.zeros(grid.shape, bool)
        edge = overlays.edge_of(findings.field.at(index), grid)
        outside = sinogram.passing_by(edge, width_mm) if settings.truncation else None
        scanned = sinogram.project(attenuation(scan.stack.hu([index])[0]), grid, width_mm)
        completed = comparison.completed_sinogram(index, mask, width_mm) if comparison else None
        white = max(float(np.percentile(scanned, 99.5)), 0.0 if completed is None else float(completed.max()))
        sinogram.sinogram_view().show(
            sinogram.picture(scanned, white, sinogram.through_metal(mask, grid, width_mm), outside),
            None if completed is None else sinogram.picture(completed, white),
        )


def _present(result: vtkMRMLScalarVolumeNode, source: vtkMRMLScalarVolumeNode) -> None:
    """Put a new result into the user's own views, which a saved scene opens with and which return on leaving."""
    earlier = [
        volume
        for volume in nodes.listed(vtkMRMLScalarVolumeNode)
        if volume is not result and volume.GetNodeReference(handover.INPUT_ROLE) is source
    ]
    views.show_in_place_of(result, [source, *earlier])
    for volume in (source, *earlier):
        put_away(volume)


def put_away(result: vtkMRMLScalarVolumeNode | None) -> None:
    """Hide the outlines and surfaces that LSR made for a result, which would pass for those of the volume now shown."""
    segments.set_visible(handover.region_of(result), segments.OUTLINES, False)
    for role in surfaces.ROLES:
        if model := nodes.referenced(result, role, vtkMRMLModelNode):
            model.SetDisplayVisibility(False)
