"""Gathers a log's tables in DuckDB's view `events`, and checks that its columns are plausible."""

import logging
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any
from uuid import uuid4

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest import values
from dist_iova.ingest.columns import ColumnChooser, Layout, Table, stem
from dist_iova.ingest.limits import MOST_IDS, MOST_ROWS, require_memory, require_within
from dist_iova.ingest.sorting import Numbered, encoded, renumbered
from dist_iova.ingest.spellings import meant_ids
from dist_iova.ingest.tables import describe, select_cells, visit_tables
from dist_iova.ingest.text import NoEventsError, literal
from dist_iova.ingest.times import BAD_TIME, Clock, find_clock, with_times
from dist_iova.parallel.threads import map_threaded
from dist_iova.progress import showing

log = logging.getLogger(__name__)

_QUICKLY = "FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"
_ENOUGH_ROWS, _FEW_IDS = 20, 10  # to tell ids from a category, such as ios and web


class Gatherer:
    """Copies each table's typed rows to a file in `folder`. In `events`, a row's `place` counts through them all."""

    def __init__(self, database: duckdb.DuckDBPyConnection, folder: Path, chooser: ColumnChooser, name: str) -> None:
        self.database, self.folder, self.chooser, self.name = database, folder, chooser, name
        self.layout: Layout = {}
        self.rows = 0
        self._parts: dict[Path, int] = {}  # and their rows
        self._first: Table | None = None
        self._id_types: dict[str, set[str]] = {"user": set(), "item": set()}
        self._integers = {"user", "item"}  # the roles whose ids are held as integers, for as long as they all are
        self._exact, self._untimed = True, False

    def query_share(self) -> float:
        return max(self.database.query_progress(), 0) / 100

    def read(self, sources: Sequence[Any]) -> None:
        done = present = 0.0
        self.database.execute(f"SET preserve_insertion_order = {self.chooser.in_order}")

        def visit(table: Table, share: float) -> None:
            nonlocal done, present
            done, present = done + present, share / len(sources)
            self._add(table)

        with showing("Reading", lambda: done + present * self.query_share()):
            for source in sources:
                before = self.rows
                visit_tables(self.database, source, self.chooser, visit)
                if self.rows == before:
                    raise NoEventsError(f"{describe(source)} has no events. Give a log with a row for each event.")
        files, starts = ", ".join(map(literal, self._parts)), list(accumulate(self._parts.values(), initial=0))
        self.database.execute(f"""
            CREATE VIEW events AS SELECT *, {starts}[file_index::INTEGER + 1] + file_row_number AS place
            FROM read_parquet([{files}], union_by_name = true, hive_partitioning = false)""")
        require_memory(8 * self.rows, self.name)  # for each row's two codes
        names = {role: column["name"] for role, column in self.layout.items() if column["name"]}
        if self._first and names and sorted(self._first.names) != sorted(names):  # or there was nothing to choose
            log.info("%s: %s.", self.name, ", ".join(f"the {role} is {name!r}" for role, name in names.items()))

    def _add(self, table: Table) -> None:
        """A table is read again if an id is no plain integer, or a time that nobody asked for is no time."""
        layout = self.chooser.choose(table, self.layout)
        while True:
            if self._untimed:
                layout.pop("time", None)
            query, types = select_cells(self.database, table, layout, self.chooser.required)
            query = self._typed(query, types, table.decimal_comma)
            part = self.folder / uuid4().hex  # DuckDB may remove a failed try's file as late as during the next
            try:
                (rows,) = self.database.execute(f"COPY ({query}) TO {literal(str(part))} ({_QUICKLY})").fetchall()[0]
                break
            except duckdb.InvalidInputException as error:
                cause = str(error).partition("Error: ")[2]
                if (role := cause.removeprefix(values.NOT_INTEGER)) in self._integers:
                    self._integers.remove(role)
                elif cause.startswith(BAD_TIME) and "time" not in self.chooser.required:
                    self._give_up_times(f"{table.name}: {cause}.")
                else:
                    raise
        for role, seen in self._id_types.items():
            seen.add(types[role])
        self._parts[part], self.rows = rows, self.rows + rows
        self._first, self._exact = self._first or table, self._exact and table.exact
        self.layout = {role: layout[role] for role in types} | self.layout
        require_within(self.rows, MOST_ROWS, "rows", self.name)

    def _typed(self, query: str, types: dict[str, str], decimal_comma: bool) -> str:
        """Return the query for the columns of `events`."""
        settings, required = self.chooser.settings, self.chooser.required
        cells, missing = {}, settings.missing or []
        for role in ("user", "item"):
            cells[role] = values.as_id(f"{role}_cell", types[role], role, missing, integer=role in self._integers)
        for role in types.keys() & {"rating", "weight", "label", "quantity"}:
            cells[role] = values.as_number(
                f"{role}_cell", types[role], role, required=role in required, decimal_comma=decimal_comma
            )
        columns, enough, signs = ["user", "item"], "true", {"label": "<= 0", "quantity": "< 0", "rating": "< 0"}
        if "event" in types:
            columns.append(f"trim({values.as_text('event_cell', types['event'])}) AS event")
        if "time" in types:
            query = with_times(query, types["time"], settings.time_format)
            columns += ["whole", "billionths", "form"]
        if "rating" in types and settings.min_rating is not None:  # a float32 3.6 is below the float64 3.6
            precision = "FLOAT" if types["rating"] == "FLOAT" else "DOUBLE"
            enough = f"nullif(rating, 'NaN') >= '{settings.min_rating!r}'::{precision}"
            del signs["rating"]
        negative = " OR ".join(["false", *(f"{role} {test}" for role, test in signs.items() if role in types)])
        columns += [f"{enough} AS rated_enough", f"({negative}) IS TRUE AS negative"]
        for role in types.keys() & {"rating", "weight"}:
            columns.append(f"CASE WHEN isfinite(try_cast({role} AS FLOAT)) THEN {role}::FLOAT END AS {role}")
        inner = ", ".join(f'{sql} AS "{name}"' for name, sql in cells.items())
        return f"SELECT {', '.join(columns)} FROM (SELECT *, {inner} FROM ({query}))"

    def _give_up_times(self, reason: str) -> None:
        log.warning("The log is read without times. %s", reason)
        self._untimed = True
        self.layout.pop("time", None)

    def clock(self) -> Clock | None:
        """Return how the times are read, or None if the log has none that can be."""
        if "time" not in self.layout:
            return None
        try:
            return find_clock(self.database, self.name, asked="time" in self.chooser.required)
        except InputError as error:
            if "time" in self.chooser.required:
                raise
            self._give_up_times(str(error))
            return None

    def number(self) -> tuple[Numbered, Numbered]:
        """Give each user and each item a code."""
        with showing("Numbering the ids", self.query_share), self.database.cursor() as second:
            queries = (
                database.sql(f"SELECT events.{role} AS id, place FROM events")
                for database, role in ((self.database, "user"), (second, "item"))
            )
            users, items = map_threaded(lambda query: encoded(query, self.rows), queries)
        return self._numbered("user", *users), self._numbered("item", *items)

    def _numbered(self, role: str, ids: pa.Array, codes: NDArray[np.int32]) -> Numbered:
        """Ids come back as integers only from columns of numbers."""
        settings, types = self.chooser.settings, self._id_types[role]
        require_within(len(ids), MOST_IDS, f"{role}s", self.name)
        if role not in self._integers:
            unsure = settings.trim is None and not self._exact
            ids = meant_ids(ids, self.name, role, find_markers=settings.missing is None, refuse_spaces=unsure)
        found = renumbered(ids, codes)
        self._require_plausible(role, found.ids, empty=self.rows - int(found.sizes.sum()))
        integers = types <= values.SIGNED | values.EXACT_BELOW.keys()
        kind = pa.int64() if integers else pa.uint64() if types == {"UBIGINT"} else pa.large_string()
        return found._replace(ids=found.ids.cast(kind))

    def _require_plausible(self, role: str, ids: pa.Array, empty: int) -> None:
        """Stop where a column that was taken for its name alone is mostly empty, or looks like a category."""
        name, table = self.layout[role]["name"], self._first
        earlier = self.chooser.earlier.get(role, {})
        asked = getattr(self.chooser.options, role) is not None or name == earlier.get("name")
        if asked or not name or not table or self.rows < _ENOUGH_ROWS:
            return
        if 2 * empty > self.rows:
            problem = f"is empty in {empty:,} of {self.rows:,} rows"
        elif (
            len(ids) <= min(_FEW_IDS, self.rows / _FEW_IDS)
            and (len(ids) <= 2 or not re.search(r"\d", str(ids.to_pylist())))
            and len(table.names) > len(self.layout)
            and not re.match(f"{role}|.*id$", stem(name))
        ):
            problem = f"holds only {', '.join(map(repr, ids.to_pylist()))}"
        else:
            return
        fix = f"Give --{role} the right column, or this one if it is right"
        raise table.refusal(f"seems to have its {role}s in {name!r}, but that column {problem}", fix)
