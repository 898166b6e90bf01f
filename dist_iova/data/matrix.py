"""The user × item matrix: CSR in which each user's row is laid out as training, validation, then test items.

Any run of neighbouring parts is thus one span, so no union of splits is ever built.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

PARTS = 3
_USERS_A_PIECE = 1 << 16


class Parts(NamedTuple):
    start: int
    stop: int


TRAIN, VALIDATION, TEST, EVERYTHING = Parts(0, 1), Parts(1, 2), Parts(2, 3), Parts(0, 3)


@dataclass(frozen=True)
class Matrix:
    offsets: NDArray[np.int64]  # part p of user u is indices[offsets[3u + p]:offsets[3u + p + 1]]
    indices: NDArray[np.int32]
    items: int

    @classmethod
    def from_lengths(cls, lengths: NDArray[np.integer], indices: NDArray[np.integer], items: int) -> "Matrix":
        """`lengths` has a row for each user, with the sizes of its leading parts."""
        offsets = np.zeros(PARTS * len(lengths) + 1, np.int64)
        offsets[1:].reshape(-1, PARTS)[:, : lengths.shape[1]] = lengths
        return cls(np.cumsum(offsets, out=offsets), indices.astype(np.int32, copy=False), items)

    @property
    def users(self) -> int:
        return len(self.offsets) // PARTS

    def lengths(self, parts: Parts) -> NDArray[np.int64]:
        return self.offsets[parts.stop :: PARTS][: self.users] - self.offsets[parts.start : -1 : PARTS]

    def bounds(self, users: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.offsets[PARTS * users[:, None] + np.arange(PARTS + 1)]

    def take(self, users: NDArray[np.int64]) -> "Matrix":
        """A compact copy of these users' rows."""
        rows = pa.LargeListArray.from_arrays(self._row_offsets, self.indices).take(users)
        return Matrix.from_lengths(np.diff(self.bounds(users)), rows.values.to_numpy().copy(), self.items)

    def renumbered(self, new_index: NDArray[np.int32], items: int) -> "Matrix":
        """The same rows over another catalogue, less the entries whose new index is negative."""
        indices = new_index[self.indices]
        known = indices >= 0
        return Matrix(np.append(0, np.cumsum(known))[self.offsets], indices[known], items)

    def training_indices(self) -> Iterator[NDArray[np.int32]]:
        """Every user's training items, a bounded piece at a time."""
        for first in range(0, len(self.offsets) - 1, PARTS * _USERS_A_PIECE):
            offsets = self.offsets[first : first + PARTS * _USERS_A_PIECE + 1]
            in_training = np.repeat(np.arange(len(offsets) - 1) % PARTS == TRAIN.start, np.diff(offsets))
            yield self.indices[offsets[0] : offsets[-1]][in_training]

    def training_counts(self) -> NDArray[np.int64]:
        """How many users have each item in their training part."""
        counts = np.zeros(self.items, np.int64)
        for indices in self.training_indices():
            np.add.at(counts, indices, 1)
        return counts

    @cached_property
    def _row_offsets(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self.offsets[::PARTS])
