"""A store seen with some of its held-out events in the training part. Its files and its hash stay as they are."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dist_iova.store.folder import Store, counts_of
from dist_iova.store.matrix import PARTS, TEST, VALIDATION, Matrix, Parts

Places = NDArray[np.int64]  # in a matrix's `indices`

_USERS_AT_ONCE = 1 << 14


def places_of(matrix: Matrix, parts: Parts) -> Places:
    lengths = matrix.lengths(parts)
    starts = matrix.offsets[parts.start : -1 : PARTS] - (lengths.cumsum() - lengths)
    return np.repeat(starts, lengths) + np.arange(lengths.sum())


def with_training(store: Store, moved: Places) -> Store:
    return _viewed(store, _moved(store.matrix, moved)) if len(moved) else store


def whole_input(store: Store) -> Store:
    """Every user and event is trained on, but for the events of a `--test` file."""
    held_out = Parts(VALIDATION.start, TEST.stop) if store.unreachable is None else VALIDATION
    return _viewed(store, replace(_moved(store.matrix, places_of(store.matrix, held_out)), trained=None))


def _viewed(store: Store, matrix: Matrix) -> Store:
    view = replace(store, summary=store.summary.model_copy(update=counts_of(matrix)))
    vars(view)["matrix"] = matrix  # what the property would have cached
    return view


def _moved(matrix: Matrix, places: Places) -> Matrix:
    moves, sizes = np.zeros(len(matrix.indices), bool), np.diff(matrix.offsets)
    moves[places] = True
    indices, ratings = np.empty_like(matrix.indices), None if matrix.ratings is None else np.empty_like(matrix.ratings)
    for first in range(0, len(sizes), PARTS * _USERS_AT_ONCE):
        chunk = sizes[first : first + PARTS * _USERS_AT_ONCE]
        events = slice(matrix.offsets[first], matrix.offsets[first + len(chunk)])
        part = np.repeat(np.arange(len(chunk)), chunk)
        part -= part % PARTS * moves[events]
        order = np.argsort(part << 32 | matrix.indices[events], kind="stable")  # each part's items rise again
        chunk[:], indices[events] = np.bincount(part, minlength=len(chunk)), matrix.indices[events][order]
        if ratings is not None and matrix.ratings is not None:
            ratings[events] = matrix.ratings[events][order]
    return replace(matrix, offsets=np.append(0, sizes.cumsum()), indices=indices, ratings=ratings)
