"""Gathers a log's tables in DuckDB's view `events`, numbers its ids, and checks that its columns are plausible."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dist_iova.errors import InputError
from dist_iova.ingest import values
from dist_iova.ingest.columns import ColumnChooser, Layout, Table, stem
from dist_iova.ingest.limits import MOST_IDS, MOST_ROWS, require_within
from dist_iova.ingest.sorting import bucket_size
from dist_iova.ingest.spellings import meant_ids
from dist_iova.ingest.tables import describe, select_cells, visit_tables
from dist_iova.ingest.text import NoEventsError, literal
from dist_iova.ingest.times import BAD_TIME, Clock, find_clock, with_times
from dist_iova.progress import showing

log = logging.getLogger(__name__)

_QUICKLY = "FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"
_ENOUGH_ROWS, _FEW_IDS = 20, 10  # to tell ids from a category, such as ios and web


class Gatherer:
    """Copies each table's typed rows to a file in `folder`, which is quicker to scan than a table that spills."""

    def __init__(self, database: duckdb.DuckDBPyConnection, folder: Path, chooser: ColumnChooser, name: str) -> None:
        self.database, self.folder, self.chooser, self.name = database, folder, chooser, name
        self.layout: Layout = {}
        self.rows = 0
        self._parts: dict[Path, Table] = {}
        self._id_types: dict[str, set[str]] = {"user": set(), "item": set()}
        self._integers = {"user", "item"}  # the roles whose ids are held as integers, for as long as they all are
        self._untimed = False

    @property
    def _first(self) -> Table:
        return next(iter(self._parts.values()))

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
        files = ", ".join(map(literal, self._parts))
        self._view_events(f"FROM read_parquet([{files}], union_by_name = true, hive_partitioning = false)")
        names = {role: column["name"] for role, column in self.layout.items() if column["name"]}
        if names and sorted(self._first.names) != sorted(names):  # or there was nothing to choose
            log.info("%s: %s.", self.name, ", ".join(f"the {role} is {name!r}" for role, name in names.items()))

    def _view_events(self, query: str) -> None:
        self._events = query
        self.database.execute(f"CREATE OR REPLACE VIEW events AS {query}")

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
        self._parts[part] = table
        self.rows += rows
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
        if self.chooser.in_order:
            columns.append(f"{self.rows} + row_number() OVER () AS place")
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

    def number(self, role: str) -> pa.Array:
        """Make the table `users` or `items`, which gives each id a code and a bucket, and return the ids."""
        ids, settings, types = self._distinct(role), self.chooser.settings, self._id_types[role]
        if role not in self._integers:
            unsure = settings.trim is None and not all(table.exact for table in self._parts.values())
            meant = meant_ids(ids, self.name, role, find_markers=settings.missing is None, refuse_spaces=unsure)
            if not meant.equals(ids):
                changed = pa.table({"written": ids, "meant": meant}).filter(pc.not_equal(ids, meant).fill_null(True))
                self.database.register(f"{role}_spellings", changed)
                self._view_events(f"""
                    SELECT old.* REPLACE (if(written IS NULL, old.{role}, meant) AS "{role}")
                    FROM ({self._events}) AS old LEFT JOIN {role}_spellings ON old.{role} = written""")
                ids = self._distinct(role)
        self._require_plausible(role, ids)
        integers = types <= values.SIGNED | values.EXACT_BELOW.keys()
        return ids.cast(pa.int64() if integers else pa.uint64() if types == {"UBIGINT"} else pa.large_string())

    def _distinct(self, role: str) -> pa.Array:
        with showing(f"Numbering the {role}s", self.query_share):
            (count,) = self.database.execute(f"""
                CREATE OR REPLACE TABLE {role}s AS
                SELECT id, (row_number() OVER so_far - 1)::INTEGER AS code,
                       ((sum(size) OVER so_far - size)::BIGINT // {bucket_size(self.rows)})::UTINYINT AS bucket
                FROM (SELECT events.{role} AS id, count(*) AS size FROM events GROUP BY 1) WHERE id IS NOT NULL
                WINDOW so_far AS (ORDER BY strlen(id::VARCHAR), id::VARCHAR ROWS UNBOUNDED PRECEDING)""").fetchall()[0]
        require_within(count, MOST_IDS, f"{role}s", self.name)
        numbered = self.database.sql(f"SELECT id, code FROM {role}s").to_arrow_table()
        return numbered.sort_by("code")["id"].combine_chunks()

    def _require_plausible(self, role: str, ids: pa.Array) -> None:
        """Stop where a column that was taken for its name alone is mostly empty, or looks like a category."""
        name, table = self.layout[role]["name"], self._first
        earlier = self.chooser.earlier.get(role, {})
        asked = getattr(self.chooser.options, role) is not None or name == earlier.get("name")
        if asked or not name or self.rows < _ENOUGH_ROWS:
            return
        (filled,) = self.database.sql(f"SELECT count(events.{role}) FROM events").fetchall()[0]
        if 2 * filled < self.rows:
            problem = f"is empty in {self.rows - filled:,} of {self.rows:,} rows"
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
