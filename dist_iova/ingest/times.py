"""Reads times of any form, and brings a log's times to Unix nanoseconds."""

from itertools import pairwise
from typing import NamedTuple

import duckdb

from dist_iova.errors import InputError
from dist_iova.ingest.text import literal
from dist_iova.ingest.values import BLANK, EXACT_BELOW, NARROW, SIGNED, as_text, refusal

BAD_TIME = "it has the time "
# Those that can mean only one day. 01/02/2024 cannot.
_DAYS = "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%Y-%m-%d", "%Y/%m/%d"
_IN_UTC = [day + clock for day in _DAYS for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
_IN_UTC += ["%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"]
# Parsed apart, because DuckDB carries one row's offset over to a later row that has none.
_WITH_OFFSET = ["%a, %d %b %Y %H:%M:%S %z", "%d/%b/%Y:%H:%M:%S %z", "%Y%m%dT%H%M%S%z"]
# DuckDB knows no summer time by its name, and takes BST for Bangladesh's.
_ZONES = {"Z": "Z", "BST": "+01", "CEST": "+02", "EEST": "+03", "EDT": "-04", "CDT": "-05", "MDT": "-06", "PDT": "-07"}
_COMPACT = """CASE WHEN whole BETWEEN 19000101 AND 21001231 THEN try_strptime(whole::VARCHAR, '%Y%m%d')
                   WHEN whole BETWEEN 19000101000000 AND 21001231235959
                   THEN try_strptime(whole::VARCHAR, '%Y%m%d%H%M%S') END"""
_MOST_NANOSECONDS = 92 * 10**17  # the year 2261


class Clock(NamedTuple):
    nanoseconds: str  # SQL over the table `events`, NULL for a row with no time
    first: int
    last: int
    dated: bool  # false for a counter, such as 1, 2, 3


def _moment(whole: str, fraction: str = "0", *, dated: bool = False) -> str:
    """A time is a whole number and a fraction, because no one type holds every kind exactly. Dates count seconds."""
    return f"{{'whole': ({whole})::BIGINT, 'billionths': (({fraction}) * 1000000000)::INTEGER, 'dated': {dated}}}"


def _from_stamp(stamp: str, *, nanoseconds: bool) -> str:
    ticks, second = (f"epoch_ns({stamp})", 10**9) if nanoseconds else (f"epoch_us({stamp})", 10**6)
    rest = f"(({ticks} % {second}) + {second}) % {second}"
    return _moment(f"({ticks} - {rest}) // {second}", f"({rest}) / {second}", dated=True)


def as_time(cell: str, kind: str, pattern: str | None) -> str:
    """Return SQL for a struct of `whole`, `billionths` and `dated`. What is no time raises BAD_TIME."""
    if kind == "DATE" or kind.startswith("TIMESTAMP"):
        return _from_stamp(cell, nanoseconds=kind.endswith("_NS"))
    if kind in SIGNED and not pattern:
        return _moment(cell)
    if kind in EXACT_BELOW:
        return f"CASE WHEN abs({cell}) < 2 ** 63 THEN {_moment(f'floor({cell})', f'{cell} - floor({cell})')} END"
    text = as_text(cell, kind)
    tidy, fix = NARROW.format(text), "--time-format, such as %d/%m/%Y"
    parsed = f"try_strptime({tidy}, {literal(pattern or '%Y')})"
    formatted = f"WHEN {parsed} IS NOT NULL THEN {_from_stamp(parsed, nanoseconds='%n' in (pattern or ''))}"
    exact = f"try_cast({tidy} AS DECIMAL(27, 9))"
    respelt = rf"replace(regexp_replace({tidy}, ' ([-+]\d\d(:?\d\d)?)( [A-Z]+)?$', '\1'), ',', '.')"
    for zone, offset in _ZONES.items():
        respelt = f"replace({respelt}, ' {zone}', '{offset}')"
    as_given = f"CASE WHEN NOT contains({text}, ' BST') THEN try_cast({text} AS TIMESTAMPTZ) END"
    iso = f"coalesce({as_given}, try_cast({respelt} AS TIMESTAMPTZ))"
    fraction = rf"('0.' || regexp_extract({text}, ':\d\d[.,](\d+)', 1))::DOUBLE"  # the cast keeps microseconds only
    worded = f"coalesce(try_strptime({tidy}, {_IN_UTC}), try_strptime({tidy}, {_WITH_OFFSET})::TIMESTAMP)"
    problem = "does not fit --time-format" if pattern else "is not a number or a date that can mean only one day"
    return rf"""CASE {formatted if pattern else ""}
        WHEN NOT contains({text}, '.') AND try_cast({text} AS BIGINT) IS NOT NULL THEN {_moment(text)}
        WHEN regexp_matches({text}, '^\s*\d{{4}}[-/]\d\d?[-/]') AND {iso} IS NOT NULL
            THEN {_moment(f"floor(epoch({iso}))", fraction, dated=True)}
        WHEN {BLANK.format(text)} THEN NULL
        WHEN {exact} IS NOT NULL THEN {_moment(f"floor({exact})", f"{exact} - floor({exact})")}
        WHEN year({worded}) >= 1000 THEN {_moment(f"epoch({worded})", dated=True)}
        ELSE {refusal("time", text, f"which {problem}; give {fix}")} END"""


def find_clock(database: duckdb.DuckDBPyConnection, name: str) -> Clock:
    """Work out the unit of the times in `events`. Two units, which would be put in the wrong order, are refused."""
    sizes = database.sql(f"""
        SELECT floor(log10(greatest(whole, 1))), dated, count({_COMPACT}) = count(*), min(whole), max(whole)
        FROM events WHERE whole IS NOT NULL GROUP BY 1, 2 ORDER BY 1""").fetchall()
    numbers = [(digits, compact, least) for digits, dated, compact, least, _ in sizes if not dated]
    whole, largest = "whole", max((most for _, dated, *_, most in sizes if not dated), default=0)
    unit = next((unit for unit in (10**9, 10**6, 10**3) if largest * unit < _MOST_NANOSECONDS), 1)
    dated = len(numbers) < len(sizes) or largest * unit >= 10**17
    if numbers and all(compact for _, compact, _ in numbers) and len(numbers) == len(sizes):  # such as 20240501
        whole, unit, dated = f"epoch({_COMPACT})::BIGINT", 10**9, True
    elif len(numbers) < len(sizes) and (odd := [time for digits, _, time in numbers if digits not in (8, 9)]):
        raise InputError(f"{name} has both dates and the time {odd[0]}. Give all times in one form.")
    for (fewer, compact, early), (more, _, late) in pairwise(numbers if whole == "whole" else []):
        if (compact and more > 7) or (fewer >= 8 and more - fewer >= 3):
            raise InputError(f"{name} has the times {early} and {late}. Give all times in one unit.")
    limit = _MOST_NANOSECONDS // unit
    clipped = f"CASE WHEN {whole} > {limit} THEN {limit} WHEN {whole} < -{limit} THEN -{limit} ELSE {whole} END"
    nanoseconds = f"{clipped} * {unit} + billionths // {10**9 // unit}"
    first, last = database.sql(f"SELECT min({nanoseconds}), max({nanoseconds}) FROM events").fetchall()[0]
    return Clock(nanoseconds, first or 0, last or 0, dated)
