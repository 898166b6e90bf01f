"""Numbers ids, and sorts rows by those numbers, in less time and memory than DuckDB's joins and ORDER BY take."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dist_iova.parallel.threads import map_threaded
from dist_iova.storage.failures import explaining_full_disk

ROWS_AT_ONCE = 1 << 18
_MOST_BUCKETS = 128  # each is an open file
_MOST_BATCHES = 8  # of ids; each hashes the earlier ids again

Columns = dict[str, NDArray[Any]]


class Numbered(NamedTuple):
    ids: pa.Array  # in order of length, then text
    codes: NDArray[np.int32]  # for each row, its position in `ids`, or -1
    sizes: NDArray[np.int64]  # each id's number of rows


def encoded(query: duckdb.DuckDBPyRelation, rows: int) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the distinct values of a query's `id`, and the position among them of the one at each `place`, or -1."""
    batches = query.to_arrow_reader(max(ROWS_AT_ONCE, rows // _MOST_BATCHES))
    ids, codes = pa.array([], batches.schema.field("id").type), np.empty(rows, np.int32)
    for batch in batches:
        found = pa.chunked_array([ids, batch["id"]]).dictionary_encode().chunks[-1]  # earlier ids keep their positions
        ids, codes[batch["place"].to_numpy()] = found.dictionary, found.indices.fill_null(-1).to_numpy()
    return ids, codes


def renumbered(meant: pa.Array, codes: NDArray[np.int32]) -> Numbered:
    """Change `codes`, which are positions in `meant`, to positions among its distinct ids in their order."""
    ids = meant.unique().drop_null()
    text = ids.cast(pa.large_string())
    ids = pa.table({"id": ids, "length": pc.binary_length(text), "text": text})
    ids = ids.sort_by([("length", "ascending"), ("text", "ascending")])["id"].combine_chunks()
    new = np.append(pc.index_in(meant, value_set=ids).fill_null(-1), np.int32(-1))
    sizes = np.zeros(len(ids) + 1, np.int64)
    for some in np.array_split(codes, len(codes) // ROWS_AT_ONCE + 1):
        some[:] = new.take(some)
        np.add.at(sizes, some, 1)
    return Numbered(ids, codes, sizes[:-1])


def scatter(batches: Iterable[Columns], sizes: NDArray[np.int64], folder: Path) -> list[Path]:
    """Write rows to files that each hold a range of `user`, and return those in order. `sizes` are the users' rows."""
    size = max(ROWS_AT_ONCE, int(sizes.sum()) // _MOST_BUCKETS + 1)
    bucket_of = ((np.cumsum(sizes) - sizes) // size).astype(np.uint8)
    writers: dict[int, pa.RecordBatchStreamWriter] = {}

    def by_bucket(batch: Columns) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        buckets = bucket_of.take(batch["user"])
        return pa.record_batch(batch).take(np.argsort(buckets, kind="stable")), np.bincount(buckets)

    with explaining_full_disk(folder), ExitStack() as files:
        for rows, counts in map_threaded(by_bucket, batches):
            for bucket in np.flatnonzero(counts).tolist():
                if bucket not in writers:
                    file = files.enter_context(pa.output_stream(folder / str(bucket), buffer_size=ROWS_AT_ONCE))
                    writers[bucket] = files.enter_context(pa.ipc.new_stream(file, rows.schema))
                writers[bucket].write(rows[: counts[bucket]])
                rows = rows[counts[bucket] :]
    return [folder / str(bucket) for bucket in sorted(writers)]


def read_sorted(path: Path) -> Columns:
    """Return the rows of a file that `scatter` wrote, in order of `user` and `item`, and remove it."""
    with pa.OSFile(str(path)) as file:
        rows = pa.ipc.open_stream(file).read_all()
    path.unlink()
    columns = {name: rows[name].to_numpy() for name in rows.column_names}
    user, item = columns["user"].astype(np.int64), columns["item"]
    order = _argsort((user - user.min()) << int(item.max()).bit_length() | item)
    return {name: array.take(order) for name, array in columns.items()}


def _argsort(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where the keys leave room for their positions, sorting both as one number takes a third of the time."""
    bits = len(keys).bit_length()
    if keys.max() >> (63 - bits):
        return np.argsort(keys)
    return np.sort(keys << bits | np.arange(len(keys))) & ((1 << bits) - 1)
