"""Opens every file or frame that a source stands for as a table in DuckDB."""

import csv
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from json import JSONDecodeError
from lzma import LZMAError
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import scipy.sparse as sp
from duckdb import DuckDBPyConnection as Database

from dist_iova.errors import DistIovaError, InputError
from dist_iova.ingest.columns import ColumnChooser, Layout, Table
from dist_iova.ingest.delimited import open_delimited, open_lists
from dist_iova.ingest.limits import MOST_ROWS, require_within
from dist_iova.ingest.listing import delta_table, ending, here, listed
from dist_iova.ingest.text import ENCODING_FIX, NoEventsError, Text, literal, open_text
from dist_iova.parallel.resources import cpus
from dist_iova.storage.remote import Remote

log = logging.getLogger(__name__)

MEMORY_LIMIT = "2GB"
_MOST_THREADS = 8  # each needs a share of that memory
_OTHER_ENDINGS = (".xlsx", ".xls", ".ods", ".tar", ".tgz", ".7z", ".avro", ".orc", ".feather", ".arrow", ".pkl")
_READ_ERRORS = duckdb.Error, pa.ArrowException, OSError, EOFError, LZMAError, csv.Error, UnicodeError, JSONDecodeError
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType
_JSON_START = r'\s*(\[\s*("|-?\d+\s*,)|(\[\s*)?\{\s*")'  # an array of ids, an array of objects, or an object
_BY_COLUMN = r'\{\s*"[^"]*":\s*\{\s*"\d+":'  # as pandas writes JSON, unless it is told otherwise
_EXACT_DECIMAL = r'([^\\]":\s*)(\d{9,}\.\d{7,})'  # in JSON, a time with more digits than a float holds


def describe(source: object) -> str:
    return str(source) if isinstance(source, str | os.PathLike | Remote) else f"The {type(source).__name__}"


@contextmanager
def connect(name: str) -> Iterator[Database]:
    """Open a database that keeps to its memory limit by spilling to disk."""
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as spill:
        settings = {"memory_limit": MEMORY_LIMIT, "temp_directory": spill, "preserve_insertion_order": "false"}
        settings["threads"] = str(min(cpus(), _MOST_THREADS))
        with duckdb.connect(config={**settings, "autoinstall_known_extensions": "false"}) as database:
            database.execute("""
                SET enable_progress_bar = true; SET enable_progress_bar_print = false; SET progress_bar_time = 0;
                SET enable_external_file_cache = false; SET arrow_large_buffer_size = true;
                SET TimeZone = 'UTC'; SET Calendar = 'gregorian'""")
            try:
                yield database
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                cause = str(error).splitlines()[0]
                raise DistIovaError(f"{name} does not fit ({cause}). Set TMPDIR to a larger disk.") from None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn a library's page of diagnosis into one message."""
    try:
        yield
    except _READ_ERRORS as error:
        if isinstance(error, duckdb.OutOfMemoryException) or "Could not write" in str(error):
            raise  # the machine's fault, which `connect` explains
        cause = re.split(r"\n\s*(?:Possible |LINE \d|The search space|file = )", str(error))[0]
        cause = re.sub(r'^[\w ]+Error: | in file ".*?",', "", cause)  # the file may be a scratch copy
        cause = "; ".join(line.strip(" .")[:200] for line in cause.splitlines() if line.strip())
        if "; give " in cause:
            fix = ""
        elif re.search("(?i)unicode|utf-8", cause):
            fix = ENCODING_FIX
        else:
            fix = "Check that it is whole and its rows are alike, or give --format or --sep."
        if "Number of Columns" in cause:
            fix += " For lines of a user and their items, give --format lists."
        raise InputError(f"{name} cannot be read: {cause}. {fix}".rstrip()) from None


def visit_tables(
    database: Database,
    source: Any,
    chooser: ColumnChooser,
    visit: Callable[[Table, float], None],
    open_lines: Callable[[Text, ColumnChooser], Table | None] = open_lists,
) -> None:
    """Call `visit` with each table of a source, and the share of the source that it stands for.

    `open_lines` opens text that is not a table, and returns None for text that is.
    """
    if not isinstance(source, str | os.PathLike | Remote):
        with _explained(describe(source)):
            return visit(_open_frame(database, source, chooser), 1)
    with delta_table(source) as delta:
        if delta is not None:
            with _explained(str(source)):
                return visit(_open_delta(database, str(source), delta), 1)
    widths: dict[int, str] = {}
    with listed(source) as files, tempfile.TemporaryDirectory(prefix="dist-iova-") as scratch:
        for entry in files:
            with here(entry) as members:
                parts = len(files) * len(members)
                harmless = [NoEventsError] if parts > 1 else []
                for name, path, partition in members:
                    with _explained(name), suppress(*harmless):
                        table = _open_file(database, Path(str(path)), name, chooser, Path(scratch, "text"), open_lines)
                        if not table.headed:
                            widths.setdefault(len(table.names), name)
                        if len(widths) > 1:  # or a data set's tables of users and titles would pass for more events
                            found = " and ".join(f"{file} has {count}" for count, file in widths.items())
                            raise InputError(f"{found} columns, and neither has a header. Give the files of one log.")
                        visit(replace(table, partition=partition), 1 / parts)
        if len(files) > 1:
            log.info("%s: read %d files.", source, len(files))
    return None


