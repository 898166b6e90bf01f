"""Reads a later log as histories, by the rules that a run's own log was read by."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.preparing.logs import Log, read_log
from dist_iova.preparing.split import split
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.store.manifest import StoredColumns, StoreSummary
from dist_iova.store.matrix import Matrix


class Histories(NamedTuple):
    """In the log's own numbering. A user whose rows were all dropped has an empty history."""

    user_ids: pa.Array
    item_ids: pa.Array
    matrix: Matrix  # all in the training part
    disliked: Matrix | None


def read_histories(
    sources: Any, summary: StoreSummary, columns: StoredColumns, options: Mapping[str, Any] | None = None
) -> Histories:
    """Returns a log as the store with this summary and these columns reads it, unless `options` say otherwise."""
    log, matrix = _read(sources, summary, columns, options)
    return Histories(log.user_ids, log.item_ids, matrix, log.disliked)


def write_histories(
    sources: Any, out: Location, summary: StoreSummary, columns: StoredColumns, options: Mapping[str, Any] | None = None
) -> Store:
    """Write what `read_histories` returns as a store, which workers can map."""
    log, matrix = _read(sources, summary, columns, options)
    notes = {"dropped": log.dropped}
    return Store.write(
        out, matrix, log.user_ids, log.item_ids, notes, log.layout, dated=log.dated, disliked=log.disliked
    )


def _read(
    sources: Any, summary: StoreSummary, columns: StoredColumns, options: Mapping[str, Any] | None
) -> tuple[Log, Matrix]:
    in_order = summary.periods is not None
    chooser = ColumnChooser(LogOptions.of(options or {}), columns, stored=summary.reading, in_order=in_order)
    log = read_log(sources, chooser)
    matrix = split(log.matrix, hold_out=False, seed=0, weights=log.weights)
    events = log.unreturned_events
    if events and "time" not in log.layout:  # its times are row numbers, and NaN says that only the order is known
        events = replace(events, times=np.full(len(events.indices), np.nan))
    return log, replace(matrix, events=events)
