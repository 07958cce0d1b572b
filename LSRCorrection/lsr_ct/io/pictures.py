"""Windowed, labelled sheets of slices as PNG."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..record import Result
from ..volume.hounsfield import AIR_HU
from ..volume.stack import Stack
from ..volume.volume import Volume
from .outputs import PathLike, atomic_path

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
    before = Stack(scan, result.record.settings)
    after = before.holding(result.volume)
    to_scan = np.linalg.solve(scan.affine @ before.to_ijk, result.volume.affine @ after.to_ijk)
    rows, columns = (  # of the scan, nearest to each of the result's
        np.rint(to_scan[axis, axis] * np.arange(after.voxels.shape[axis]) + to_scan[axis, 3]).astype(int)
        for axis in (1, 2)
    )
    height, width = before.grid.shape
    in_scan = np.outer((rows >= 0) & (rows < height), (columns >= 0) & (columns < width))

    def plane(slices: int | np.ndarray, row: slice | int) -> tuple[np.ndarray, np.ndarray]:
        """Before and after in HU, in one slice or one row of the result. Beyond the scan's grid, before is air."""
        scanned = before.voxels[slices, rows[row].clip(0, height - 1)][:, columns.clip(0, width - 1)]
        return np.where(in_scan[row], before.scale.to_hu(scanned), AIR_HU), after.scale.to_hu(after.voxels[slices, row])

    corrected = sorted({entry.index for entry in result.record.slices}) or [after.count // 2]
    shown = [int(part[len(part) // 2]) for part in np.array_split(corrected, min(AXIAL_ROWS, len(corrected)))]
    axial = {index: plane(index, slice(None)) for index in shown}
    tiles = [_row(f"Slice {index}", *pair, after.grid.pixel_mm) for index, pair in axial.items()]
    if after.count > 1:
        change = sum(abs(new - old).sum(1) for old, new in axial.values())
        row = int(np.argmax(change)) if np.any(change) else after.grid.shape[0] // 2
        head_first, step_mm = _head_first(after.positions_mm)
        tiles.append(_row(f"Coronal, row {row}", *plane(head_first, row), (step_mm, after.grid.pixel_mm[1])))
    return tiles


def _head_first(positions_mm: np.ndarray) -> tuple[np.ndarray, float]:
    """The nearest slice at even heights from the head down, and the step between those."""
    heights, step_mm = np.linspace(positions_mm.max(), positions_mm.min(), len(positions_mm), retstep=True)
    return abs(heights[:, None] - positions_mm).argmin(1), abs(step_mm)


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
    across = tile_pixels + GAP
    down = tile_pixels + LABEL_HEIGHT
    page = Image.new("L", (across * max(map(len, rows)) - GAP, down * len(rows)))
    pen = ImageDraw.Draw(page)
    font = ImageFont.load_default(15)
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            picture = tile.draw(tile_pixels)
            left = column * across
            top = row * down
            margins = (tile_pixels - picture.width) // 2, (tile_pixels - picture.height) // 2
            page.paste(picture, (left + margins[0], top + LABEL_HEIGHT + margins[1]))
            pen.text((left + GAP, top + GAP), tile.label, fill=255, font=font)
    return page


def write_sheet(rows: Sequence[Sequence[Tile]], path: PathLike, tile_pixels: int = 384) -> None:
    """Save `sheet(rows)` as a PNG file."""
    with atomic_path(path) as partial:
        sheet(rows, tile_pixels).save(partial, "PNG")
