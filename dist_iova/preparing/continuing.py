"""Finds today's events in an earlier store, by their ids."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.ingest.spellings import as_known
from dist_iova.preparing.split import NEW
from dist_iova.store.chunks import chunks
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions

log = logging.getLogger(__name__)


def earlier_parts(store: Store, matrix: sp.csr_array, user_ids: pa.Array, item_ids: pa.Array) -> NDArray[np.int8]:
    """Returns, for each entry of `matrix`, whose rows are sorted, its part in `store`, or NEW."""
    old, parts = replace(store.matrix, ratings=None, weights=None, events=None), np.full(matrix.nnz, NEW, np.int8)
    old_user = positions(as_known(user_ids, store.user_ids), store.user_ids)
    new_item = positions(as_known(store.item_ids, item_ids), item_ids)
    for role, matches in (("user", old_user), ("item", new_item)):
        if matches.max() < 0:
            log.warning("No %s of this log is in %s. Check that their ids are written alike.", role, store.path)
    for chunk in chunks(matrix, "Matching the earlier store"):
        known = np.flatnonzero(old_user[chunk.users] >= 0)
        rows = old.take(old_user[chunk.users][known].astype(np.int64)).renumbered(new_item, len(item_ids))
        before = known[rows.owners(slice(0, rows.users))].astype(np.int64) << 32 | rows.indices
        today = np.append(chunk.owners << 32 | matrix.indices[chunk.events], np.iinfo(np.int64).max)
        places = np.searchsorted(today, before)
        found = today[places] == before
        parts[chunk.events][places[found]] = rows.parts()[found]
    return parts
