"""Reads logs into a binary matrix and its id maps. DuckDB does the work on text, and spills to disk when it must."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from dist_iova.data.columns import ColumnChooser, Layout
from dist_iova.data.sources import Source, describe, explained, open_source
from dist_iova.errors import InputError

MEMORY_LIMIT = "2GB"
_SIGNED = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}


@dataclass(frozen=True)
class Log:
    """Ids are in order of length, then text, so the order of the rows and the type of the file change nothing."""

    matrix: sp.csr_array  # of ratings if there are any, and else boolean
    user_ids: pa.Array
    item_ids: pa.Array
    dropped: dict[str, int]  # rows, by cause
    layout: Layout  # of the first source


def read_log(sources: Any, chooser: ColumnChooser) -> Log:
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not sources:
        raise InputError("No log was given. Give at least one file or table.")
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as spill:
        settings = {"memory_limit": MEMORY_LIMIT, "temp_directory": spill, "preserve_insertion_order": "false"}
        with duckdb.connect(config={**settings, "autoinstall_known_extensions": "false"}) as database:
            database.execute("SET enable_progress_bar = false")
            database.execute("CREATE TABLE events (user VARCHAR, item VARCHAR, liked BOOLEAN, rating FLOAT)")
            opened, id_types = [], []
            for given in sources:
                with explained(describe(given)):
                    opened.append(open_source(database, given, chooser, Path(spill)))
                    id_types.append(_load(database, opened[-1], describe(given), chooser))
            log = _index(database, opened[0].layout, *zip(*id_types, strict=True))
            if chooser.options.trim is None and not all(source.exact for source in opened):
                _refuse_stray_spaces(database, ", ".join(map(describe, sources)))
            return log


def _refuse_stray_spaces(database: duckdb.DuckDBPyConnection, name: str) -> None:
    for role in ("user", "item"):
        twins = f"SELECT a.id, b.id FROM {role}s a JOIN {role}s b ON trim(a.id) = b.id WHERE a.id != trim(a.id) LIMIT 1"
        for spaced, bare in database.execute(twins).fetchall():
            raise InputError(
                f"{name} has the {role}s {spaced!r} and {bare!r}, which differ only by spaces. "
                "Give --trim if they are the same, or --no-trim if they are not."
            )


def _load(database: duckdb.DuckDBPyConnection, source: Source, name: str, chooser: ColumnChooser) -> tuple[str, str]:
    """Add a source's rows to `events`, and return the types of its user and item columns."""
    types = {row[0]: row[1] for row in database.execute(f"DESCRIBE {source.query}", source.parameters).fetchall()}
    user, item = (_id(role, types[f"{role}_cell"]) for role in ("user", "item"))
    min_rating, liked, rating = chooser.options.min_rating, "true", "NULL"
    if "rating_cell" in types:
        rating = _rating(types["rating_cell"], asked="rating" in chooser.roles)
    if min_rating is not None:
        # A float32 3.6 is below the float64 3.6.
        precision = "FLOAT" if types["rating_cell"] == "FLOAT" else "DOUBLE"
        liked = f"rating >= '{min_rating!r}'::{precision}"
    cells = f"SELECT {user} AS user, {item} AS item, {rating} AS rating FROM ({source.query})"
    kept_rating = "CASE WHEN isfinite(try_cast(rating AS FLOAT)) THEN rating END"
    query = f"INSERT INTO events SELECT cells.user, item, {liked}, {kept_rating} FROM ({cells}) AS cells"
    if database.execute(query, source.parameters).fetchall() == [(0,)]:
        raise InputError(f"{name} has no events. Give a log with a row for each event.")
    return types["user_cell"], types["item_cell"]


def _id(role: str, kind: str) -> str:
    cell, limit = f"{role}_cell", _EXACT_BELOW.get(kind)
    if not limit:
        return f"nullif({cell}::VARCHAR, '')"
    # pandas turns whole numbers with gaps into floats.
    refusal = f"error('it has the floating-point {role} id ' || {cell} || '; give ids as integers or text')"
    return f"""CASE WHEN {cell} IS NULL OR isnan({cell}) THEN NULL
                    WHEN {cell} = floor({cell}) AND abs({cell}) < {limit} THEN {cell}::BIGINT::VARCHAR
                    ELSE {refusal} END"""


