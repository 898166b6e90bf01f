"""Which events two stores share, by their ids."""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.preparing.continuing import earlier_parts
from dist_iova.preparing.split import NEW
from dist_iova.store.chunks import from_rows
from dist_iova.store.folder import Store
from dist_iova.store.ids import as_text
from dist_iova.store.matrix import TEST, TRAIN, VALIDATION, Parts
from dist_iova.store.views import Places, places_of

Hashes = NDArray[np.int64]  # of events, from their ids


def trained_on_in(earlier: Store, departed: Hashes, store: Store) -> Places:
    """Returns the held-out pairs of `store` that are, by their ids, trained on in `earlier` or in `departed`."""
    periods, times = store.summary.periods, earlier.summary.times
    if periods and times and times.last < periods.validation:
        return np.zeros(0, np.int64)  # a pair in both has happened again, which the weights cannot know
    matrix, found = store.matrix, []
    for part in (VALIDATION, TEST):
        places = places_of(matrix, part)
        items = matrix.indices[places]
        seen = _parts_in(earlier, store, part, items) == TRAIN.start
        if len(departed):
            users = np.repeat(np.arange(matrix.users), matrix.lengths(part))
            seen |= np.isin(_pair_hashes(store, users, items), departed)
        found.append(places[seen])
    return np.concatenate(found)


def departed_from(earlier: Store, store: Store) -> Hashes:
    """Returns the training pairs of `earlier` that `store` does not have. One of them may yet come back."""
    matrix = replace(earlier.matrix, trained=None)
    indices = np.concatenate(list(matrix.in_training(matrix.indices)))
    gone = np.flatnonzero(_parts_in(store, earlier, TRAIN, indices) == NEW)
    return _pair_hashes(earlier, np.searchsorted(matrix.lengths(TRAIN).cumsum(), gone, "right"), indices[gone])


def _parts_in(other: Store, store: Store, part: Parts, indices: NDArray[np.int32]) -> NDArray[np.int8]:
    events = from_rows(store.matrix.lengths(part), indices, np.ones(len(indices), bool), store.matrix.items)
    return earlier_parts(other, events, store.user_ids, store.item_ids)


def _pair_hashes(store: Store, users: NDArray[np.integer], items: NDArray[np.integer]) -> Hashes:
    def of_ids(ids: pa.Array, chosen: NDArray[np.integer], role: bytes) -> Hashes:
        distinct, inverse = np.unique(chosen, return_inverse=True)
        texts = as_text(ids.take(distinct)).to_pylist()
        digests = b"".join(blake2b(text.encode(), digest_size=8, person=role).digest() for text in texts)
        return np.frombuffer(digests, "<i8")[inverse]

    return of_ids(store.user_ids, users, b"user") ^ of_ids(store.item_ids, items, b"item")
