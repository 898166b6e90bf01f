"""The k-core filter, and the division of events into training, validation and test."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.data.matrix import PARTS, TEST, TRAIN, VALIDATION, Matrix

Indices = NDArray[np.int64]

MOST_HELD_OUT_USERS = 10_000  # in each of the two groups, unless more are asked for
_EVENTS_AT_ONCE = 1 << 21


def k_core(matrix: sp.csr_array, min_user: int, min_item: int) -> tuple[sp.csr_array, Indices, Indices]:
    """The largest part in which all users and items have enough events, with its rows' and columns' old positions."""
    users, items = np.arange(matrix.shape[0]), np.arange(matrix.shape[1])
    while True:
        active = np.diff(matrix.indptr) >= max(min_user, 1)
        if not active.all():
            matrix, users = matrix[active], users[active]
        popular = _item_counts(matrix) >= max(min_item, 1)
        if popular.all():
            return matrix, users, items
        matrix, items = matrix[:, popular], items[popular]


def _item_counts(matrix: sp.csr_array) -> Indices:
    counts = np.zeros(matrix.shape[1], np.int64)
    np.add.at(counts, matrix.indices, 1)
    return counts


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
    """Draw each user's validation events at random and, unless `test` brings them, the test events.

    A matrix of floats holds ratings.
    """
    drawn = () if not hold_out else (TEST.start, VALIDATION.start) if test is None else (VALIDATION.start,)
    sizes = held_out_sizes(np.diff(matrix.indptr).astype(np.int64), drawn)
    indices, ratings = _shuffle_into_parts(matrix, sizes, seed) if drawn else (matrix.indices, _ratings(matrix))
    if test is not None:
        sizes[:, TEST.start] = np.diff(test.indptr)
        places, given = np.repeat(matrix.indptr[1:], sizes[:, TEST.start]), _ratings(test)
        indices = np.insert(indices, places, test.indices)
        ratings = None if ratings is None else np.insert(ratings, places, np.nan if given is None else given)
    return Matrix.from_lengths(sizes, indices, matrix.shape[1], ratings)


def split_by_user(matrix: sp.csr_array, count: int, seed: int) -> tuple[Matrix, Indices]:
    """Hold out `count` users for validation and as many for test, each with a fifth of their events as targets.

    The catalogue shrinks to the items of the other users, whose old positions are returned too.
    """
    groups = np.random.default_rng([seed, count]).permutation(matrix.shape[0])[: 2 * count].reshape(2, count)
    trained = np.ones(matrix.shape[0], bool)
    trained[groups] = False
    items = np.flatnonzero(_item_counts(matrix[trained]))
    matrix = matrix[:, items]
    sizes = held_out_sizes(np.diff(matrix.indptr).astype(np.int64), ())
    for part, users in zip((VALIDATION.start, TEST.start), groups, strict=True):
        sizes[users, part] = sizes[users, TRAIN.start] // 5
        sizes[users, TRAIN.start] -= sizes[users, part]
    indices, ratings = _shuffle_into_parts(matrix, sizes, seed)
    return replace(Matrix.from_lengths(sizes, indices, len(items), ratings), trained=trained), items


def _ratings(matrix: sp.csr_array) -> NDArray[np.float32] | None:
    return matrix.data if matrix.dtype == np.float32 else None


def _shuffle_into_parts(
    matrix: sp.csr_array, sizes: Indices, seed: int
) -> tuple[NDArray[np.int32], NDArray[np.float32] | None]:
    rng, indices, given = np.random.default_rng(seed), np.empty(matrix.nnz, np.int32), _ratings(matrix)
    ratings = None if given is None else np.empty_like(given)
    edges = np.unique([*np.searchsorted(matrix.indptr, np.arange(0, matrix.nnz, _EVENTS_AT_ONCE)), len(sizes)])
    for first, last in pairwise(edges):
        events = slice(matrix.indptr[first], matrix.indptr[last])
        part = np.repeat(np.arange((last - first) * PARTS), sizes[first:last].ravel())
        order = np.argsort(part // PARTS << 40 | rng.integers(1 << 40, size=len(part)))
        order = np.sort(part << 32 | order) & 0xFFFFFFFF  # each part's items rise again
        indices[events] = matrix.indices[events][order]
        if ratings is not None and given is not None:
            ratings[events] = given[events][order]
    return indices, ratings
