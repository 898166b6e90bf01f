"""Reads logs into a matrix and its id maps.

DuckDB holds the rows, numbers the ids and sorts, in bounded memory and spilling to disk. Only the matrix is in memory.
"""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.errors import DistIovaError, InputError
from dist_iova.ingest import values as cells
from dist_iova.ingest.columns import ColumnChooser, Layout, Source
from dist_iova.ingest.limits import MOST_IDS, MOST_ROWS, require_memory, require_within
from dist_iova.ingest.listing import here, listed
from dist_iova.ingest.sources import describe, explained, is_address, open_file, open_table
from dist_iova.ingest.text import NoEventsError
from dist_iova.progress import showing
from dist_iova.storage.files import Address
from dist_iova.store.chunks import from_rows

log = logging.getLogger(__name__)

MEMORY_LIMIT = "2GB"
_MOST_THREADS = 8  # each needs a share of that memory
_ROWS_AT_ONCE = 1 << 18
_ID_ROLES = "user", "item"


@dataclass(frozen=True)
class Log:
    """Ids are in order of length, then text, so the order of the rows and the type of the file change nothing."""

    matrix: sp.csr_array  # of ratings if there are any, and else boolean
    user_ids: pa.Array
    item_ids: pa.Array
    dropped: dict[str, int]  # rows, by cause
    layout: Layout  # of the first source
    times: NDArray[np.int32] | None = None  # beside the matrix's entries: they compare as one user's times do


def read_log(sources: Any, chooser: ColumnChooser) -> Log:
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not sources:
        raise InputError("No log was given. Give at least one file or table.")
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as spill:
        settings = {"memory_limit": MEMORY_LIMIT, "temp_directory": spill, "preserve_insertion_order": "false"}
        settings["threads"] = str(min(os.cpu_count() or 1, _MOST_THREADS))
        with duckdb.connect(config={**settings, "autoinstall_known_extensions": "false"}) as database:
            reader = _Reader(database, chooser, Path(spill), ", ".join(map(describe, sources[:3])))
            try:
                reader.read(sources)
                return reader.index()
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                cause = str(error).splitlines()[0]
                raise DistIovaError(f"{reader.name} does not fit ({cause}). Set TMPDIR to a larger disk.") from None


