"""A fixed sparse matrix, applied to many slices at once."""

from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional


class SparseMatrix:
    """Row r holds `weights[r]` at `columns[r]`. `embedding_bag` applies it several times faster than `torch.sparse`."""

    def __init__(self, columns: np.ndarray, weights: np.ndarray, width: int, device: torch.device) -> None:
        rows, taps = columns.shape
        starts = np.arange(0, rows * taps + 1, taps, dtype=np.int32)
        entries = weights.astype(np.float32, copy=False).ravel(), columns.astype(np.int32, copy=False).ravel(), starts
        self._matrix = scipy.sparse.csr_array(entries, shape=(rows, width))
        self._device = device

    def _tensors(self, matrix: scipy.sparse.sparray) -> list[Tensor]:
        return [torch.from_numpy(part).to(self._device) for part in (matrix.indices, matrix.indptr, matrix.data)]

    @cached_property
    def _by_row(self) -> list[Tensor]:
        return self._tensors(self._matrix)

    @cached_property
    def _by_column(self) -> list[Tensor]:
        return self._tensors(self._matrix.tocsc())

    def apply(self, table: Tensor, *, transposed: bool = False) -> Tensor:
        """The product with `table`, which has one column per slice."""
        indices, starts, weights = self._by_column if transposed else self._by_row
        return functional.embedding_bag(
            indices, table.contiguous(), starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
