"""Finds the events that are new since last night, and how many of them last night's lists foresaw."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dist_iova.ingest.spellings import as_known
from dist_iova.publishing.root import Hits
from dist_iova.storage.files import Location, fetched, reading
from dist_iova.store.folder import Store
from dist_iova.store.ids import as_text, positions
from dist_iova.store.matrix import EVERYTHING, Matrix

Pairs = NDArray[np.int64]  # user << 32 | item, in today's numbering

_USERS_AT_ONCE, _CUTOFF = 1 << 16, 10


def new_pairs(today: Store, earlier: Store) -> Pairs:
    """Return the pairs of a user and an item that only `today` has."""
    old_user, new_item = _places(today.user_ids, earlier.user_ids), _places(earlier.item_ids, today.item_ids)
    found = []
    for first in range(0, len(old_user), _USERS_AT_ONCE):
        users = np.arange(first, min(first + _USERS_AT_ONCE, len(old_user)))
        known = users[old_user[users] >= 0]
        before = earlier.matrix.take(old_user[known].astype(np.int64)).renumbered(new_item, today.summary.items)
        found.append(np.setdiff1d(_pairs(users, today.matrix.take(users)), _pairs(known, before)))
    return np.concatenate(found)


def count_later_events(today: Store, earlier: Store) -> int:
    """Return how many events, repeats included, follow the last one of `earlier`. Without times, none does."""
    now, then = (None if store.matrix.events is None else store.matrix.events.times for store in (today, earlier))
    return 0 if now is None or then is None else int((now > then.max()).sum())


def score_lists(lists: Location, today: Store, new: Pairs) -> Hits | None:
    """Score the lists of the users who have new pairs, if any of them had a list."""
    active, counts = np.unique(new >> 32, return_counts=True)
    ids = as_text(today.user_ids.take(active))
    wanted = (pc.field("rank") <= _CUTOFF) & pc.field("user").cast(pa.large_string()).isin(ids)
    with reading(lists), fetched(lists) as file:
        table = pq.read_table(file, columns=["user", "item"], filters=wanted)
    if not len(table):
        return None
    owners, items = positions(table["user"], ids), positions(table["item"], today.item_ids)
    hits = np.intersect1d((active[owners] << 32 | items)[items >= 0], new)
    listed = np.unique(owners)
    found = np.bincount(np.searchsorted(active, hits >> 32), minlength=len(active))[listed]
    return Hits(users=len(listed), hit_rate=(found > 0).mean(), recall=(found / counts[listed]).mean())


def _places(ids: pa.Array, among: pa.Array) -> NDArray[np.int32]:
    return positions(as_known(ids, among), among)


def _pairs(users: NDArray[np.int64], rows: Matrix) -> Pairs:
    return np.repeat(users, rows.lengths(EVERYTHING)) << 32 | rows.indices