def _rating(kind: str, *, asked: bool) -> str:
    """The rating as a number, or NULL where there is none. A column that nobody asked for is never refused."""
    cell = "rating_cell"
    if kind != "VARCHAR":
        return f"nullif({'cast' if asked else 'try_cast'}({cell} AS DOUBLE), 'NaN')"
    refusal = f"error('it has the rating \"' || {cell} || '\", which is not a number; give a number or --rating')"
    # One or two digits after a comma can only be decimals. Three could be thousands, and are refused.
    return rf"""nullif(coalesce(
        try_cast({cell} AS DOUBLE),
        CASE WHEN {cell} IS NULL OR upper(trim({cell})) IN ('', 'NA', 'N/A', '#N/A', 'NULL', 'NONE', '\N') THEN NULL
             WHEN regexp_full_match({cell}, '\s*-?\d+,\d\d?\s*') THEN replace({cell}, ',', '.')::DOUBLE
             ELSE {refusal if asked else "NULL"} END), 'NaN')"""


def _arrow_type(types: Sequence[str]) -> pa.DataType:
    if set(types) <= _SIGNED | _EXACT_BELOW.keys():
        return pa.int64()
    return pa.uint64() if set(types) == {"UBIGINT"} else pa.large_string()


def _index(
    database: duckdb.DuckDBPyConnection, layout: Layout, user_types: Sequence[str], item_types: Sequence[str]
) -> Log:
    cause = """CASE WHEN user IS NULL OR item IS NULL THEN 'no_id' WHEN liked IS NULL THEN 'no_rating'
                    WHEN NOT liked THEN 'below_min_rating' ELSE 'kept' END"""
    counts = dict(database.execute(f"SELECT {cause}, count(*) FROM events GROUP BY ALL").fetchall())
    database.execute("SET arrow_large_buffer_size = true")
    ids = []
    for role, types in (("user", user_types), ("item", item_types)):
        database.execute(f"""
            CREATE TABLE {role}s AS SELECT id, (row_number() OVER (ORDER BY strlen(id), id) - 1)::INTEGER AS code
            FROM (SELECT DISTINCT events.{role} AS id FROM events WHERE events.{role} IS NOT NULL)""")
        column = database.sql(f"SELECT id FROM {role}s ORDER BY code").to_arrow_table()["id"]
        ids.append(column.combine_chunks().cast(_arrow_type(types)))

    rated = database.execute("SELECT count(rating) FROM events WHERE liked").fetchall()[0][0]
    pairs, done = np.empty((2, counts.get("kept", 0)), np.int32), 0
    values = np.ones(pairs.shape[1], np.float32 if rated else bool)
    coded = database.sql("""
        SELECT users.code, items.code, rating
        FROM events JOIN users ON events.user = users.id JOIN items ON item = items.id WHERE liked""")
    for chunk in coded.to_arrow_reader():
        pairs[:, done : done + len(chunk)] = [column.to_numpy() for column in chunk.columns[:2]]
        if rated:
            values[done : done + len(chunk)] = chunk.columns[2].to_numpy(zero_copy_only=False)
        done += len(chunk)
    matrix = sp.csr_array((values, (pairs[0], pairs[1])), shape=(len(ids[0]), len(ids[1])))
    if rated and matrix.nnz < done:  # scipy has added up the repeats; the greatest should stand
        places = sp.csr_array((np.arange(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)[pairs[0], pairs[1]]
        matrix.data[:] = np.nan
        np.fmax.at(matrix.data, places, values)
    dropped = {name: counts.get(name, 0) for name in ("no_id", "no_rating", "below_min_rating")}
    return Log(matrix, ids[0], ids[1], {**dropped, "duplicate": done - matrix.nnz}, layout)