def select_cells(database: Database, table: Table, layout: Layout, required: list[str]) -> tuple[str, dict[str, str]]:
    """Return a query with a column such as `user_cell` for each role, and their types. It can be run once.

    Where items come in lists, each entry gets a row.
    """
    own = {role: column["position"] for role, column in layout.items() if column["position"] >= 0}
    if not own:
        raise InputError(f"{table.name} has only its folders' names to read. Give --item a column of the file.")
    cells = {
        role: table.cells[own[role]] if role in own else literal(table.partition[layout[role]["name"]])
        for role in layout
    }
    clause = table.clause([*own.values()])
    types = dict(zip(cells, map(str, database.sql(f"SELECT {', '.join(cells.values())} {clause}").types), strict=True))
    in_lists = types["item"].endswith("]")
    for role, kind in list(types.items()):
        if in_lists and role != "user" and kind.endswith("]"):  # an empty list is counted as a row with no id
            cells[role], kind = f"unnest(if(len({cells[role]}) > 0, {cells[role]}, [NULL]))", kind[: kind.rindex("[")]
        types[role] = kind
        if re.match(r"STRUCT|MAP|UNION|.*\]$", kind):
            if role in required:
                raise table.refusal(f"has a {kind[:60]} as its {role}", f"Give --{role} a column of single values")
            del types[role]
    return f"SELECT {', '.join(f'{cells[role]} AS {role}_cell' for role in types)} {clause}", types


def _open_file(
    database: Database,
    path: Path,
    name: str,
    chooser: ColumnChooser,
    copy: Path,
    open_lines: Callable[[Text, ColumnChooser], Table | None],
) -> Table:
    format, kind = chooser.options.format, ending(path.name)
    with path.open("rb") as file:
        start = file.read(5)
    if start and (format == "parquet" or (not format and (kind in (".parquet", ".pq") or start == b"PAR1\x15"))):
        rows = database.sql(f"SELECT num_rows FROM parquet_file_metadata({literal(path)})").fetchall()[0][0]
        require_within(rows, MOST_ROWS, "rows", name)
        read = f"FROM read_parquet({literal(path)}, hive_partitioning = false, int96_as = 'timestamp_ns')"
        schema = database.sql(f"{read} LIMIT 0").to_arrow_table().schema
        return _nested(name, schema, lambda tops: f"(SELECT {', '.join(f'#{at + 1} AS c{at}' for at in tops)} {read})")
    if not format and kind in _OTHER_ENDINGS:
        raise InputError(f"{name} is a {kind} file, which is not read. Give it as CSV, JSON lines or Parquet.")
    text = open_text(path, name, start, chooser.options.encoding, copy)
    as_json = kind in (".json", ".jsonl", ".ndjson") or re.match(_JSON_START, "".join(text.lines))
    if format in ("json", "jsonl") or (not format and as_json):
        return _open_json(database, text)
    return open_lines(text, chooser) or open_delimited(database, text, chooser)


