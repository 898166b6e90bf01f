"""Opens a file or an in-memory table as something that DuckDB can select from."""

import glob
import io
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import scipy.sparse as sp

from dist_iova.data.columns import LogOptions, is_header
from dist_iova.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 200
_TEXT_COPY = "text-copy.csv"


@dataclass(frozen=True)
class Source:
    clause: str  # what follows FROM. Users' text reaches it only as `parameters`
    parameters: dict[str, Any]
    names: list[str]  # the first row's values, when there is no header
    types: list[str]
    headed: bool = True
    trimmed: set[int] = field(default_factory=set)  # columns with a space after every separator
    unquoted: bool = False  # text in which a space around an id may be an accident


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
        cause = re.sub(rf'\S*{_TEXT_COPY}"?', "the file", cause)
        fix = "" if "; give " in cause else " Check that it is whole and its rows are alike, or give --format or --sep."
        raise InputError(f"{name} cannot be read: {cause}.{fix}") from None


def open_source(database: duckdb.DuckDBPyConnection, source: Any, options: LogOptions, scratch: Path) -> Source:
    if not isinstance(source, str | os.PathLike):
        return _open_table(database, source)
    path = Path(source)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a CSV, TSV or Parquet log.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Give a log with a row for each event.")
    if options.format == "parquet" or (options.format is None and path.suffix.lower() in (".parquet", ".pq")):
        return _typed(
            database, "read_parquet($path, hive_partitioning = false)", {"path": glob.escape(str(path.resolve()))}
        )
    return _open_text(database, path, scratch / _TEXT_COPY, options)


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


def _copy_as_utf8(path: Path, copy: Path, encoding: str) -> None:
    """Unpacked, with one kind of line ending and no lines of spaces: all that DuckDB's strict reader will take."""
    try:
        with (
            io.TextIOWrapper(pa.input_stream(path), encoding) as text,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            while lines := text.read(1 << 22) + text.readline():
                out.write(re.sub(r"\n +(?=\n|$)", "\n", lines))
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Give its --encoding, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. Check that the file is whole.") from None


def _open_text(database: duckdb.DuckDBPyConnection, path: Path, copy: Path, options: LogOptions) -> Source:
    _copy_as_utf8(path, copy, options.encoding)
    settings: dict[str, Any] = {"header": False, "quote": '"', "comment": ""}
    if options.sep or options.format == "tsv":
        settings["sep"] = (options.sep or "\t").replace("\\t", "\t")

    def call(function: str, **more: Any) -> tuple[str, dict[str, Any]]:
        arguments = settings | more
        named = ", ".join(f"{name} = ${name}" for name in arguments)
        return f"{function}($path, {named})", {"path": glob.escape(str(copy)), **arguments}

    def sniff(**more: Any) -> tuple[str, str, int, int]:
        clause, parameters = call("sniff_csv", **more)
        return database.execute(
            f"SELECT Delimiter, Escape, SkipRows, len(Columns) FROM {clause}", parameters
        ).fetchall()[0]

    try:
        dialect = sniff()
    except duckdb.InvalidInputException:
        dialect = "", "", 0, 0
    # A bad row hides the dialect. Find it leniently, so that the strict reading below names that row.
    sep, escape, title_lines, width = dialect if dialect[3] > 1 else sniff(ignore_errors=True)
    columns = {f"column{place}": "VARCHAR" for place in range(width)}
    settings |= {"sep": sep, "escape": "\\" if escape == "\\" else '"', "columns": columns}
    settings |= {"auto_detect": False, "hive_partitioning": False}
    with copy.open(encoding="utf-8") as text:
        lines = list(islice(text, _SAMPLE_ROWS))
    # A spreadsheet pads its title lines with separators.
    filled = (sum(bool(cell.strip('" \n')) for cell in line.split(sep)) for line in lines)
    title_lines = max(title_lines, next((number for number, cells in enumerate(filled) if cells > 1), 0))

    # Read in parallel, LIMIT could take its rows from anywhere in the file.
    clause, parameters = call("read_csv", skip=title_lines, parallel=False)
    sample = database.execute(f"FROM {clause} LIMIT {_SAMPLE_ROWS}", parameters).fetchall()
    rows = [[cell or "" for cell in row] for row in sample]
    if not rows:
        raise InputError(f"{path} has no rows. Give a log with a row for each event.")
    headed = is_header(rows, options) if options.header is None else options.header
    if headed and title_lines:
        log.info("%s: passed over %d line(s) above the header.", path, title_lines)
    trimmed = {
        place
        for place in range(width)
        if options.trim is None and place and all(row[place].startswith(" ") for row in rows[headed:] if row[place])
    }
    clause, parameters = call("read_csv", skip=title_lines if headed else 0, header=headed)
    return Source(clause, parameters, rows[0], list(columns.values()), headed, trimmed, unquoted='"' not in lines[-1])
