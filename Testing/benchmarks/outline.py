"""Outline and path error against the distance beyond the field, from whole scans that are cut on purpose.

    python Testing/benchmarks/outline.py SCAN [SCAN ...] [--reference]

Each scan is cut to centred circles that miss the last 20, 45 and 80 mm of the patient. Errors are taken every 2 degrees
along spokes on which the field cuts the patient. With --reference, a copy that is shifted by 10 mm, turned by 2 degrees
and bent by up to 3 mm stands for the earlier scan. It has the same anatomy, so those figures are a best case.
"""

import argparse
from itertools import pairwise

import numpy as np
from lsr_ct import Settings, Volume, correct_truncation
from lsr_ct.io.read import read_volume
from lsr_ct.tomo.geometry import centred
from lsr_ct.truncation.field import find_field
from lsr_ct.volume.stack import Stack
from scipy import ndimage

CUTS_MM = 20, 45, 80
BINS_MM = 0, 10, 20, 30, 50, 80
RADII_MM = np.arange(0, 400, 0.5)
ANGLES = np.radians(np.arange(0, 360, 2))[:, None]


def body(hu, mm):
    """The patient with the lungs and without the couch."""
    core = ndimage.binary_opening(hu > -500, iterations=max(1, round(3 / mm)))
    return ndimage.binary_fill_holes(ndimage.binary_dilation(core, iterations=2, mask=hu > -500))


def spokes(image, mm, fill=0):
    at = [(n - 1) / 2 + RADII_MM * wave(ANGLES) / mm for n, wave in zip(image.shape, (np.sin, np.cos), strict=True)]
    return ndimage.map_coordinates(image.astype(float), at, order=1, cval=fill)


def skin_mm(hu, mm, radius_mm):
    return RADII_MM[((spokes(body(hu, mm), mm) < 0.5) & (radius_mm - 3 < RADII_MM)).argmax(1)]


def errors(result, truth, scanned, mm, radius_mm):
    """For each cut spoke: how far the skin lies beyond the field, its error, and that of the water-equivalent path."""
    true_mm = skin_mm(truth, mm, radius_mm)
    # Where the whole scan's own field cuts the patient, the truth is unknown.
    known = spokes(scanned, mm)[np.arange(len(ANGLES)), np.searchsorted(RADII_MM, true_mm + 3)] > 0.99
    ours_mm = skin_mm(result, mm, radius_mm)
    ours, true = (
        (spokes(hu.clip(-1000) / 1000 + 1, mm) * (end_mm[:, None] + 2 > RADII_MM)).sum(1) * RADII_MM[1]
        for hu, end_mm in ((result, ours_mm), (truth, true_mm))
    )
    return np.stack([true_mm - radius_mm, ours_mm - true_mm, ours - true], 1)[known & (true_mm > radius_mm + 1)]


def another_day(hu, mm):
    y, x = np.meshgrid(*(centred(n, mm) for n in hu.shape[1:]), indexing="ij")
    moved = y + 0.035 * x + 7 + 3 * np.sin(x / 60 + 1), x - 0.035 * y - 7 + 3 * np.cos(y / 60)
    at = [place / mm + (n - 1) / 2 for place, n in zip(moved, hu.shape[1:], strict=True)]
    return np.stack([ndimage.map_coordinates(one, at, order=1, cval=-1000) for one in hu])


def measure(path, *, with_reference):
    stack = Stack(read_volume(path), Settings())
    truth, mm, distance_mm = stack.hu(range(stack.count)), stack.grid.pixel_mm[0], stack.grid.distance_mm()
    spacing = mm, mm, float(stack.volume.spacing[2 - stack.axis])
    reference = Volume.from_array(another_day(truth, mm), spacing) if with_reference else None
    scanned = find_field(stack).inside(stack.grid)
    reach_mm = distance_mm[ndimage.binary_opening(body(truth[len(truth) // 2], mm), iterations=10)].max()
    for radius_mm in reach_mm - np.array(CUTS_MM):
        cut = Volume.from_array(np.where(distance_mm <= radius_mm, truth, np.float32(-2048)), spacing)
        result = correct_truncation(cut, Settings(), reference=reference)
        for ours, true in zip(result.volume.voxels, truth, strict=True):
            rows = errors(ours, true, scanned, mm, radius_mm)
            yield rows, result.record.found.get("outline_error_mm", np.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs="+", help="whole axial scans with square pixels")
    parser.add_argument("--reference", action="store_true")
    options = parser.parse_args()
    slices = [one for path in options.scans for one in measure(path, with_reference=options.reference) if len(one[0])]
    rows = np.concatenate([one for one, _ in slices])
    print("| Skin beyond the field | Spokes | Outline: mean | 95% | bias | Path: mean | 95% | bias |")
    for low, high in pairwise(BINS_MM):
        near = rows[(rows[:, 0] > low) & (rows[:, 0] <= high), 1:]
        if len(near):
            cells = [f"{abs(e).mean():.1f} | {np.percentile(abs(e), 95):.1f} | {e.mean():+.1f}" for e in near.T]
            print(f"| {low} to {high} mm | {len(near)} | {' | '.join(cells)} |")
    if ratios := [abs(one[:, 1]).mean() / expected for one, expected in slices if np.isfinite(expected)]:
        print(
            "A slice's outline error over the expected one; median and 95%:", np.percentile(ratios, [50, 95]).round(2)
        )


if __name__ == "__main__":
    main()
