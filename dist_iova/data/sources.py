"""Opens a file or an in-memory table as something that DuckDB can select from."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import scipy.sparse as sp

from dist_iova.data.columns import LogOptions, is_header
from dist_iova.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Source:
    clause: str  # what follows FROM. Users' text reaches it only as `parameters`
    parameters: dict[str, Any]
    names: list[str]  # the first row's values, when there is no header
    types: list[str]
    headed: bool = True
    padded: set[int] = field(default_factory=set)  # text columns with a space after every separator


def describe(source: object) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn DuckDB's page of diagnosis into one message."""
    try:
        yield
    except (
        duckdb.IOException,
        duckdb.InvalidInputException,
        duckdb.ConversionException,
        duckdb.BinderException,
    ) as error:
        cause = re.split(r"\n\s*(?:Possible |LINE \d|The search space|file = )", str(error))[0].partition("Error: ")[2]
        cause = "; ".join(line.strip(" .")[:200] for line in cause.splitlines() if line.strip())
        if re.search("unicode|encod", cause, re.IGNORECASE):
            fix = "Give its --encoding (utf-8, utf-16 or latin-1), or save it as UTF-8."
        else:
            fix = "Check that the file is whole and its rows are alike, or give --format or --sep."
        raise InputError(f"{name} cannot be read: {cause}. {fix}") from None


def open_source(database: duckdb.DuckDBPyConnection, source: Any, options: LogOptions) -> Source:
    if not isinstance(source, str | os.PathLike):
        return _open_table(database, source)
    path = Path(source)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a CSV, TSV or Parquet log.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Give a log with a row for each event.")
    pattern = glob.escape(str(path.resolve()))
    if options.format == "parquet" or (options.format is None and path.suffix.lower() in (".parquet", ".pq")):
        return _typed(database, "read_parquet($path, hive_partitioning = false)", {"path": pattern})
    return _open_text(database, path, pattern, options)


def _typed(database: duckdb.DuckDBPyConnection, clause: str, parameters: dict[str, Any]) -> Source:
    columns = database.execute(f"DESCRIBE FROM {clause}", parameters).fetchall()
    return Source(clause, parameters, [column[0] for column in columns], [column[1] for column in columns])


def _open_table(database: duckdb.DuckDBPyConnection, table: Any) -> Source:
    if sp.issparse(table):
        entries = table.tocoo()
        stored = entries.data != 0
        table = pa.table({"user": entries.row[stored], "item": entries.col[stored], "rating": entries.data[stored]})
    elif not hasattr(table, "__arrow_c_stream__"):
        raise InputError(
            f"{describe(table)} is not a log. Give a path, a data frame, an Arrow table or a scipy matrix."
        )
    database.register("given", table)
    return _typed(database, "given", {})


def _open_text(database: duckdb.DuckDBPyConnection, path: Path, pattern: str, options: LogOptions) -> Source:
    settings: dict[str, Any] = {"encoding": options.encoding, "header": False, "quote": '"', "comment": ""}
    if options.sep or options.format == "tsv":
        settings["sep"] = (options.sep or "\t").replace("\\t", "\t")

    def call(function: str, **more: Any) -> tuple[str, dict[str, Any]]:
        arguments = settings | more
        return f"{function}($path, {', '.join(f'{name} = ${name}' for name in arguments)})", {
            "path": pattern,
            **arguments,
        }

    # The dialect is found leniently; the file is then read strictly, so that a bad row is named and never skipped.
    clause, parameters = call("sniff_csv", ignore_errors=True)
    dialect = database.execute(f"SELECT Delimiter, Escape, SkipRows, len(Columns) FROM {clause}", parameters).fetchall()
    sep, escape, title_rows, width = dialect[0]
    columns = {f"column{place}": "VARCHAR" for place in range(width)}
    settings |= {"sep": sep, "escape": "\\" if escape == "\\" else '"', "columns": columns}
    settings |= {"auto_detect": False, "hive_partitioning": False}

    clause, parameters = call("read_csv", skip=title_rows)
    sample = database.execute(f"FROM {clause} LIMIT {_SAMPLE_ROWS}", parameters).fetchall()
    rows = [[cell or "" for cell in row] for row in sample]
    if not rows:
        raise InputError(f"{path} has no rows. Give a log with a row for each event.")
    headed = is_header(rows, options) if options.header is None else options.header
    if headed and title_rows:
        log.info("%s: passed over %d line(s) above the header.", path, title_rows)
    padded = {
        place for place in range(1, width) if all(row[place].startswith(" ") for row in rows[headed:] if row[place])
    }
    clause, parameters = call("read_csv", skip=title_rows if headed else 0, header=headed)
    return Source(clause, parameters, rows[0], list(columns.values()), headed, padded)
