"""The order in which slices are searched: short runs of neighbours, several side by side."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

LONGEST_GAP_MM = 10.0


def side_by_side(indices: Sequence[int], positions_mm: np.ndarray, length: int, width: int) -> Iterator[list[int]]:
    """Batches of at most `width` slices, in which each slice comes one batch after its predecessor in its chain.

    A chain holds at most `length` slices and never crosses a gap. The chains do not depend on `width`, so every device
    searches the same ones.
    """
    if not len(indices):
        return
    order = np.asarray(indices)
    gaps = (np.diff(order) != 1) | (abs(np.diff(positions_mm[order])) > LONGEST_GAP_MM)
    runs = np.split(order, np.flatnonzero(gaps) + 1)
    chains = [chain for run in runs for chain in np.array_split(run, math.ceil(len(run) / length))]
    chains.sort(key=len, reverse=True)
    for first in range(0, len(chains), width):
        group = chains[first : first + width]
        for place in range(len(group[0])):
            yield [int(chain[place]) for chain in group if place < len(chain)]
