"""Reads lists of ids, and tables of items, from whatever a log is read from."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, LogOptions, Table, named, usual
from dist_iova.ingest.delimited import FORMULA_ESCAPE
from dist_iova.ingest.spellings import as_known
from dist_iova.ingest.tables import connect, describe, select_cells, visit_tables
from dist_iova.ingest.text import ENCODING_FIX, NoEventsError, Text, literal
from dist_iova.ingest.values import as_id, as_text


def read_id_list(source: Any, role: str, column_name: str | None = None, known: pa.Array | None = None) -> pa.Array:
    """Return as text the ids in a source or a list of them: bare lines, or the `role`'s column of a table.

    `column_name` is what the log called that column. `known` are the ids that are expected: a line that is one of them
    stands as it is, and they show which column is meant where no name does.
    """
    known = pa.array([], pa.large_string()) if known is None else known.cast(pa.large_string())
    chooser, expected = ColumnChooser(LogOptions(), {role: {"name": column_name}}), set(known.to_pylist())
    found: list[pa.Array] = []

    def open_lines(text: Text, _: ColumnChooser) -> Table | None:
        if _is_table(text, role, column_name, expected):
            return None
        ids = list(_bare_ids(text, expected))
        headed = bool(ids) and ids[0] not in expected and bool(_id_columns(role, column_name, ids[:1]))
        database.register("lines", pa.table({"id": pa.array(ids[1:] if headed else ids, pa.large_string())}))
        return Table(text.name, [role], ["id"], lambda _: "FROM lines")

    def visit(table: Table, _: float) -> None:
        places = _id_columns(role, column_name, table.names) if table.headed else []
        places = places or [at for at, name in enumerate(table.names) if _is_column(table, name)]
        columns = [as_known(_ids(database, table, place, role), known) for place in places]
        if len(columns) > 1:
            columns = [ids for ids in columns if pc.is_in(ids, known).true_count]
        if len(columns) != 1:
            raise table.refusal(f"does not say which column holds the {role}s", f"Name that column {role}_id")
        found.append(columns[0])

    with connect(describe(source)) as database:
        database.execute("SET preserve_insertion_order = true")
        for each in source if isinstance(source, list | tuple) else [source]:
            try:
                with suppress(NoEventsError):
                    visit_tables(database, each, chooser, visit, open_lines)
            except InputError as error:  # a list takes no reading options
                message = str(error).replace(ENCODING_FIX, "Save it as UTF-8.")
                raise InputError(re.sub(", or give --format.*", ".", message)) from None
    return pa.chunked_array(found, pa.large_string()).combine_chunks()


def _id_columns(role: str, column_name: str | None, names: list[str]) -> list[int]:
    singular = [name.removesuffix("s") for name in names]
    return named(column_name, names) or usual(role, singular) or named("id", singular)


def _is_table(text: Text, role: str, column_name: str | None, expected: set[str]) -> bool:
    """Whether no line is a known id, and one names the ids' column or all have several cells, some of them known."""
    unbroken = re.sub(r'"[^"]*"', lambda cell: cell[0].replace("\n", " "), "".join(text.lines))
    if expected.intersection(line.strip('"') for line in unbroken.split("\n")):
        return False
    lines = [line.rstrip("\n") for line in text.lines if line.strip()]
    rows = [[cell.strip('" ') for cell in re.split("[,;|\t\x01]|::|(?<=_id) ", line)] for line in lines]
    several = [row for row in rows if sum(map(bool, row)) > 1]
    if any(_id_columns(role, column_name, row) for row in several if row in rows[:10]):
        return True
    return min(map(len, rows)) > 1 and any(map(expected.intersection, several))


def _is_column(table: Table, name: str) -> bool:
    """Whether a name is not that of a struct, of pandas' row numbers, or of a spreadsheet's padding."""
    return not (table.headed and re.search(r"^\s*$|^__index|\(nested\)$", name))


def _bare_ids(text: Text, expected: set[str]) -> Iterator[str]:
    """A line that is a known id stands as it is. Any other may be quoted, or padded by a spreadsheet."""
    with text.path.open(encoding="utf-8") as lines:
        for line in lines:
            cells = [line := line.rstrip("\n")]
            if line.startswith('"') and (line not in expected or text.name.lower().endswith(".csv")):
                escape = "\\" if re.fullmatch(r'"([^"\\]|\\.)*\\"([^"\\]|\\.)*"', line) else None  # Spark's
                cells = list(
                    filter(None, next(csv.reader(chain([line + "\n"], lines), strict=True, escapechar=escape)))
                )
            elif line not in expected:
                cells = [cell.strip() for cell in re.split("[,;\t]", line) if cell.strip()]
                cells = cells if len(cells) < 2 or expected.intersection(cells) else [line]
            if len(cells) > 1:
                raise csv.Error(f"the line {line[:100]!r} has {len(cells)} values; give one id a line, or quote it")
            yield from (cell if cell in expected else re.sub(FORMULA_ESCAPE, r"\1", cell) for cell in cells)


def _ids(database: duckdb.DuckDBPyConnection, table: Table, place: int, role: str) -> pa.Array:
    query, types = select_cells(database, table, {"item": {"position": place}}, ["item"])
    ids = database.sql(f"SELECT {as_id('item_cell', types['item'], role, [])} FROM ({query})").to_arrow_table()[0]
    return ids.combine_chunks().drop_null()


def read_item_table(source: Any, options: LogOptions | None = None, column_name: str | None = None) -> pa.Table:
    """Return a table of items: the column `item`, then the others, all as text. `column_name` is the log's for it."""
    chooser = ColumnChooser(options or LogOptions(), {"item": {"name": column_name}})
    parts: list[pa.Table] = []

    def visit(table: Table, _: float) -> None:
        real = [at for at, name in enumerate(table.names) if _is_column(table, name)]
        if chooser.options.item is not None:
            place = chooser.locate("item", table, {})
        else:
            place = (_id_columns("item", column_name, table.names if table.headed else []) or real or [0])[0]
        places = [place, *(at for at in real if at != place)]
        selected = ", ".join(f"{table.cells[at]} AS v{at}" for at in places)
        cells = database.sql(f"SELECT {selected} {table.clause(places)}")
        kinds = dict(zip(places, map(str, cells.types), strict=True))
        columns = {"item": as_id(f"v{place}", kinds.pop(place), "item", chooser.options.missing or [])}
        for at, kind in kinds.items():
            name = table.names[at].strip() if table.headed else f"column{at}"
            columns.setdefault(name, rf"nullif(trim({as_text(f'v{at}', kind)}), '\N')")
        columns |= {name: literal(value) for name, value in table.partition.items() if name not in columns}
        part = cells.project(", ".join(columns.values())).to_arrow_table().rename_columns(list(columns))
        parts.append(part.filter(part[0].is_valid()))

    with connect(describe(source)) as database:
        database.execute("SET preserve_insertion_order = true")
        visit_tables(database, source, chooser, visit, lambda *_: None)
    if not parts:
        raise NoEventsError(f"{describe(source)} has no rows. Give a table with a row for each item.")
    return pa.concat_tables(parts, promote_options="default")
