"""Draw what lies beyond the field: a sharp skin on the outline, tissue beneath it, the couch, and air.

Tissue is laid out as `[spoke, depth]`, by its depth below the skin. Values are attenuation relative to water.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..prior.skin import FAT
from ..tomo.units import hounsfield
from .couch import Couch, find_couch
from .extension import Extension
from .outline import FINE_SPOKES, RESOLUTION_MM, Outline, Sampler
from .scan import CutScan, places

DEPTH_STEP_MM = 1.5  # the prior resolves no more
DERMIS = 0.93  # the median of the outer 3 mm of real trunks
SUBCUTANEOUS_MM = 2.0, 6.0  # the skin's own layers give way to the deep tissue between these depths
HAZE = 0.15  # fainter ripples in the prior's image are not scaled up to anatomy
LAYER_REACH_MM = 20.0  # along a layer, the weight of what is seen of it falls by e over this distance
LAYER_DOUBT = 1e-5  # the prior's weight against that; it prevails only where a layer is nowhere seen
DENSEST = 2.5  # of bone; anything denser is metal, which is not continued
SEAM_MM = 4.0  # the scan's difference from the drawn tissue at the edge fades over this distance
SKIN_PIXELS = 1.5  # over which the skin falls to air, as in a scan
ARC = 2 * np.pi / FINE_SPOKES


def tissue(scan: CutScan, index: int, image: Tensor, outline: Outline, prior: Sampler) -> np.ndarray:
    """`[spoke, depth]`. A trunk's tissue is the prior's. A head or a limb continues its own layers along the skin."""
    depths_mm = np.arange(0, outline.beyond_mm.max() + SUBCUTANEOUS_MM[1], DEPTH_STEP_MM, dtype=np.float32)
    past_edge_mm = outline.beyond_mm[:, None] - depths_mm
    steps = scan.spokes(FINE_SPOKES)[:, None] * scan.backend.tensor(outline.radius_mm[:, None] - depths_mm)

    # An unsure prior fades out toward its skin. Where nothing solid lies farther out, it is raised to fat.
    values = prior(steps).cpu().numpy().clip(0) + HAZE
    values = values * ((FAT + HAZE) / np.maximum.accumulate(values, 1)).clip(1) - HAZE
    deep = np.interp(depths_mm, SUBCUTANEOUS_MM, (0, 1))
    surface = (1 - deep) * DERMIS
    values = surface + deep * values
    if outline.trunk < 1:
        seen = scan.sample(scan.edge(index).smoothed(image, RESOLUTION_MM), steps).cpu().numpy().clip(max=DENSEST)
        is_seen = (past_edge_mm < -DEPTH_STEP_MM) & (outline.beyond_mm[:, None] > 0)
        layers = along_layers(seen, is_seen, values, ARC * float(outline.radius_mm.mean()))
        values += (1 - outline.trunk) * (np.maximum(layers, surface) - values)

    at_edge = np.take_along_axis(values, abs(past_edge_mm).argmin(1)[:, None], 1)
    step = outline.at_edge.clip(max=DENSEST)[:, None] - at_edge
    return (values + deep * step * np.exp(-past_edge_mm.clip(0) / SEAM_MM)).clip(0)


def along_layers(seen: np.ndarray, is_seen: np.ndarray, fallback: np.ndarray, arc_mm: float) -> np.ndarray:
    """Each depth's mean over the spokes that show it, weighted by exp(-distance / `LAYER_REACH_MM`).

    So scalp, skull and brain run on from where the field cuts them. Arrays are `[spoke, depth]`, `arc_mm` apart.
    """
    count = len(seen)
    kernel = np.exp(-abs(np.fft.fftfreq(count, 1 / count)) * arc_mm / LAYER_REACH_MM)
    spectra = np.fft.rfft(np.stack([seen * is_seen, is_seen]).astype(float), axis=1)
    total, weight = np.fft.irfft(spectra * np.fft.rfft(kernel / kernel.sum())[:, None], count, axis=1)
    return (total + LAYER_DOUBT * fallback) / (weight + LAYER_DOUBT)


def typical_couch(scan: CutScan, images: Mapping[int, Tensor], outlines: Mapping[int, Outline]) -> Couch | None:
    """The couch in the median of some slices. A head or a limb has a rest of its own, which is not continued."""
    trunks = [index for index in images if outlines[index].trunk > 0.5]

    def read(at: np.ndarray) -> np.ndarray:
        spokes = np.rint(_spoke(at)).astype(int) % FINE_SPOKES
        # Lung at the edge of the field would pass for foam, so all that lies on a cut spoke counts as the patient.
        each = [np.maximum(_read(scan, i, images[i], at), outlines[i].beyond_mm[spokes] > 0) for i in trunks]
        return np.median(each, 0)

    return find_couch(read, max(outlines[index].edge_mm.max() for index in trunks)) if trunks else None


def _read(scan: CutScan, index: int, image: Tensor, at: np.ndarray) -> np.ndarray:
    """A slice's values at steps from the origin, and NaN beyond the field or the image."""
    shown = torch.where(scan.edge(index).known, image, torch.nan)
    shown[:, [0, -1]] = shown[:, :, [0, -1]] = torch.nan
    return scan.sample(shown, scan.backend.tensor(at.astype(np.complex64))).cpu().numpy()


