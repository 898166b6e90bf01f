"""Opens a file or an in-memory table as a DuckDB query for `user_cell`, `item_cell` and, if needed, `rating_cell`."""

import glob
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import scipy.sparse as sp

from dist_iova.data.columns import ColumnChooser, Layout
from dist_iova.data.delimited import open_delimited
from dist_iova.errors import InputError

_TEXT_COPY = "text-copy.csv"
_BAD_INPUT = (
    duckdb.IOException,
    duckdb.InvalidInputException,
    duckdb.ConversionException,
    duckdb.BinderException,
    duckdb.NotImplementedException,
)


class Source(NamedTuple):
    query: str  # users' text reaches it only as `parameters`
    parameters: dict[str, Any]
    layout: Layout
    exact: bool = True  # false for unquoted text, where a space around an id may be an accident


def describe(source: object) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn DuckDB's page of diagnosis into one message."""
    try:
        yield
    except _BAD_INPUT as error:
        cause = re.split(r"\n\s*(?:Possible |LINE \d|The search space|file = )", str(error))[0].partition("Error: ")[2]
        cause = "; ".join(line.strip(" .")[:200] for line in cause.splitlines() if line.strip())
        fix = "" if "; give " in cause else " Check that it is whole and its rows are alike, or give --format or --sep."
        raise InputError(f"{name} cannot be read: {cause}.{fix}") from None


def open_source(database: duckdb.DuckDBPyConnection, source: Any, chooser: ColumnChooser, scratch: Path) -> Source:
    if not isinstance(source, str | os.PathLike):
        return _open_table(database, source, chooser)
    path, format = Path(source).expanduser(), chooser.options.format
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a CSV, TSV or Parquet log.")
    if format == "parquet" or (format is None and path.suffix.lower() in (".parquet", ".pq")):
        return _open_parquet(database, path, chooser)
    return Source(*open_delimited(path, scratch / _TEXT_COPY, chooser))


def _open_parquet(database: duckdb.DuckDBPyConnection, path: Path, chooser: ColumnChooser) -> Source:
    clause, parameters = (
        "FROM read_parquet($path, hive_partitioning = false)",
        {"path": glob.escape(str(path.resolve()))},
    )
    names = [column[0] for column in database.execute(f"DESCRIBE {clause}", parameters).fetchall()]
    layout = chooser.choose(names, True, str(path))
    cells = ", ".join(f"#{column['position'] + 1} AS {role}_cell" for role, column in layout.items())
    return Source(f"SELECT {cells} {clause}", parameters, layout)


def _open_table(database: duckdb.DuckDBPyConnection, given: Any, chooser: ColumnChooser) -> Source:
    table, from_pandas = given, "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)
    if sp.issparse(given):
        entries = given.tocoo()
        stored = entries.data != 0
        table = pa.table({"user": entries.row[stored], "item": entries.col[stored], "rating": entries.data[stored]})
        if "rating" not in chooser.roles and (entries.data[stored] == 1).all():
            table = table.drop_columns("rating")  # ones mark events
    elif not from_pandas:
        if not hasattr(given, "__arrow_c_stream__"):
            raise InputError(
                f"{describe(given)} is not a log. Give a path, a data frame, an Arrow table or a scipy matrix."
            )
        table = pa.table(given)
    layout = chooser.choose(list(map(str, table.columns if from_pandas else table.column_names)), True, describe(given))
    places = {f"{role}_cell": column["position"] for role, column in layout.items()}
    cells = {
        name: _from_pandas(table.iloc[:, place]) if from_pandas else table[place] for name, place in places.items()
    }
    database.register("given", pa.table(cells))
    return Source("FROM given", {}, layout)


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column)
    except (pa.ArrowException, OverflowError):  # numbers and text in one column, as pandas' CSV reader can leave them
        return pa.array(column.astype("string"))
