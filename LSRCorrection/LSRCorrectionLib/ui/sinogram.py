"""Pictures of a slice's sinogram. The engine's projectors need torch, so the preview has a coarse one of its own."""

from __future__ import annotations

import functools
import math
from typing import cast

import numpy as np
import qt
import slicer
from lsr_ct.tomo.geometry import Grid, centred
from scipy import ndimage

from .. import MODULE_FOLDER
from .overlays import MEASURED_COLOUR, METAL_COLOUR
from .views import SINOGRAMS_TAG
from .widgets import SinogramForm

VIEWS = 180
BINS = 256
SUBDIVISIONS = 4
ANGLES = np.linspace(0, np.pi, VIEWS, endpoint=False)


def project(image: np.ndarray, grid: Grid, width_mm: float, middle: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
    """Line integrals `[view, bin]` over half a turn, of an image whose middle lies (down, right) of the isocentre."""
    step = math.ceil(max(image.shape) / BINS)
    image = np.pad(image.astype(np.float32), [(0, -size % step) for size in image.shape])
    coarse = image.reshape(image.shape[0] // step, step, -1, step).sum((1, 3))
    rows, columns = np.nonzero(coarse > 0.02 * step**2)
    count = BINS * SUBDIVISIONS
    fine_mm = width_mm / count
    down, right = (
        ((index * step + (step - size) / 2) * pixel + shift) / fine_mm
        for index, size, pixel, shift in zip((rows, columns), grid.shape, grid.pixel_mm, middle, strict=True)
    )
    weights = coarse[rows, columns].astype(float) * math.prod(grid.pixel_mm) / fine_mm
    fine = np.empty((VIEWS, count))
    for view, angle in enumerate(ANGLES):
        places = (right * math.cos(angle) - down * math.sin(angle) + (count / 2 + 1)).clip(0, count + 1)
        fine[view] = np.bincount(places.astype(np.intp), weights, count + 2)[1:-1]
    fine = ndimage.gaussian_filter1d(fine, 0.6 * step * max(grid.pixel_mm) / fine_mm)  # spreads each point to a pixel
    return fine.reshape(VIEWS, BINS, SUBDIVISIONS).mean(2)


def through_metal(mask: np.ndarray, grid: Grid, width_mm: float) -> np.ndarray:
    return project(mask, grid, width_mm) > 0.1 * min(grid.pixel_mm)


def passing_by(outline: np.ndarray, width_mm: float) -> np.ndarray:
    """The rays that pass by a convex polygon, whose corners are in (down, right) mm."""
    shadow = np.outer(np.cos(ANGLES), outline[:, 1]) - np.outer(np.sin(ANGLES), outline[:, 0])
    bins = centred(BINS, width_mm / BINS)
    return (bins < shadow.min(1, keepdims=True)) | (bins > shadow.max(1, keepdims=True))


def picture(
    sinogram: np.ndarray, white: float, metal: np.ndarray | None = None, outside: np.ndarray | None = None
) -> np.ndarray:
    """RGB bytes: grey rays, with the untrusted ones tinted."""
    colours = np.repeat((sinogram / max(white, 1e-6)).clip(0, 1)[..., None], 3, axis=2)
    for rays, colour in ((outside, MEASURED_COLOUR), (metal, METAL_COLOUR)):
        if rays is not None:
            colours[rays] = (0.45 + 0.55 * colours[rays]) * colour
    return np.rint(colours * 255).astype(np.uint8)


class SinogramView:
    """Two pictures in the layout. A slice view would show them with a position in the patient, which they lack."""

    def __init__(self) -> None:
        self._form = slicer.util.loadUI(str(MODULE_FOLDER / "Resources" / "UI" / "LSRSinograms.ui"))
        self.ui = cast(SinogramForm, slicer.util.childWidgetVariables(self._form))
        self._factory = slicer.qSlicerSingletonViewFactory()
        self._factory.setTagName(SINOGRAMS_TAG)
        self._factory.setWidget(self._form)
        if manager := slicer.app.layoutManager():
            manager.registerViewFactory(self._factory)

    def show(self, scanned: np.ndarray, completed: np.ndarray | None) -> None:
        self.ui.completedGroup.visible = completed is not None
        for label, colours in ((self.ui.scannedPicture, scanned), (self.ui.completedPicture, completed)):
            if colours is not None:
                pixmap = qt.QPixmap()
                pixmap.loadFromData(qt.QByteArray(f"P6 {BINS} {VIEWS} 255 ".encode() + colours.tobytes()))
                label.setPixmap(pixmap)


@functools.cache
def sinogram_view() -> SinogramView:
    """Made once: the layout manager keeps it when the module is reloaded."""
    return SinogramView()
