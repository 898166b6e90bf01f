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

from dist_iova.data.columns import LogOptions, locate
from dist_iova.data.sources import Source, describe, explained, open_source
from dist_iova.errors import InputError

MEMORY_LIMIT = "2GB"
_SIGNED = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}


@dataclass(frozen=True)
class Log:
    """Ids are in order of length, then text, so the order of the rows and the type of the file change nothing."""

    matrix: sp.csr_array
    user_ids: pa.Array
    item_ids: pa.Array
    dropped: dict[str, int]  # rows, by cause


def read_log(sources: Any, options: LogOptions, min_rating: float | None = None, like: LogOptions | None = None) -> Log:
    """`like` gives the user and item columns for a source where `options` and the header do not."""
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not sources:
        raise InputError("No log was given. Give at least one file or table.")
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as spill:
        settings = {"memory_limit": MEMORY_LIMIT, "temp_directory": spill, "preserve_insertion_order": "false"}
        with duckdb.connect(config={**settings, "autoinstall_known_extensions": "false"}) as database:
            database.execute("SET enable_progress_bar = false")
            database.execute("CREATE TABLE events (user VARCHAR, item VARCHAR, liked BOOLEAN)")
            id_types, unquoted = [], False
            for given in sources:
                with explained(describe(given)):
                    source = open_source(database, given, options, Path(spill))
                    id_types.append(_load(database, source, describe(given), options, like or LogOptions(), min_rating))
                unquoted |= source.unquoted
            log = _index(database, *zip(*id_types, strict=True))
            if unquoted and options.trim is None:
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


def _load(
    database: duckdb.DuckDBPyConnection,
    source: Source,
    name: str,
    options: LogOptions,
    like: LogOptions,
    min_rating: float | None,
) -> tuple[str, str]:
    """Add a source's rows to `events`, and return the types of its user and item columns."""

    def place(role: str) -> int:
        return locate(role, getattr(options, role), getattr(like, role), source.names, source.headed, name)

    places = {role: place(role) for role in ("user", "item")}
    if min_rating is not None or options.rating is not None:
        places["rating"] = place("rating")
    if len(set(places.values())) < len(places):
        chosen = ", ".join(f"--{role} is column {column}" for role, column in places.items())
        raise InputError(f"{name}: {chosen}. Give each a column of its own.")

    liked = "true" if min_rating is None else f"{_rating(source, places['rating'])} >= {float(min_rating)!r}"
    user, item = (_id(source, places[role], bool(options.trim)) for role in ("user", "item"))
    query = f"INSERT INTO events SELECT {user}, {item}, {liked} FROM "
    if database.execute(query + source.clause, source.parameters).fetchall() == [(0,)]:
        raise InputError(f"{name} has no events. Give a log with a row for each event.")
    return source.types[places["user"]], source.types[places["item"]]


def _id(source: Source, place: int, trim: bool) -> str:
    cell, limit = f"#{place + 1}", _EXACT_BELOW.get(source.types[place])
    if limit:  # as pandas makes of whole numbers with gaps
        refusal = f"error('column {place} holds the floating-point id ' || {cell} || '; give ids as integers or text')"
        exact = f"{cell} = floor({cell}) AND abs({cell}) < {limit}"
        missing = f"{cell} IS NULL OR isnan({cell})"
        return f"CASE WHEN {missing} THEN NULL WHEN {exact} THEN {cell}::BIGINT::VARCHAR ELSE {refusal} END"
    text = f"trim({cell}::VARCHAR)" if trim or place in source.trimmed else f"{cell}::VARCHAR"
    return f"nullif({text}, '')"


def _rating(source: Source, place: int) -> str:
    """The rating as a number, or NULL where there is none."""
    cell = f"#{place + 1}"
    if source.types[place] != "VARCHAR":
        return f"nullif({cell}::DOUBLE, 'NaN')"
    fix = "give a number, or another --rating"
    refusal = f"error('column {place} holds the rating \"' || {cell} || '\", which is not a number; {fix}')"
    # One or two digits after a comma can only be decimals. Three could be thousands, and are refused.
    return rf"""nullif(coalesce(
        try_cast({cell} AS DOUBLE),
        CASE WHEN {cell} IS NULL OR upper(trim({cell})) IN ('', 'NA', 'N/A', '#N/A', 'NULL', 'NONE', '\N') THEN NULL
             WHEN regexp_full_match({cell}, '\s*-?\d+,\d\d?\s*') THEN replace({cell}, ',', '.')::DOUBLE
             ELSE {refusal} END), 'NaN')"""


def _arrow_type(types: Sequence[str]) -> pa.DataType:
    if set(types) <= _SIGNED | _EXACT_BELOW.keys():
        return pa.int64()
    return pa.uint64() if set(types) == {"UBIGINT"} else pa.large_string()


def _index(database: duckdb.DuckDBPyConnection, user_types: Sequence[str], item_types: Sequence[str]) -> Log:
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

    pairs, done = np.empty((2, counts.get("kept", 0)), np.int32), 0
    coded = database.sql("""
        SELECT users.code, items.code FROM events JOIN users ON events.user = users.id JOIN items ON item = items.id
        WHERE liked""")
    for chunk in coded.to_arrow_reader():
        pairs[:, done : done + len(chunk)] = [column.to_numpy() for column in chunk.columns]
        done += len(chunk)
    matrix = sp.csr_array((np.ones(done, bool), (pairs[0], pairs[1])), shape=(len(ids[0]), len(ids[1])))
    dropped = {name: counts.get(name, 0) for name in ("no_id", "no_rating", "below_min_rating")}
    return Log(matrix, ids[0], ids[1], {**dropped, "duplicate": done - matrix.nnz})