def _spoke(at: np.ndarray) -> np.ndarray:
    """The fractional index of the spoke through each place, from -0.5 on."""
    return np.angle(1j * at) % (2 * np.pi) / ARC - 0.5


class Painter:
    """Puts the patient and the couch into an extension's new pixels."""

    def __init__(
        self, scan: CutScan, extension: Extension, outlines: Mapping[int, Outline], couch: Couch | None
    ) -> None:
        self._scan = scan
        self._extension = extension
        self._outlines = outlines
        self._couch = couch
        at = (places(extension.grid) + extension.shift - scan.origin) / scan.turn
        self._in_couch = couch.locate(at) if couch else None
        nearest_mm = np.min([outline.edge_mm for outline in outlines.values()], 0) - SUBCUTANEOUS_MM[1]
        farthest_mm = np.max([outline.radius_mm for outline in outlines.values()], 0) + SUBCUTANEOUS_MM[1]
        spokes = _spoke(at)
        nearest = np.rint(spokes).astype(int) % FINE_SPOKES
        farthest_mm = ndimage.maximum_filter1d(farthest_mm, 3, mode="wrap")
        self._pixels = np.flatnonzero((abs(at) > nearest_mm[nearest]) & (abs(at) < farthest_mm[nearest]))
        self._radii_mm = abs(at).ravel()[self._pixels]
        self._spokes = spokes.ravel()[self._pixels]

    def paint(self, index: int, image: Tensor, prior: Sampler) -> np.ndarray:
        """The HU of a slice's new pixels. A slice without an outline gets only the couch."""
        density = np.zeros(self._extension.grid.shape, np.float32)
        if self._couch and self._in_couch:
            within, layer, to_right = self._in_couch
            left, right = self._couch.densities_in(partial(_read, self._scan, index, image))[:, layer]
            density[within] = left + to_right * (right - left)
        if outline := self._outlines.get(index):
            self._add_patient(density.ravel(), outline, tissue(self._scan, index, image, outline, prior))
        return hounsfield(density[self._extension.new(index)])

    def _add_patient(self, density: np.ndarray, outline: Outline, table: np.ndarray) -> None:
        """The skin's depth is interpolated, and not its image, so that it is as sharp on any grid."""
        width_mm = SKIN_PIXELS * max(self._extension.grid.pixel_mm)
        radius_mm = outline.radius_mm - SUBCUTANEOUS_MM[1] * (outline.beyond_mm == 0)
        depth_mm = _around(radius_mm, self._spokes) - self._radii_mm
        near = depth_mm > -SUBCUTANEOUS_MM[1]
        pixels = self._pixels[near]
        spokes = self._spokes[near]
        depth_mm = depth_mm[near]
        slope = (np.roll(outline.radius_mm, -1) - np.roll(outline.radius_mm, 1)) / (2 * ARC * outline.radius_mm)
        share = (0.5 + depth_mm / _around(np.hypot(1, slope), spokes) / width_mm).clip(0, 1)
        closed = np.pad(table, ((1, 1), (0, 0)), "wrap")
        values = ndimage.map_coordinates(closed, [spokes + 1, depth_mm / DEPTH_STEP_MM], order=1, mode="nearest")
        density[pixels] += share * (values - density[pixels])


def _around(values: np.ndarray, spokes: np.ndarray) -> np.ndarray:
    """Interpolate around the ring of spokes."""
    return np.interp(spokes, np.arange(-1, len(values) + 1), np.pad(values, 1, "wrap"))
