"""The k-core filter, and the division of each user's events into training, validation and test."""

from itertools import pairwise

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.data.matrix import PARTS, TEST, TRAIN, VALIDATION, Matrix

Indices = NDArray[np.int64]

_EVENTS_AT_ONCE = 1 << 21


def k_core(matrix: sp.csr_array, min_user: int, min_item: int) -> tuple[sp.csr_array, Indices, Indices]:
    """The largest part in which all users and items have enough events, with its rows' and columns' old positions."""
    users, items = np.arange(matrix.shape[0]), np.arange(matrix.shape[1])
    while True:
        active = np.diff(matrix.indptr) >= max(min_user, 1)
        if not active.all():
            matrix, users = matrix[active], users[active]
        counts = np.zeros(len(items), np.int64)
        np.add.at(counts, matrix.indices, 1)
        popular = counts >= max(min_item, 1)
        if popular.all():
            return matrix, users, items
        matrix, items = matrix[:, popular], items[popular]


def held_out_sizes(lengths: Indices, parts: tuple[int, ...]) -> Indices:
    """For each user and part, how many events it takes: a tenth for each of `parts`, and the rest for training.

    A tenth that rounds to nothing takes one event, earlier `parts` first, while training keeps one.
    """
    sizes = np.zeros((len(lengths), PARTS), np.int64)
    sizes[:, TRAIN.start] = lengths
    for part in parts:
        sizes[:, part] = np.minimum(np.maximum(lengths // 10, 1), sizes[:, TRAIN.start] - 1)
        sizes[:, TRAIN.start] -= sizes[:, part]
    return sizes


def split(matrix: sp.csr_array, hold_out: bool, seed: int, test: sp.csr_array | None = None) -> Matrix:
    """Draw each user's validation events at random and, unless `test` brings them, the test events."""
    drawn = () if not hold_out else (TEST.start, VALIDATION.start) if test is None else (VALIDATION.start,)
    sizes = held_out_sizes(np.diff(matrix.indptr).astype(np.int64), drawn)
    indices = _shuffle_into_parts(matrix, sizes, seed) if drawn else matrix.indices
    if test is not None:
        sizes[:, TEST.start] = np.diff(test.indptr)
        indices = np.insert(indices, np.repeat(matrix.indptr[1:], sizes[:, TEST.start]), test.indices)
    return Matrix.from_lengths(sizes, indices, matrix.shape[1])


def _shuffle_into_parts(matrix: sp.csr_array, sizes: Indices, seed: int) -> NDArray[np.int32]:
    rng, indices = np.random.default_rng(seed), np.empty(matrix.nnz, np.int32)
    edges = np.unique([*np.searchsorted(matrix.indptr, np.arange(0, matrix.nnz, _EVENTS_AT_ONCE)), len(sizes)])
    for first, last in pairwise(edges):
        events = slice(matrix.indptr[first], matrix.indptr[last])
        part = np.repeat(np.arange((last - first) * PARTS), sizes[first:last].ravel())
        order = np.argsort(part // PARTS << 40 | rng.integers(1 << 40, size=len(part)))
        indices[events] = np.sort(part << 32 | matrix.indices[events][order]) & 0xFFFFFFFF
    return indices
