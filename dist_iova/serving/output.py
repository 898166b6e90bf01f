"""Rankings as rows, such as `user, item, rank, score`, and their files."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.progress import showing
from dist_iova.storage.files import Address, Location, locate, staged
from dist_iova.storage.output import reserve_output

SUFFIXES = (".parquet", ".csv")
_BYTES_A_WRITE = 1 << 23
# A cell that a spreadsheet would run, behind any apostrophes of its own so that the escape can be undone.
_FORMULA, _NUMBER = r"^'*[=+\-@\t\r]", r"^-\d+$"


def reserve_file(out: Address, overwrite: bool) -> AbstractContextManager[Location]:
    """Reserves a file for rows, whose ending must name its format."""
    if (suffix := locate(out).suffix).lower() not in SUFFIXES:
        raise InputError(f"--out {out} has the ending {suffix!r}. Use {' or '.join(SUFFIXES)}.")
    return reserve_output(out, folder=False, overwrite=overwrite)


def as_table(
    named: Mapping[str, tuple[pa.Array, NDArray[np.int64]]],
    scores: NDArray[np.float32],
    details: Mapping[str, pa.Array],
    ranks: NDArray[np.int32] | None = None,
    **marks: NDArray[np.bool_],
) -> pa.Table:
    """Returns a row for each entry of some lists.

    `named` has the ids and indices of the lists' owners, of their entries, and of any further columns, in which -1 is
    null. `marks` have a value for each list, and `details` for each id of an entry. By default a rank is a place.
    """
    (owner, (owner_ids, owners)), (entry, (entry_ids, entries)), *further = named.items()
    row, place = np.nonzero(entries >= 0)
    columns = {owner: owner_ids.take(owners[row]), entry: entry_ids.take(entries[row, place])}
    columns["rank"] = place.astype(np.int32) + 1 if ranks is None else ranks[row, place]
    columns |= {"score": scores[row, place]} | {name: values[row] for name, values in marks.items()}
    for name, values in details.items():
        columns[f"item_{name}" if name in columns or name in named else name] = values.take(entries[row, place])
    for name, (ids, indices) in further:
        columns[name] = ids.take(pa.array(indices[row, place], mask=indices[row, place] < 0))
    return pa.table(columns)


def details_for(out: Location | None, details: Mapping[str, pa.Array] | None) -> dict[str, pa.Array]:
    """Returns columns of text as `write_tables` should get them."""
    return {name: spelt_for(out, column)[0][0] for name, column in (details or {}).items()}


def spelt_for(out: Location | None, *id_maps: pa.Array) -> tuple[tuple[pa.Array, ...], int]:
    """Returns the ids as `write_tables` should get them, and how many differ."""
    if not _is_csv(out):
        return id_maps, 0
    spelt, counts = zip(*map(_as_spreadsheet_text, id_maps), strict=True)
    return spelt, sum(counts)


def _as_spreadsheet_text(ids: pa.Array) -> tuple[pa.Array, int]:
    """Put an apostrophe before each id that would be run as a formula, and count them."""
    if not pa.types.is_large_string(ids.type):
        return ids, 0
    risky = pc.and_not(pc.match_substring_regex(ids, _FORMULA), pc.match_substring_regex(ids, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(ids, 0, 0, "'"), ids) if risky.true_count else ids, risky.true_count


def _is_csv(out: Location | None) -> bool:
    return out is None or out.suffix.lower() == ".csv"


@contextmanager
def with_progress[T](blocks: Iterable[T], share: Callable[[T], float]) -> Iterator[Iterator[T]]:
    """Shows how far the ranking has come. `share` gives a block's part of the whole."""
    done = 0.0

    def counted() -> Iterator[T]:
        nonlocal done
        for block in blocks:
            done += share(block)
            yield block

    with showing("Ranking", lambda: done):
        yield counted()


def write_tables(out: Location | None, tables: Iterable[pa.Table], overwrite: bool = True) -> int:
    """Stream at least one table to a file or, as CSV, to standard output. Returns the number of rows."""
    opener = pyarrow.csv.CSVWriter if _is_csv(out) else pq.ParquetWriter
    chunks = _joined(tables)
    first = next(chunks)
    rows = 0
    target = nullcontext(sys.stdout.buffer) if out is None else staged(out, overwrite=overwrite)
    with target as sink, opener(sink, first.schema) as writer:
        for table in chain([first], chunks):
            writer.write_table(table)
            rows += len(table)
    return rows


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields few large tables, because each becomes a Parquet row group."""
    waiting: list[pa.Table] = []
    size = 0
    for table in tables:
        if size >= _BYTES_A_WRITE:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
        waiting.append(table)
        size += table.nbytes
    yield pa.concat_tables(waiting)
