"""What the three pipelines share: where they compute, the networks they load, their batches and their progress."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..device import choose_device, slices_at_once
from ..metal.correction import Networks
from ..metal.refiner import load_refiner
from ..prior.adapter import Adapter
from ..prior.prior import Prior
from ..prior.search import Searcher, chain_batches
from ..record import Progress, Record
from ..tomo.backends import Backend


def open_backend(record: Record) -> Backend:
    """The device and the projectors that the record's settings ask for. The device goes into the record."""
    backend = Backend(choose_device(record.settings.device), record.settings.projector)
    record.device = backend.device.type
    return backend


def load_prior(record: Record, backend: Backend, adapter: Adapter | None = None) -> Prior | None:
    """The prior, or `None` for a classical method. Its hash goes into the record."""
    if not record.settings.is_learned:
        return None
    prior = Prior(record.settings.model, backend.device, adapter)
    record.model_sha256 = prior.sha256
    return prior


def load_metal_networks(record: Record, backend: Backend) -> Networks | None:
    """The refiner and the prior as adapted to it, or `None` for a classical method. Their hashes go into the record."""
    if not record.settings.is_learned:
        return None
    refiner, record.refiner_sha256 = load_refiner(record.settings.refiner, backend.device)
    prior = load_prior(record, backend, refiner.adapter)
    assert prior
    return Networks(prior, refiner)


def batches(
    indices: Sequence[int],
    positions_mm: np.ndarray,
    shape: tuple[int, int],
    backend: Backend,
    searcher: Searcher | None = None,
) -> Iterator[list[int]]:
    """Slices of this shape in groups that fit in memory, and in the order in which the searcher chains them."""
    width = slices_at_once(backend.device, math.prod(shape))
    return chain_batches(indices, positions_mm, searcher.chain_length if searcher else 1, width)


class Tally:
    """Adds up finished work for a caller's `Progress`."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._total = total
        self._done = 0

    def advance(self, count: int) -> None:
        """See `Advance`."""
        self._done += count
        self._progress(min(self._done, self._total), self._total)
