"""Keep the overlays and the views in step with the panel's state and the current slice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
from lsr_ct.errors import LsrError

from . import nodes, output, overlays, segments, sinogram, views
from .comparison import Comparison
from .layouts import AFTER, BEFORE, COMPLETED, DIFFERENCE, SINOGRAM, Layout
from .nodes import Node
from .scan import Scan
from .state import State
from .watch import Watch

SINOGRAM_Z_MM = {SINOGRAM: -5000.0, COMPLETED: -5100.0}  # where no overlay of any patient reaches


class Preview:
    """`update` is called many times a second, and does only the work whose inputs have changed."""

    def __init__(self) -> None:
        self._views = views.Views()
        self._watch = Watch()
        self._metal: overlays.MetalOverlay | None = None
        self._measured, self._extended = overlays.field_overlays()
        self._pictures: dict[str, Node] = {}
        self._comparison: Comparison | None = None
        self._segment_mask: Callable[[int], np.ndarray] | None = None
        self._aim_at: int | None = None

    def update(self, scan: Scan, state: State) -> None:
        if self._watch.changed("scan", scan, scan.node.GetTransformNodeID()):
            self._remove_nodes()
        comparison = self._compare(scan, state)
        after = comparison is not None
        layout = Layout(after, after and state.show_difference, state.show_sinogram)
        self._arrange(scan, layout, comparison)
        index = views.current_index(scan)
        self._draw_fields(scan, state)
        self._draw_metal(scan, state, index)
        if layout.sinogram:
            self._draw_sinograms(scan, state, index)

    def clear(self) -> None:
        """Leave nothing of the preview in the scene, and give the user's layout back."""
        if self._watch:
            self._remove_nodes()
            self._views.arrange(Layout())
            self._watch = Watch()

    def _remove_nodes(self) -> None:
        self._drop_metal()
        self._measured.clear()
        self._extended.clear()
        while self._pictures:
            nodes.remove(self._pictures.popitem()[1])
        if self._comparison:
            self._comparison.clear()
        self._comparison = self._segment_mask = self._aim_at = None
        self._watch.forget_all_but("scan")

    def _compare(self, scan: Scan, state: State) -> Comparison | None:
        result = state.result if state.show_comparison else None
        if self._watch.changed("result", Scan.fingerprint(result, state.settings)):
            if self._comparison:
                self._comparison.clear()
            self._comparison = None
            if result and (record := output.record_of(result)):
                self._comparison = Comparison(scan, result, record)
        if self._comparison:
            self._comparison.share_window()
        return self._comparison

    def _arrange(self, scan: Scan, layout: Layout, comparison: Comparison | None) -> None:
        if self._aim_at is not None:  # once more, now that the views have their sizes
            views.aim(scan, self._aim_at, layout)
            self._aim_at = None
            for name in self._pictures:
                views.fit(name)
        if not self._watch.changed("layout", layout, comparison):
            return
        index = views.current_index(scan)
        if self._watch.changed("comparison", comparison) and comparison:
            index = comparison.nearest_changed(index)
        self._views.arrange(layout)
        if any(layout):
            views.put(BEFORE, scan.node)
            views.put(AFTER, comparison.result.node if comparison else None)
            views.put(DIFFERENCE, comparison.difference() if comparison and layout.difference else None)
            views.aim(scan, index, layout)
            self._aim_at = index

    def _draw_fields(self, scan: Scan, state: State) -> None:
        settings = state.settings
        shown = state.show_overlays and settings.truncation
        field = scan.field(settings.fom_radius_mm, settings.fom_centre_mm) if shown else None
        if self._watch.changed("fields", field, settings.fov_mm, settings.slices):
            if field:
                indices = scan.stack.chosen(settings.slices)
                self._measured.show(scan, overlays.edge_of(field, scan.stack.grid), indices)
                self._extended.show(scan, overlays.rectangle([settings.fov_mm or 500] * 2, field.centre), indices)
            else:
                self._measured.clear()
                self._extended.clear()
        for overlay in (self._measured, self._extended):
            overlays.hide_from(overlay.node, (AFTER, DIFFERENCE))

    def _metal_source(self, scan: Scan, state: State) -> Callable[[int], np.ndarray] | None:
        """What gives each slice's mask. It compares equal for as long as the masks stay the same."""
        if not state.settings.metal:
            return None
        if not state.use_segment:
            return scan.finder(state.settings.threshold_hu).mask
        if self._watch.changed("segment", segments.fingerprint(state.segmentation, state.segment_id)):
            self._segment_mask = None
            with contextlib.suppress(LsrError):  # nothing is marked until there is a segment with something in it
                mask = segments.read_segment(state.segmentation, state.segment_id, scan.node)
                self._segment_mask = scan.stack.upright(mask).__getitem__
        return self._segment_mask

    def _draw_metal(self, scan: Scan, state: State, index: int) -> None:
        settings = state.settings
        if not (state.show_overlays and settings.metal) or state.use_segment:  # a segment shows itself
            self._drop_metal()
            return
        work = scan.finder(settings.threshold_hu).mask, scan.stack.chosen(settings.slices)
        is_new = self._watch.changed("metal", *work)
        if self._metal is None:
            self._metal = overlays.MetalOverlay(scan, *work)
        elif is_new:
            self._metal.restart(*work)
        self._metal.advance(index)
        overlays.hide_from(self._metal.node, (AFTER, DIFFERENCE))

    def _drop_metal(self) -> None:
        if self._metal:
            nodes.remove(self._metal.node)
        self._metal = None

    def _draw_sinograms(self, scan: Scan, state: State, index: int) -> None:
        settings, grid, mask_of = state.settings, scan.stack.grid, self._metal_source(scan, state)
        field = scan.field(settings.fom_radius_mm, settings.fom_centre_mm) if settings.truncation else None
        width = 1.1 * max(*grid.size_mm, (settings.fov_mm or 500) if field else 0)
        if not self._watch.changed("sinograms", index, width, field, mask_of, self._comparison):
            return
        mask = mask_of(index) if mask_of else np.zeros(grid.shape, bool)
        outside = sinogram.passing_by(overlays.edge_of(field, grid), width) if field else None
        scanned = sinogram.project(scan.stack.hu([index])[0] / 1000 + 1, grid, width)
        white = float(np.percentile(scanned, 99.5))
        if self._comparison:
            completed = self._comparison.completed_sinogram(index, mask, width)
            white = max(white, float(completed.max()))
            self._show_picture(COMPLETED, sinogram.picture(completed, white))
        self._show_picture(
            SINOGRAM, sinogram.picture(scanned, white, sinogram.through_metal(mask, grid, width), outside)
        )

    def _show_picture(self, view: str, colours: np.ndarray) -> None:
        is_new = not nodes.in_scene(self._pictures.get(view))
        if is_new:
            self._pictures[view] = nodes.add_scratch("vtkMRMLVectorVolumeNode", view)
            display = self._pictures[view].GetDisplayNode()
            display.AutoWindowLevelOff()
            display.SetWindowLevelMinMax(0, 255)
        place = nodes.FLIP_RAS_LPS @ nodes.translation((0, 0, SINOGRAM_Z_MM[view]))
        nodes.fill_volume(self._pictures[view], colours[None], place)
        views.put(view, self._pictures[view])
        if is_new:
            views.fit(view)