class _Reader:
    """Gathers rows in the table `events`. Ids are held as integers, which spill less, for as long as they all are."""

    def __init__(self, database: duckdb.DuckDBPyConnection, chooser: ColumnChooser, scratch: Path, name: str) -> None:
        self.database, self.chooser, self.scratch, self.name = database, chooser, scratch, name
        self.layout: Layout = {}
        self.exact, self.rows = True, 0
        self.done, self.share = 0.0, 0.0  # of all the reading: what is behind, and what the present file stands for
        self.id_types: dict[str, set[str]] = {role: set() for role in _ID_ROLES}
        self.numbered = set(_ID_ROLES)  # those whose ids are all integers so far
        self.times = ["whole", "fraction"] if chooser.timed else []
        times = ", whole BIGINT, fraction DOUBLE, dated BOOLEAN" if chooser.timed else ""
        database.execute(f"""
            SET enable_progress_bar = true; SET enable_progress_bar_print = false; SET progress_bar_time = 0;
            SET arrow_large_buffer_size = true; SET TimeZone = 'UTC'; SET Calendar = 'gregorian';
            CREATE TABLE events (user BIGINT, item BIGINT, liked BOOLEAN, rating FLOAT{times})""")

    def _query_share(self) -> float:
        return max(self.database.query_progress(), 0) / 100

    def read(self, sources: Sequence[Any]) -> None:
        with showing("Reading", lambda: self.done + self.share * self._query_share()):
            for number, given in enumerate(sources):
                self.done, self.share, before = number / len(sources), 1 / len(sources), self.rows
                if is_address(given):
                    self._read_files(given)
                else:
                    with explained(describe(given)):
                        self._add(open_table(self.database, given, self.chooser), describe(given))
                if self.rows == before:
                    raise NoEventsError(f"{describe(given)} has no events. Give a log with a row for each event.")

    def _read_files(self, address: Address) -> None:
        widths: dict[int, str] = {}
        with listed(address) as files:
            self.share /= len(files)
            for entry in files:
                with here(entry) as members:
                    harmless = [NoEventsError] if len(files) * len(members) > 1 else []
                    for file in members:
                        with explained(file.name), suppress(*harmless):
                            source = open_file(self.database, file, self.chooser, self.scratch)
                            if source.width:
                                _require_one_width(widths, source.width, file.name)
                            self._add(source, file.name)
                self.done += self.share
            if len(files) > 1:
                log.info("%s: read %d files.", address, len(files))

    def _add(self, source: Source, name: str) -> None:
        query, types = source.query, self._types(source.query, source)
        if types["item"].endswith("]"):  # a row for each user, with a list of items
            items = "CASE WHEN len(item_cell) > 0 THEN item_cell ELSE [NULL] END"  # so that an empty one is counted
            query = f"SELECT * REPLACE (unnest({items}) AS item_cell) FROM ({query})"
            types = self._types(query, source)
        for role, seen in self.id_types.items():
            seen.add(types[role])
        self.rows += self._insert(query, source.parameters, types, name)
        require_within(self.rows, MOST_ROWS, "rows", self.name)
        self.layout, self.exact = self.layout or source.layout, self.exact and source.exact

    def _insert(self, query: str, parameters: dict[str, Any], types: dict[str, str], name: str) -> int:
        """At the first id that is no plain integer, its column turns to text and the source is read again."""
        while True:
            values, added = cells.event_values(query, types, self.numbered, self.chooser, name)
            try:
                return int(self.database.execute(f"INSERT INTO events {values}", parameters | added).fetchall()[0][0])
            except duckdb.InvalidInputException as error:
                role = next((role for role in self.numbered if str(error).endswith(cells.NOT_INTEGER + role)), None)
                if role is None:
                    raise
            self.numbered.remove(role)
            self.database.execute(f'ALTER TABLE events ALTER "{role}" TYPE VARCHAR')

    def _types(self, query: str, source: Source) -> dict[str, str]:
        described = self.database.execute(f"DESCRIBE {query}", source.parameters).fetchall()
        return {name.removesuffix("_cell"): kind for name, kind, *_ in described}

    def index(self) -> Log:
        faults = {
            "no_id": "user IS NULL OR item IS NULL",
            "no_rating": "liked IS NULL",
            "below_min_rating": "NOT liked",
        }
        faults |= {"no_time": "whole IS NULL"} if self.times else {}
        cause = f"CASE {' '.join(f'WHEN {test} THEN {number}' for number, test in enumerate(faults.values()))} END"
        found = self.database.execute(f"SELECT {cause}, count(*), count(rating) FROM events GROUP BY ALL").fetchall()
        counts = {number: (rows, rated) for number, rows, rated in found}
        dropped = {name: counts.get(number, (0, 0))[0] for number, name in enumerate(faults)}
        kept, rated = counts.get(None, (0, 0))
        require_memory(kept * (4 + (4 if rated else 1) + (4 if self.times else 0)), self.name)
        if self.times:
            self._require_one_clock()
        # Without this, DuckDB 2.0 can hand over Arrow batches out of order, in spite of ORDER BY.
        self.database.execute("SET preserve_insertion_order = true")
        user_ids, item_ids = map(self._number, _ID_ROLES)
        matrix, times = self._matrix(kept, bool(rated), len(user_ids), len(item_ids))
        return Log(matrix, user_ids, item_ids, dropped | {"duplicate": kept - matrix.nnz}, self.layout, times)

    def _require_one_clock(self) -> None:
        """Seconds beside milliseconds, or dates beside either, would be put in the wrong order."""
        sizes = "SELECT dated, floor(log10(greatest(whole, 1))), min(whole) FROM events WHERE whole IS NOT NULL"
        found = self.database.execute(f"{sizes} GROUP BY ALL ORDER BY 2").fetchall()
        numbers = [(digits, time) for dated, digits, time in found if not dated]
        if numbers and len(numbers) < len(found) and any(digits not in (8, 9) for digits, _ in numbers):
            odd = next(time for digits, time in numbers if digits not in (8, 9))
            raise InputError(f"{self.name} has both dates and the time {odd}. Give all times in one form.")
        for (fewer, early), (more, late) in pairwise(numbers):
            if fewer >= 8 and more - fewer >= 3:
                raise InputError(f"{self.name} has the times {early} and {late}. Give all times in one unit.")

    def _number(self, role: str) -> pa.Array:
        """Make the table `users` or `items`, and return its ids."""
        with showing(f"Numbering the {role}s", self._query_share):
            (count,) = self.database.execute(f"""
                CREATE TABLE {role}s AS
                SELECT id, row_number() OVER (ORDER BY strlen(id::VARCHAR), id::VARCHAR) - 1 AS code
                FROM (SELECT DISTINCT events.{role} AS id FROM events WHERE events.{role} IS NOT NULL)""").fetchall()[0]
        require_within(count, MOST_IDS, f"{role}s", self.name)
        if self.chooser.options.trim is None and not self.exact and role not in self.numbered:
            self._refuse_stray_spaces(role)
        column = self.database.sql(f"SELECT id FROM {role}s ORDER BY code").to_arrow_table()["id"]
        return column.combine_chunks().cast(cells.id_type(self.id_types[role]))

    def _refuse_stray_spaces(self, role: str) -> None:
        twins = f"SELECT a.id, b.id FROM {role}s a JOIN {role}s b ON trim(a.id) = b.id WHERE a.id != trim(a.id) LIMIT 1"
        for spaced, bare in self.database.execute(twins).fetchall():
            raise InputError(
                f"{self.name} has the {role}s {spaced!r} and {bare!r}, which differ only by spaces. "
                "Give --trim if they are the same, or --no-trim if they are not."
            )

    def _matrix(self, rows: int, rated: bool, users: int, items: int) -> tuple[sp.csr_array, NDArray[np.int32] | None]:
        """Repeats merge into one event, with the greatest of their ratings and the earliest of their times."""
        lengths, indices = np.zeros(users, np.int64), np.empty(rows, np.int32)
        values = np.empty(rows, np.float32) if rated else np.ones(rows, bool)
        times, done = np.empty(rows, np.int32) if self.times else None, 0
        columns = ["(users.code << 32) | items.code AS pair", *["rating"] * rated, *self.times]
        query = f"""
            SELECT {", ".join(columns)} FROM events JOIN users ON events.user = users.id JOIN items ON item = items.id
            WHERE liked {"AND whole IS NOT NULL" if self.times else ""} ORDER BY pair"""
        with showing("Sorting", lambda: max(done / max(rows, 1), self._query_share())):
            for chunk in _whole_users(self.database.sql(query).to_arrow_reader(_ROWS_AT_ONCE)):
                firsts = np.flatnonzero(np.diff(chunk["pair"], prepend=-1))
                pairs, place = chunk["pair"][firsts], slice(done, done + len(firsts))
                np.add.at(lengths, pairs >> 32, 1)
                indices[place], done = pairs & 0xFFFFFFFF, place.stop
                if rated:
                    values[place] = np.fmax.reduceat(chunk["rating"], firsts)
                if times is not None:
                    times[place] = np.minimum.reduceat(_ranks(chunk["whole"], chunk["fraction"]), firsts)
        return from_rows(lengths, indices[:done], values[:done], items), None if times is None else times[:done]


