"""Windowed, labelled sheets of slices as PNG."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .atomic import atomic_path

TISSUE_WINDOW = (-460.0, 540.0)
DIFFERENCE_WINDOW = (-250.0, 250.0)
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


def comparison(before: np.ndarray, after: np.ndarray, pixel_mm: tuple[float, float] = (1.0, 1.0)) -> list[Tile]:
    """A row of before, after and their difference, for two slices in HU on one grid."""
    return [
        Tile(before, "Before", pixel_mm=pixel_mm),
        Tile(after, "After", pixel_mm=pixel_mm),
        Tile(np.subtract(after, before, dtype=np.float32), "Difference", DIFFERENCE_WINDOW, pixel_mm),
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
