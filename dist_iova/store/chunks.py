"""Works on a scipy matrix a bounded chunk at a time, so that no step needs a second copy of the events."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.progress import showing

_EVENTS_AT_ONCE = 1 << 18


class Chunk(NamedTuple):
    users: slice
    events: slice
    lengths: NDArray[np.int64]

    @property
    def owners(self) -> NDArray[np.int64]:
        """Each event's user, counted from the chunk's first."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def tally(self, marked: NDArray[np.bool_]) -> NDArray[np.int64]:
        """How many of each user's events are marked."""
        return tally(marked, np.append(0, np.cumsum(self.lengths)))


def tally(marked: NDArray[np.bool_], offsets: NDArray[np.integer]) -> NDArray[np.int64]:
    """Returns how many entries are marked between each two offsets."""
    return np.diff(np.searchsorted(np.flatnonzero(marked), offsets))


def edges(starts: NDArray[np.integer]) -> list[int]:
    """Returns the rows at which to cut a matrix into bounded chunks, from the offsets of its rows."""
    inner = np.searchsorted(starts, np.arange(0, starts[-1], _EVENTS_AT_ONCE))
    return sorted({0, *inner.tolist(), len(starts) - 1})


def chunks(matrix: sp.csr_array, step: str) -> Iterator[Chunk]:
    """Yields chunks of whole users. `step` names the work in the progress display."""
    return chunks_of(matrix.indptr, step)


def chunks_of(starts: NDArray[np.integer], step: str) -> Iterator[Chunk]:
    """Yields chunks of whole users, from the offsets of their rows."""
    first = 0
    with showing(step, lambda: starts[first] / max(starts[-1], 1)):
        for first, last in pairwise(edges(starts)):
            lengths = np.diff(starts[first : last + 1]).astype(np.int64)
            yield Chunk(slice(first, last), slice(starts[first], starts[last]), lengths)


def from_rows(lengths: NDArray[np.int64], indices: NDArray[np.int32], values: NDArray[Any], items: int) -> sp.csr_array:
    """A matrix on these very arrays. scipy's constructor would copy them, to widen the indices or to trim a view."""
    matrix = sp.csr_array((len(lengths), items), dtype=values.dtype)
    matrix.indptr = np.append(0, np.cumsum(lengths)).astype(np.int32 if len(indices) < 2**31 else np.int64)
    matrix.indices, matrix.data = indices, values
    return matrix
