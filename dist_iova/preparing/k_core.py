"""The k-core filter."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.ingest.logs import Log
from dist_iova.store.chunks import chunks, from_rows

Mask = NDArray[np.bool_]


def item_counts(matrix: sp.csr_array, users: Mask) -> NDArray[np.int64]:
    counts = np.zeros(matrix.shape[1], np.int64)
    for chunk in chunks(matrix, "Counting"):
        np.add.at(counts, matrix.indices[chunk.events][np.repeat(users[chunk.users], chunk.lengths)], 1)
    return counts


def k_core(matrix: sp.csr_array, min_user: int, min_item: int) -> tuple[Mask, Mask]:
    """The users and items of the largest part in which all have enough events."""
    lengths = np.diff(matrix.indptr).astype(np.int64)
    users = lengths >= max(min_user, 1)
    counts, items = item_counts(matrix, users), np.ones(matrix.shape[1], bool)
    while (fallen := items & (counts < max(min_item, 1))).any():
        items &= ~fallen
        if not counts[fallen].any():
            break
        for chunk in chunks(matrix, "Filtering"):
            indices = matrix.indices[chunk.events]
            lengths[chunk.users] -= chunk.tally(fallen.take(indices))
            if (leaving := users[chunk.users] & (lengths[chunk.users] < max(min_user, 1))).any():
                users[chunk.users] &= ~leaving
                np.subtract.at(counts, indices[np.repeat(leaving, chunk.lengths)], 1)
    return users, items


def shrink(log: Log, users: Mask, items: Mask) -> Log:
    """The log of these users and items. It takes over the arrays of `log`, whose matrix is of no more use."""
    if users.all() and items.all():
        return log
    matrix, new_index, done = log.matrix, np.cumsum(items, dtype=np.int32) - 1, 0
    lengths = np.zeros(len(users), np.int64)
    for chunk in chunks(matrix, "Filtering"):
        indices = matrix.indices[chunk.events]
        kept = items.take(indices) & np.repeat(users[chunk.users], chunk.lengths)
        lengths[chunk.users] = chunk.tally(kept)
        place = slice(done, done + int(lengths[chunk.users].sum()))
        matrix.indices[place], done = new_index.take(indices[kept]), place.stop
        for array in (matrix.data, log.times):
            if array is not None:
                array[place] = array[chunk.events][kept]
    return replace(
        log,
        matrix=from_rows(lengths[users], matrix.indices[:done], matrix.data[:done], int(items.sum())),
        user_ids=log.user_ids.filter(users),
        item_ids=log.item_ids.filter(items),
        times=None if log.times is None else log.times[:done],
    )