def _nested(name: str, schema: Any, subquery: Callable[[list[int]], str], *, untyped: bool = False) -> Table:
    """Return a table whose structs' fields, in lists too, are further columns with dotted names.

    `subquery` gives the schema's fields at some positions, and names them c0, c1 and so on.
    """
    # A column is its name, its type, its SQL, the SQL that goes around that in a list, and the field that holds it.
    columns = [(field.name, field.type, f"c{top}", ("", ""), top) for top, field in enumerate(schema)]
    names, cells = [], []
    for title, kind, cell, (before, after), top in columns:  # which grows, so that no column's position changes
        if isinstance(kind, _LISTS):
            entries = f"{cell}::JSON[]" if untyped else cell
            before, after = f"{before}list_transform({entries}, lambda one: ", f"){after}"
            cell, kind = "one", kind.value_type
        fields = list(kind) if isinstance(kind, pa.StructType) else []
        for place, field in enumerate(fields, 1):
            step = f"json_extract({cell}, {_pointer(field.name)})" if untyped else f"struct_extract_at({cell}, {place})"
            columns.append((f"{title}.{field.name}", field.type, step, (before, after), top))
        names.append(f"{title} (nested)" if fields else title)
        cells.append(before + cell + after)
    return Table(name, names, cells, lambda places: f"FROM {subquery(sorted({columns[at][4] for at in places}))}")


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def _open_json(database: Database, text: Text) -> Table:
    """DuckDB finds the keys. Values stay JSON, because a type found in the first records may not hold later ones."""
    head = "".join(text.lines)
    if re.match(_BY_COLUMN, head) and "\n{" not in head:
        columns = json.loads(text.path.read_text(encoding="utf-8"))
        table = pa.table({key: pa.array(map(json.dumps, cells.values()), pa.json_()) for key, cells in columns.items()})
        return _open_arrow(database, text.name, table.schema, table.select)
    form = "array" if head.lstrip().startswith("[") else "unstructured"
    file = f"{literal(text.path)}, format = '{form}', compression = 'uncompressed', hive_partitioning = false"
    if re.fullmatch(r"\s*\[\s*\]\s*", head):
        raise NoEventsError(f"{text.name} has no events. Give a log with a row for each event.")
    sample = f"FROM read_json({file}, records = false, map_inference_threshold = -1, field_appearance_threshold = 0)"
    kind = database.sql(f"{sample} LIMIT 0").to_arrow_table().schema[0].type
    if not isinstance(kind, pa.StructType):
        return Table(text.name, ["value"], ["json"], lambda _: f"FROM read_json_objects({file})")
    record = "json"
    if re.search(_EXACT_DECIMAL, head):
        record = rf"""regexp_replace(json, '{_EXACT_DECIMAL}', '\1"\2"', 'g')"""

    def subquery(tops: list[int]) -> str:
        found = f"json_extract({record}, [{', '.join(_pointer(kind[top].name) for top in tops)}])"
        cells = ", ".join(f"found[{place}] AS c{top}" for place, top in enumerate(tops, 1))
        return f"(SELECT {cells} FROM (SELECT {found} AS found FROM read_json_objects({file})))"

    return _nested(text.name, kind, subquery, untyped=True)


def _open_arrow(database: Database, name: str, schema: pa.Schema, take: Callable[[list[int]], Any]) -> Table:
    """`take` gives the columns at some positions. The others are never converted, so their types do not matter."""

    def subquery(tops: list[int]) -> str:
        rows = pa.RecordBatchReader.from_stream(take(tops))
        wide = [field.with_type(pa.float32()) if field.type == pa.float16() else field for field in rows.schema]
        database.register("given", rows.cast(pa.schema(wide)))  # DuckDB has no float16
        return f"given AS given({', '.join(f'c{top}' for top in tops)})"

    return _nested(name, schema, subquery)


def _open_delta(database: Database, name: str, delta: Any) -> Table:
    schema = pa.schema(delta.schema().to_arrow())
    return _open_arrow(database, name, schema, lambda tops: delta.scan([schema.names[at] for at in tops]))


def _open_frame(database: Database, given: Any, chooser: ColumnChooser) -> Table:
    name, polars, pandas = describe(given), sys.modules.get("polars"), sys.modules.get("pandas")
    if pandas and isinstance(given, pandas.DataFrame):
        schema = pa.schema([(str(title), _from_pandas(column.iloc[:1000]).type) for title, column in given.items()])
        return _open_arrow(
            database, name, schema, lambda tops: pa.table({str(at): _from_pandas(given.iloc[:, at]) for at in tops})
        )
    if polars and isinstance(given, polars.DataFrame | polars.LazyFrame):  # Arrow lacks three of its types
        wide = dict.fromkeys((polars.Int128, polars.UInt128), polars.String)
        given = given.lazy().drop(polars.selectors.object()).cast(wide).collect()
    elif sp.issparse(given):
        entries = given.tocoo()
        given = pa.table({"user": entries.row, "item": entries.col, "rating": entries.data}).filter(entries.data != 0)
        if "rating" not in chooser.required and ((entries.data == 0) | (entries.data == 1)).all():
            given = given.drop_columns("rating")  # ones mark events
    try:
        table = pa.table(pa.RecordBatchReader.from_stream(given))
    except (pa.ArrowException, TypeError):
        raise InputError(f"{name} is not a log. Give a path, a data frame, an Arrow table or a scipy matrix.") from None
    return _open_arrow(database, name, table.schema, table.select)


def _from_pandas(column: Any) -> pa.Array:
    try:
        return pa.array(column)
    except (pa.ArrowException, OverflowError):  # numbers and text in one column, as pandas' CSV reader can leave them
        return pa.array(column.astype("string"))
