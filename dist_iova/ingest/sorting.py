"""Sorts rows by user and item through files on disk, in less time and memory than DuckDB's ORDER BY takes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.storage.failures import explaining_full_disk

ROWS_AT_ONCE = 1 << 18
_MOST_BUCKETS = 128  # each is an open file


def bucket_size(rows: int) -> int:
    """Return about how many of a log's rows are sorted at a time."""
    return max(ROWS_AT_ONCE, rows // _MOST_BUCKETS + 1)


def sorted_buckets(query: duckdb.DuckDBPyRelation, folder: Path) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the other columns for each value of `bucket` in turn, in order of `user` and `item`."""
    for path in _scatter(query.to_arrow_reader(ROWS_AT_ONCE), folder):
        with pa.OSFile(str(path)) as file:
            rows = pa.ipc.open_stream(file).read_all()
        path.unlink()
        columns = {name: rows[name].to_numpy() for name in rows.column_names}
        user, item = columns["user"].astype(np.int64), columns["item"]
        order = _argsort((user - user.min()) << int(item.max()).bit_length() | item)
        yield {name: array.take(order) for name, array in columns.items()}


def _argsort(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the keys leave room for their positions, sorting both as one number takes a third of the time."""
    bits = len(keys).bit_length()
    if keys.max() >> (63 - bits):
        return np.argsort(keys)
    return np.sort(keys << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def _scatter(batches: Iterable[pa.RecordBatch], folder: Path) -> list[Path]:
    """Write a file for each bucket that has rows, and return the files in order."""
    writers: dict[int, pa.RecordBatchStreamWriter] = {}
    with explaining_full_disk(folder), ExitStack() as files:
        for batch in batches:
            buckets = batch["bucket"].to_numpy()
            rows, sizes = batch.drop_columns("bucket").take(np.argsort(buckets, kind="stable")), np.bincount(buckets)
            for bucket in np.flatnonzero(sizes).tolist():
                if bucket not in writers:
                    writers[bucket] = files.enter_context(pa.ipc.new_stream(folder / str(bucket), rows.schema))
                writers[bucket].write(rows[: sizes[bucket]])
                rows = rows[sizes[bucket] :]
    return [folder / str(bucket) for bucket in sorted(writers)]
