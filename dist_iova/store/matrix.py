"""The user × item matrix: CSR in which each user's row is laid out as training, validation, then test items.

Any run of neighbouring parts is thus one span, so no union of splits is ever built.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

PARTS = 3
_USERS_PER_CHUNK = 1 << 16


class Parts(NamedTuple):
    start: int
    stop: int


TRAIN, VALIDATION, TEST, EVERYTHING = Parts(0, 1), Parts(1, 2), Parts(2, 3), Parts(0, 3)


@dataclass(frozen=True)
class Matrix:
    offsets: NDArray[np.int64]  # part p of user u is indices[offsets[3u + p]:offsets[3u + p + 1]]
    indices: NDArray[np.int32]
    items: int
    ratings: NDArray[np.float32] | None = None  # beside `indices`, NaN where the log gave none
    trained: NDArray[np.bool_] | None = None  # where users are held out, those that are not

    @classmethod
    def from_lengths(
        cls,
        lengths: NDArray[np.integer],
        indices: NDArray[np.integer],
        items: int,
        ratings: NDArray[np.float32] | None = None,
    ) -> "Matrix":
        """`lengths` has a row for each user, with the sizes of its leading parts."""
        offsets = np.zeros(PARTS * len(lengths) + 1, np.int64)
        offsets[1:].reshape(-1, PARTS)[:, : lengths.shape[1]] = lengths
        return cls(np.cumsum(offsets, out=offsets), indices.astype(np.int32, copy=False), items, ratings)

    @property
    def users(self) -> int:
        return len(self.offsets) // PARTS

    def lengths(self, parts: Parts) -> NDArray[np.int64]:
        return self.offsets[parts.stop :: PARTS][: self.users] - self.offsets[parts.start : -1 : PARTS]

    def bounds(self, users: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.offsets[PARTS * users[:, None] + np.arange(PARTS + 1)]

    def take(self, users: NDArray[np.int64]) -> "Matrix":
        """A compact copy of these users' rows."""

        def taken(array: NDArray[Any]) -> NDArray[Any]:
            return pa.LargeListArray.from_arrays(self._row_offsets, array).take(users).values.to_numpy().copy()

        ratings = None if self.ratings is None else taken(self.ratings)
        return Matrix.from_lengths(np.diff(self.bounds(users)), taken(self.indices), self.items, ratings)

    def renumbered(self, new_index: NDArray[np.int32], items: int) -> "Matrix":
        """The same rows over another catalogue, less the entries whose new index is negative."""
        indices = new_index[self.indices]
        known = indices >= 0
        ratings = None if self.ratings is None else self.ratings[known]
        return Matrix(np.append(0, np.cumsum(known))[self.offsets], indices[known], items, ratings)

    def training_users(self) -> NDArray[np.int64]:
        return np.arange(self.users) if self.trained is None else np.flatnonzero(self.trained)

    def training_lengths(self) -> NDArray[np.int64]:
        """The first part of a user who is held out is a history to score from, and is never trained on."""
        return self.lengths(TRAIN) * (True if self.trained is None else self.trained)

    def in_training(self, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """The `indices` or `ratings` of the training events, a bounded piece at a time."""
        for first in range(0, self.users, _USERS_PER_CHUNK):
            offsets = self.offsets[PARTS * first : PARTS * (first + _USERS_PER_CHUNK) + 1]
            chosen = np.zeros(len(offsets) - 1, bool)
            chosen[TRAIN.start :: PARTS] = True if self.trained is None else self.trained[first:][:_USERS_PER_CHUNK]
            yield array[offsets[0] : offsets[-1]][np.repeat(chosen, np.diff(offsets))]

    def training_counts(self) -> NDArray[np.int64]:
        """How many users have each item in their training part."""
        counts = np.zeros(self.items, np.int64)
        for indices in self.in_training(self.indices):
            np.add.at(counts, indices, 1)
        return counts

    @cached_property
    def _row_offsets(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self.offsets[::PARTS])
