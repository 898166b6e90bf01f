"""Reads logs into a matrix and its id maps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.ingest.columns import ColumnChooser, Layout
from dist_iova.ingest.events import read_events
from dist_iova.ingest.limits import require_memory
from dist_iova.store.chunks import from_rows


@dataclass(frozen=True)
class Log:
    matrix: sp.csr_array  # of ratings if there are any, and else boolean
    user_ids: pa.Array
    item_ids: pa.Array
    dropped: dict[str, int]  # rows, by cause
    layout: Layout
    times: NDArray[np.int32] | None = None  # beside the matrix's entries: they compare as one user's times do


def read_log(sources: Any, chooser: ColumnChooser) -> Log:
    """Read the liked events. Repeats merge into one, with the greatest of their ratings and the earliest time."""
    with read_events(sources, chooser) as events:
        rows, timed = events.rows - sum(events.disliked.values()), bool(chooser.timed)
        require_memory(rows * (4 + (4 if events.rated else 1) + 4 * timed), events.name)
        lengths, indices = np.zeros(len(events.user_ids), np.int64), np.empty(rows, np.int32)
        values = np.empty(rows, np.float32) if events.rated else np.ones(rows, bool)
        times, done = np.empty(rows, np.int32) if timed else None, 0
        for batch in events.batches():
            user, item = batch.user[batch.liked], batch.item[batch.liked]
            firsts = np.flatnonzero(np.diff(user, prepend=-1) | np.diff(item, prepend=-1))
            place = slice(done, done + len(firsts))
            np.add.at(lengths, user[firsts], 1)
            indices[place], done = item[firsts], place.stop
            if batch.rating is not None:
                values[place] = np.fmax.reduceat(batch.rating[batch.liked], firsts)
            if times is not None and batch.time is not None:
                times[place] = np.minimum.reduceat(np.unique(batch.time[batch.liked], return_inverse=True)[1], firsts)
    matrix = from_rows(lengths, indices[:done], values[:done], len(events.item_ids))
    dropped = events.dropped | events.disliked | {"duplicate": rows - done}
    return Log(
        matrix, events.user_ids, events.item_ids, dropped, events.layout, None if times is None else times[:done]
    )