def _require_one_width(widths: dict[int, str], width: int, name: str) -> None:
    """Or a data set's tables of users and of titles, which lie beside its log, would pass for more events."""
    widths.setdefault(width, name)
    if len(widths) > 1:
        found = " and ".join(f"{file} has {count}" for count, file in widths.items())
        raise InputError(f"{found} columns, and neither has a header. Give only the files of one log.")


def _whole_users(batches: pa.RecordBatchReader) -> Iterator[dict[str, NDArray[Any]]]:
    """Cut sorted rows again, so that no user's are in two pieces."""

    def arrays(table: pa.Table) -> dict[str, NDArray[Any]]:
        return {name: table[name].to_numpy() for name in table.column_names}

    waiting, latest = batches.schema.empty_table(), 0
    for batch in batches:
        pairs, rows = batch["pair"].to_numpy(), pa.concat_tables([waiting, pa.table(batch)])
        if np.diff(pairs, prepend=latest).min() < 0:
            raise DistIovaError(f"DuckDB {duckdb.__version__} gave sorted rows out of order. Install another release.")
        latest = pairs[-1]
        last = int(np.searchsorted(pairs, latest >> 32 << 32))
        if last:
            yield arrays(rows[: len(waiting) + last])
        waiting = rows[len(waiting) + last :] if last else rows
    if len(waiting):
        yield arrays(waiting)


def _ranks(whole: NDArray[np.int64], fraction: NDArray[np.float64]) -> NDArray[np.int64]:
    """Small numbers in the same order, equal where the times are."""
    ranks = np.unique(whole, return_inverse=True)[1]
    if fraction.any():
        ranks = np.unique(ranks << 32 | np.unique(fraction, return_inverse=True)[1], return_inverse=True)[1]
    return ranks
