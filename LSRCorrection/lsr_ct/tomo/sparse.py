"""Fixed matrices that are mostly zero, applied to many slices at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

_BLOCK_ROWS = 32  # smaller blocks multiply fewer zeros, and take more calls


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """`embedding_bag` applies it several times faster than `torch.sparse`."""

    matrix: scipy.sparse.csr_array
    device: torch.device

    @classmethod
    def of_taps(cls, columns: np.ndarray, weights: np.ndarray, width: int, device: torch.device) -> "SparseMatrix":
        """Row r holds `weights[r]` at `columns[r]`."""
        rows, taps = columns.shape
        starts = np.arange(0, rows * taps + 1, taps, dtype=np.int32)
        entries = weights.astype(np.float32, copy=False).ravel(), columns.astype(np.int32, copy=False).ravel(), starts
        return cls(scipy.sparse.csr_array(entries, shape=(rows, width)), device)

    def _tensors(self, matrix: scipy.sparse.sparray) -> list[Tensor]:
        return [torch.from_numpy(part).to(self.device) for part in (matrix.indices, matrix.indptr, matrix.data)]

    @cached_property
    def _by_row(self) -> list[Tensor]:
        return self._tensors(self.matrix)

    @cached_property
    def _by_column(self) -> list[Tensor]:
        return self._tensors(self.matrix.tocsc())

    def apply(self, table: Tensor, *, transposed: bool = False) -> Tensor:
        """The product with `table`, which has one column per slice."""
        indices, starts, weights = self._by_column if transposed else self._by_row
        return functional.embedding_bag(
            indices, table.contiguous(), starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )


class BandedMatrix:
    """A matrix whose entries lie along a band, as those of a blur do. Only the blocks on the band are multiplied.

    >>> BandedMatrix(np.array([[1, 1, 0], [0, 1, 1]]), "cpu").along_rows(torch.tensor([[1.0, 2.0, 4.0]]))
    tensor([[3., 6.]])
    """

    def __init__(self, matrix: np.ndarray, device: torch.device | str) -> None:
        self._blocks = []
        for first in range(0, len(matrix), _BLOCK_ROWS):
            block = matrix[first : first + _BLOCK_ROWS]
            used = np.flatnonzero(block.any(0))
            span = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
            self._blocks.append((span, torch.tensor(block[:, span], dtype=torch.float32, device=device)))

    def along_columns(self, images: Tensor) -> Tensor:
        """M X for each matrix X in the last two axes."""
        return torch.cat([block.to(images.device) @ images[..., span, :] for span, block in self._blocks], -2)

    def along_rows(self, images: Tensor) -> Tensor:
        """X M^T likewise."""
        return torch.cat([images[..., span] @ block.to(images.device).T for span, block in self._blocks], -1)
