"""Opens JSON lines, or one JSON array of objects. A nested key is a column with a dotted name, such as `user.id`."""

import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Source, own_places
from dist_iova.ingest.text import NoEventsError, Text
from dist_iova.ingest.values import whole_float

_SAMPLE_RECORDS = 2000
_RECORDS = "FROM read_json_objects($path, format = $form, compression = 'uncompressed', hive_partitioning = false)"


def holds_json(text: Text, ending: str) -> bool:
    return ending in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', "".join(text.lines[:5])))


def open_json(database: duckdb.DuckDBPyConnection, text: Text, name: str, chooser: ColumnChooser) -> Source:
    in_array = re.match(r"\s*\[\s*[{\]]", "".join(text.lines))
    parameters: dict[str, Any] = {"path": text.pattern, "form": "array" if in_array else "unstructured"}
    sample = database.execute(f"SELECT json(json) {_RECORDS} LIMIT {_SAMPLE_RECORDS}", parameters).fetchall()
    if not sample:
        raise NoEventsError(f"{name} has no events. Give a log with a row for each event.")
    records = [json.loads(record) for (record,) in sample]
    if not all(isinstance(record, dict) for record in records):
        raise InputError(
            f'{name} has a value that is not an object. Give one for each event, as {{"user": 1, "item": 2}}.'
        )
    leaves = [leaf for record in records for leaf in _leaves(record)]
    found_keys, filled = dict.fromkeys(key for key, _ in leaves), {key for key, value in leaves if value is not None}
    objects = {key[:depth] for key in found_keys for depth in range(1, len(key))}
    keys = [key for key in found_keys if key in filled or key not in objects]  # a null object is no column
    layout = chooser.choose([".".join(key) for key in keys], True, name)

    cells, pointers = [], []
    for number, (role, place) in enumerate(own_places(layout).items(), 1):
        pointers.append("".join("/" + part.replace("~", "~0").replace("/", "~1") for part in keys[place]))
        value = f"found[{number}]"
        if role == "item" and any(key == keys[place] and isinstance(found, list) for key, found in leaves):
            cell = f"list_transform({value}::JSON[], lambda one: {_id('one', role)})"
        elif role == "time":
            cell = _time(value)
            parameters["decimals"] = re.escape(json.dumps(keys[place][-1])) + r"\s*:\s*(-?\d+\.\d+)"
        else:
            cell = f"{value} ->> '$'" if role == "rating" else _id(value, role)
        cells.append(f"({cell}) AS {role}_cell")
    query = f"SELECT {', '.join(cells)} FROM (SELECT json, json_extract(json, $pointers) AS found {_RECORDS})"
    return Source(query, parameters | {"pointers": pointers}, layout)


def _leaves(record: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _id(value: str, role: str) -> str:
    """As text, whether it is written as a number or a string."""
    refusal = f"error('it has the {role} ' || left({value}, 40) || '; give --{role} a key with single values')"
    return rf"""CASE WHEN regexp_full_match({value}, '-?\d+') THEN {value}::VARCHAR
                     WHEN regexp_matches({value}, '^[\[{{]') THEN {refusal}
                     WHEN regexp_matches({value}, '^[-\dN]') THEN ({whole_float(f"{value}::DOUBLE", role)})::VARCHAR
                     ELSE {value} ->> '$' END"""


def _time(value: str) -> str:
    """The parser rounds a number with decimals to a float, so its digits are taken from the record's text."""
    digits = "regexp_extract(json, $decimals, 1)"
    return f"""CASE WHEN contains({value}, '.') AND try_cast({digits} AS DOUBLE) = try_cast({value} AS DOUBLE)
                    THEN {digits} ELSE {value} ->> '$' END"""
