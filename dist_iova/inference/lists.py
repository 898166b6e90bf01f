"""Rankings as rows of `user, item, rank, score`, and their files."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.files import Location
from dist_iova.ops.interface import Ranking

SUFFIXES = (".parquet", ".csv")
_ROWS_A_WRITE = 1 << 18
# A cell that a spreadsheet would run, behind any apostrophes of its own so that the escape can be undone.
_FORMULA, _NUMBER = r"^'*[=+\-@\t\r]", r"^-\d+$"


def check_format(path: Location) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--out {path} has the ending {path.suffix!r}. Use {' or '.join(SUFFIXES)}.")


def as_table(ranking: Ranking, users: NDArray[np.int64], user_ids: pa.Array, item_ids: pa.Array) -> pa.Table:
    items, scores = (tensor.cpu().numpy() for tensor in ranking)
    row, place = np.nonzero(items >= 0)
    columns = {"user": user_ids.take(users[row]), "item": item_ids.take(items[row, place])}
    return pa.table({**columns, "rank": place.astype(np.int32) + 1, "score": scores[row, place]})


def as_spreadsheet_text(ids: pa.Array) -> tuple[pa.Array, int]:
    """Put an apostrophe before each id that would be run as a formula, and count them."""
    if not pa.types.is_large_string(ids.type):
        return ids, 0
    risky = pc.and_not(pc.match_substring_regex(ids, _FORMULA), pc.match_substring_regex(ids, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(ids, 0, 0, "'"), ids), risky.true_count


def write_tables(path: Path, tables: Iterable[pa.Table]) -> int:
    """Stream at least one table to a file, and return the number of rows."""
    opener = pyarrow.csv.CSVWriter if path.suffix.lower() == ".csv" else pq.ParquetWriter
    pieces = _joined(tables)
    first = next(pieces)
    rows = 0
    with opener(str(path), first.schema) as writer:
        for table in chain([first], pieces):
            writer.write_table(table)
            rows += len(table)
    return rows


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Few large pieces, because each becomes a Parquet row group."""
    waiting: list[pa.Table] = []
    for table in tables:
        if sum(map(len, waiting)) >= _ROWS_A_WRITE:
            yield pa.concat_tables(waiting)
            waiting = []
        waiting.append(table)
    yield pa.concat_tables(waiting)
