"""Windowed, labelled sheets of slices as PNG."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..record import Result
from ..volume.hounsfield import AIR_HU
from ..volume.stack import Stack
from ..volume.volume import Volume
from .atomic import atomic_path

TISSUE_WINDOW = (-460.0, 540.0)
SOFT_TISSUE_WINDOW = (-160.0, 240.0)
BONE_WINDOW = (-500.0, 1500.0)
DIFFERENCE_WINDOW = (-250.0, 250.0)
AXIAL_ROWS = 3
LABEL_HEIGHT = 24
GAP = 4


@dataclass(frozen=True, eq=False)
class Tile:
    """One slice on a sheet.

    Attributes:
        values: `[row, column]`, with row 0 at the top.
        label: The text above it.
        window: The values drawn black and white.
        pixel_mm: A pixel's height and width; only their ratio matters.
    """

    values: np.ndarray
    label: str = ""
    window: tuple[float, float] = TISSUE_WINDOW
    pixel_mm: tuple[float, float] = (1.0, 1.0)

    def draw(self, width: int) -> Image.Image:
        """The slice in its true proportions, with its longer side `width` pixels long."""
        black, white = self.window
        grey = (np.asarray(self.values, np.float32) - black) * (255 / (white - black))
        extent = np.multiply(grey.shape, self.pixel_mm)
        rows, columns = np.maximum(np.rint(extent * width / extent.max()), 1).astype(int).tolist()
        picture = Image.fromarray(np.rint(grey.clip(0, 255)).astype(np.uint8))
        return picture.resize((columns, rows), Image.Resampling.BICUBIC)


def before_and_after(scan: Volume, result: Result) -> list[list[Tile]]:
    """Rows that show one run: axial slices spread over the corrected ones, then a coronal plane.

    Each row has before and after in a soft-tissue and in a bone window, and their difference, on the result's grid.
    """
    stored = Stack(scan, result.record.settings)
    stack = stored.holding(result.volume)
    to_scan = np.linalg.solve(scan.affine, result.volume.affine)[:3]
    shape = result.volume.voxels.shape
    ranges: tuple[np.ndarray, ...] = np.indices(shape, sparse=True)
    indices = [stack.upright(np.broadcast_to(index, shape)) for index in ranges[::-1]]

    def planes(where: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Before and after in HU, in one plane of the upright result. Beyond the scan's grid, before is air."""
        places = np.stack([index[where] for index in indices], -1) @ to_scan[:, :3].T + to_scan[:, 3]
        places = np.rint(places[..., ::-1]).astype(int)
        nearest = places.clip(0, np.subtract(scan.voxels.shape, 1))
        before = stack.scale.to_hu(scan.voxels[tuple(np.moveaxis(nearest, -1, 0))])
        return np.where((places == nearest).all(-1), before, AIR_HU), stack.scale.to_hu(stack.voxels[where])

    corrected = sorted({entry.index for entry in result.record.slices}) or [stack.count // 2]
    shown = [int(part[len(part) // 2]) for part in np.array_split(corrected, min(AXIAL_ROWS, len(corrected)))]
    axial = [planes((index,)) for index in shown]
    rows = [_row(f"Slice {index}", *pair, stack.grid.pixel_mm) for index, pair in zip(shown, axial, strict=True)]
    if stack.count > 1:
        change = sum(abs(after - before).sum(1) for before, after in axial)
        row = int(np.argmax(change)) if np.any(change) else stack.voxels.shape[1] // 2
        order = np.argsort(stack.positions_mm)
        heights, step_mm = np.linspace(stack.positions_mm.max(), stack.positions_mm.min(), stack.count, retstep=True)
        head_first = order[np.rint(np.interp(heights, stack.positions_mm[order], range(stack.count))).astype(int)]
        rows.append(_row(f"Coronal, row {row}", *planes((head_first, row)), (abs(step_mm), stack.grid.pixel_mm[1])))
    return rows


def _row(place: str, before: np.ndarray, after: np.ndarray, pixel_mm: tuple[float, float]) -> list[Tile]:
    return [
        Tile(before, f"{place}: before", SOFT_TISSUE_WINDOW, pixel_mm),
        Tile(after, "After", SOFT_TISSUE_WINDOW, pixel_mm),
        Tile(before, "Before, bone window", BONE_WINDOW, pixel_mm),
        Tile(after, "After, bone window", BONE_WINDOW, pixel_mm),
        Tile(after - before, "After minus before", DIFFERENCE_WINDOW, pixel_mm),
    ]


def sheet(rows: Sequence[Sequence[Tile]], tile_pixels: int = 384) -> Image.Image:
    """The tiles on a black page, each in a square `tile_pixels` wide under its label."""
    across, down = tile_pixels + GAP, tile_pixels + LABEL_HEIGHT
    page = Image.new("L", (across * max(map(len, rows)) - GAP, down * len(rows)))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(15)
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            picture, left, top = tile.draw(tile_pixels), column * across, row * down
            margins = (tile_pixels - picture.width) // 2, (tile_pixels - picture.height) // 2
            page.paste(picture, (left + margins[0], top + LABEL_HEIGHT + margins[1]))
            pen.text((left + GAP, top + GAP), tile.label, fill=255, font=font)
    return page


def write_sheet(rows: Sequence[Sequence[Tile]], path: str | os.PathLike[str], tile_pixels: int = 384) -> None:
    """Save `sheet(rows)` as a PNG file."""
    with atomic_path(path) as partial:
        sheet(rows, tile_pixels).save(partial, "PNG")
