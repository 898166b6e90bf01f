"""The k-core filter."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.store.chunks import chunks
from dist_iova.store.matrix import Mask


def item_counts(matrix: sp.csr_array, users: Mask) -> NDArray[np.int64]:
    counts = np.zeros(matrix.shape[1], np.int64)
    for chunk in chunks(matrix, "Counting"):
        np.add.at(counts, matrix.indices[chunk.events][np.repeat(users[chunk.users], chunk.lengths)], 1)
    return counts


def k_core(matrix: sp.csr_array, min_user: int, min_item: int) -> tuple[Mask, Mask]:
    """Returns the users and items of the largest part in which all have enough events."""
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
