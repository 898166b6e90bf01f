"""Id maps: position in an Arrow array ↔ the user's own id. Two ids are the same when their text is."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dist_iova.storage.files import Location, fetched, reading

USERS_FILE, ITEMS_FILE = "users.parquet", "items.parquet"


def as_text(ids: pa.Array) -> pa.Array:
    return ids.cast(pa.large_string())


def positions(ids: pa.Array, among: pa.Array) -> NDArray[np.int32]:
    """Where each id stands in `among`, or -1."""
    return pc.index_in(as_text(ids), value_set=as_text(among)).fill_null(-1).to_numpy()


def write_ids(path: Path, ids: pa.Array) -> None:
    pq.write_table(pa.table({"id": ids}), path, use_dictionary=False)


def read_ids(path: Location) -> pa.Array:
    with reading(path), fetched(path) as file:
        return pq.ParquetFile(file).read()["id"].combine_chunks()
