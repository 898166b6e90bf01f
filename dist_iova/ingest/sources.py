"""Opens a file or an in-memory table as a DuckDB query for its chosen columns."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Source, own_places
from dist_iova.ingest.delimited import open_delimited
from dist_iova.ingest.item_lists import holds_lists, open_lists
from dist_iova.ingest.json_lines import holds_json, open_json
from dist_iova.ingest.limits import MOST_ROWS, require_within
from dist_iova.ingest.listing import LogFile
from dist_iova.ingest.text import NoEventsError, ending, only, open_text
from dist_iova.storage.remote import Remote

_OTHER_ENDINGS = (".xlsx", ".xls", ".ods", ".tar", ".tgz", ".7z", ".avro", ".orc", ".feather", ".arrow", ".pkl")
_BAD_INPUT = (
    duckdb.IOException,
    duckdb.InvalidInputException,
    duckdb.ConversionException,
    duckdb.BinderException,
    duckdb.NotImplementedException,
)


def is_address(source: object) -> bool:
    return isinstance(source, str | os.PathLike | Remote)


def describe(source: object) -> str:
    return str(source) if is_address(source) else f"The {type(source).__name__}"


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn DuckDB's page of diagnosis into one message."""
    try:
        yield
    except _BAD_INPUT as error:
        cause = re.split(r"\n\s*(?:Possible |LINE \d|The search space|file = )", str(error))[0].partition("Error: ")[2]
        cause = re.sub(r' in file ".*?",', "", cause)  # which may be a scratch copy
        cause = "; ".join(line.strip(" .")[:200] for line in cause.splitlines() if line.strip())
        fix = " Check that it is whole and its rows are alike, or give --format or --sep."
        if "; give " in cause:
            fix = ""
        elif "Expected Number of Columns" in cause:
            fix += " For lines of a user and their items, give --format lists."
        raise InputError(f"{name} cannot be read: {cause}.{fix}") from None


def open_file(database: duckdb.DuckDBPyConnection, file: LogFile, chooser: ColumnChooser, scratch: Path) -> Source:
    """`file` is on this machine."""
    source = _open_format(
        database, Path(str(file.path)), file.name, replace(chooser, partition=(*file.partition,)), scratch
    )
    outer = {role: source.layout[role]["name"] for role in source.layout.keys() - own_places(source.layout).keys()}
    cells = "".join(f", $folder_{role}::VARCHAR AS {role}_cell" for role in outer)
    values = {f"folder_{role}": file.partition[name] for role, name in outer.items()}
    return source._replace(query=f"SELECT *{cells} FROM ({source.query})", parameters=source.parameters | values)


def _open_format(
    database: duckdb.DuckDBPyConnection, path: Path, name: str, chooser: ColumnChooser, scratch: Path
) -> Source:
    format, kind = chooser.options.format, ending(path.name)
    try:
        with path.open("rb") as file:
            start = file.read(5)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    if not start:
        raise NoEventsError(f"{name} is empty. Give a log with a row for each event.")
    if format == "parquet" or (format is None and (kind in (".parquet", ".pq") or start == b"PAR1\x15")):
        return _open_parquet(database, path, name, chooser)
    if format is None and kind in _OTHER_ENDINGS:
        raise InputError(f"{name} is a {kind} file, which is not read. Give it as CSV, JSON lines or Parquet.")
    text = open_text(path, name, chooser.options.encoding, scratch / "text-copy")
    if format in ("json", "jsonl") or (format is None and holds_json(text, kind)):
        return open_json(database, text, name, chooser)
    if format == "lists" or (format is None and holds_lists(text, name, chooser)):
        return open_lists(text, name, chooser)
    return open_delimited(text, name, chooser)


def _open_parquet(database: duckdb.DuckDBPyConnection, path: Path, name: str, chooser: ColumnChooser) -> Source:
    parameters = {"path": only(path)}
    clause = "FROM read_parquet($path, hive_partitioning = false, int96_as = 'timestamp_ns')"
    rows = database.execute("SELECT num_rows FROM parquet_file_metadata($path)", parameters).fetchall()[0][0]
    require_within(rows, MOST_ROWS, "rows", name)
    names, routes = _columns(column[:2] for column in database.execute(f"{clause} LIMIT 0", parameters).description)
    layout, cells = chooser.choose(names, True, name), []
    for role, place in own_places(layout).items():
        column, *fields = (step + 1 for step in routes[place])
        cells.append(f"{reduce('struct_extract_at({}, {})'.format, fields, f'#{column}')} AS {role}_cell")
    return Source(f"SELECT {', '.join(cells)} {clause}", parameters, layout)


def _columns(top: Iterable[tuple[str, Any]]) -> tuple[list[str], list[list[int]]]:
    """Their names, and the positions that lead to each. Nested fields come last, so no column's position changes."""
    names, routes = [], []
    waiting = [(name, kind, [place]) for place, (name, kind) in enumerate(top)]
    for name, kind, route in waiting:
        fields = _fields(kind)
        waiting += [(f"{name}.{key}", inner, [*route, place]) for place, (key, inner) in enumerate(fields)]
        names.append(f"{name} (nested)" if fields else name)
        routes.append(route)
    return names, routes


def _fields(kind: Any) -> list[tuple[str, Any]]:
    """Of an Arrow type or a DuckDB type."""
    if isinstance(kind, pa.DataType | pa.Schema):
        return [(field.name, field.type) for field in kind] if isinstance(kind, pa.StructType | pa.Schema) else []
    return list(kind.children) if kind.id == "struct" else []


def open_table(database: duckdb.DuckDBPyConnection, given: Any, chooser: ColumnChooser) -> Source:
    if "polars" in sys.modules and isinstance(given, sys.modules["polars"].LazyFrame):
        given = given.collect()
    table, from_pandas = given, "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)
    if sp.issparse(given):
        entries = given.tocoo()
        stored = entries.data != 0
        table = pa.table({"user": entries.row[stored], "item": entries.col[stored], "rating": entries.data[stored]})
        if "rating" not in chooser.roles and (entries.data[stored] == 1).all():
            table = table.drop_columns("rating")  # ones mark events
    elif not from_pandas:
        table = _as_arrow(given)
    names, routes = (list(map(str, table.columns)), []) if from_pandas else _columns(_fields(table.schema))
    layout, cells = chooser.choose(names, True, describe(given)), {}
    for role, place in own_places(layout).items():
        if from_pandas:
            cells[f"{role}_cell"] = _from_pandas(table.iloc[:, place])
        else:
            cells[f"{role}_cell"] = reduce(pc.struct_field, routes[place][1:], table[routes[place][0]])
    database.register("given", pa.table(cells))
    return Source("FROM given", {}, layout)


def _as_arrow(given: Any) -> pa.Table:
    fix = "Give a path, a data frame, an Arrow table or a scipy matrix."
    if not hasattr(given, "__arrow_c_stream__"):
        raise InputError(f"{describe(given)} is not a log. {fix}")
    try:
        return pa.table(given)
    except pa.ArrowException as error:  # a single column, or a type that Arrow lacks
        raise InputError(f"{describe(given)} is not a log that Arrow can read ({error}). {fix}") from None


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column)
    except (pa.ArrowException, OverflowError):  # numbers and text in one column, as pandas' CSV reader can leave them
        return pa.array(column.astype("string"))
