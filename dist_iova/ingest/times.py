"""Reads times of any form, and brings a log's times to Unix nanoseconds.

A number's unit is known only once the whole log is read, so a time is first held in three columns: its `form`, a
`whole` number, which for a date counts nanoseconds, and the `billionths` of a number's fraction.
"""

import logging
from itertools import pairwise
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Database

from dist_iova.errors import InputError
from dist_iova.ingest.text import literal
from dist_iova.ingest.values import BLANK, EXACT_BELOW, SIGNED, as_text, narrow, refusal

log = logging.getLogger(__name__)

BAD_TIME = "it has the time "
_FIX = "--time-format, such as %d/%m/%Y"
_NUMBER, _DATE, _DAY_FIRST, _MONTH_FIRST = range(4)  # the forms. 01/05/2024 is day first until the log shows otherwise
_MOST_NANOSECONDS = 92 * 10**17  # the year 2261
_HOURS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_DAYS = "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%Y-%m-%d", "%Y/%m/%d"
_SLASHED = [day + hours for hours in _HOURS for day in ("%d/%m/%Y", "%m/%d/%Y")]
_IN_UTC = [day + hours for day in _DAYS for hours in _HOURS]
_IN_UTC += ["%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"]
# Parsed apart, because DuckDB carries one row's offset over to a later row that has none.
_WITH_OFFSET = ["%a, %d %b %Y %H:%M:%S %z", "%d/%b/%Y:%H:%M:%S %z", "%Y%m%dT%H%M%S%z"]
# DuckDB knows no summer time by its name, and takes BST for Bangladesh's.
_ZONES = {"Z": "Z", "BST": "+01", "CEST": "+02", "EEST": "+03", "EDT": "-04", "CDT": "-05", "MDT": "-06", "PDT": "-07"}
_COMPACT = """CASE WHEN whole BETWEEN 19000101 AND 21001231 OR whole BETWEEN 19000101000000 AND 21001231235959
                   THEN try_strptime(rpad(whole::VARCHAR, 14, '0'), '%Y%m%d%H%M%S') END"""


class Clock(NamedTuple):
    nanoseconds: str  # SQL over the view `events`
    dated: bool  # false for a counter, such as 1, 2, 3


class _Times(NamedTuple):
    """A log's times that have one form and one order of magnitude."""

    form: int
    magnitude: int
    rows: int
    least: int
    most: int
    compact: bool  # whether they all read as dates, as 20240501 does


def with_times(query: str, kind: str, pattern: str | None) -> str:
    """Return a query that has a `time_cell`, with its three columns. What is no time raises BAD_TIME."""
    if kind == "DATE" or kind.startswith("TIMESTAMP"):
        return f"SELECT *, {_nanoseconds('time_cell')} AS whole, 0 AS billionths, {_DATE} AS form FROM ({query})"
    if kind in SIGNED and not pattern:
        return f"SELECT *, time_cell::BIGINT AS whole, 0 AS billionths, {_NUMBER} AS form FROM ({query})"
    if kind in EXACT_BELOW:
        return f"""SELECT *, try_cast(floor(time_cell) AS BIGINT) AS whole, {_NUMBER} AS form,
                          try_cast((time_cell - floor(time_cell)) * 1e9 AS INTEGER) AS billionths FROM ({query})"""
    return _with_text_times(f"SELECT *, {as_text('time_cell', kind)} AS written FROM ({query})", pattern)


def _with_text_times(query: str, pattern: str | None) -> str:
    """Each step parses only the rows that the earlier ones left. Digits are cut at the point, to stay exact."""
    asked = _nanoseconds(f"try_strptime({narrow('written')}, {literal(pattern)})") if pattern else "NULL::BIGINT"
    usual = _IN_UTC if pattern else _SLASHED + _IN_UTC
    worded = f"coalesce(try_strptime(rest, {usual}), try_strptime(rest, {_WITH_OFFSET})::TIMESTAMP)"
    other = "try_cast(rest AS DOUBLE)"  # such as 1.7e9
    problem = "does not fit --time-format" if pattern else "is not a number or a date that can mean only one day"
    wrong = refusal("time", "written", f"which {problem}; give {_FIX}")
    return rf"""
        WITH formats AS (SELECT *, {asked} AS asked FROM ({query})),
        numbers AS (SELECT *, CASE WHEN asked IS NOT NULL THEN NULL
            WHEN NOT contains(written, '.') THEN try_cast(written AS BIGINT)
            WHEN regexp_full_match(written, '\d+\.\d*') THEN try_cast(split_part(written, '.', 1) AS BIGINT)
            END AS digits FROM formats),
        others AS (SELECT *, if(digits IS NULL AND asked IS NULL, {narrow("written")}, NULL) AS rest FROM numbers),
        stamps AS (SELECT *, coalesce(asked, {_iso("rest")}) AS stamp FROM others),
        words AS (SELECT *, if(stamp IS NULL AND rest IS NOT NULL, {worded}, NULL) AS worded FROM stamps)
        SELECT *,
            coalesce(digits, stamp, CASE WHEN year(worded) >= 1000 THEN {_nanoseconds("worded")}
                WHEN NOT {BLANK.format("rest")} THEN coalesce(try(floor({other})::BIGINT), {wrong}) END) AS whole,
            CASE WHEN stamp IS NOT NULL OR NOT contains(written, '.') THEN 0
                 WHEN digits IS NOT NULL THEN rpad(split_part(written, '.', 2), 9, '0')::INTEGER
                 ELSE try_cast(({other} - floor({other})) * 1e9 AS INTEGER) END AS billionths,
            CASE WHEN stamp IS NULL AND worded IS NULL THEN {_NUMBER}
                 WHEN worded IS NULL OR NOT regexp_matches(rest, '^\d\d?/\d') THEN {_DATE}
                 WHEN split_part(rest, '/', 2)::INTEGER > 12 THEN {_MONTH_FIRST} ELSE {_DAY_FIRST} END AS form
        FROM words"""


def _iso(text: str) -> str:
    """Return SQL for the nanoseconds of an ISO date, or NULL. One that DuckDB reads as it is written costs least."""
    respelt = rf"replace(regexp_replace({text}, ' ([-+]\d\d(:?\d\d)?)( [A-Z]+)?$', '\1'), ',', '.')"
    for zone, offset in _ZONES.items():
        respelt = f"replace({respelt}, ' {zone}', '{offset}')"
    return rf"""CASE WHEN regexp_matches({text}, '^\d{{4}}[-/]') THEN coalesce(
        CASE WHEN NOT contains({text}, ' BST') THEN epoch_ns(try_cast({text} AS TIMESTAMPTZ_NS)) END,
        epoch_ns(try_cast({respelt} AS TIMESTAMPTZ_NS)),
        {_nanoseconds(f"try_cast({respelt} AS TIMESTAMPTZ)")}) END"""


def _nanoseconds(stamp: str) -> str:
    """A date that they cannot count, such as 9999-12-31, is the first or the last one that they can."""
    return f"coalesce(try(epoch_ns({stamp})), sign(epoch({stamp})) * {_MOST_NANOSECONDS})"


def find_clock(database: Database, name: str, *, asked: bool) -> Clock:
    """Work out how the times in `events` are read. Unless times were `asked` for, a row with none is the earliest."""
    found = database.sql(f"""
        SELECT form, floor(log10(greatest(whole, 1)))::TINYINT, count(*), min(whole), max(whole),
               count({_COMPACT}) = count(*) FROM events GROUP BY 1, 2, whole IS NULL ORDER BY 2""")
    groups = [_Times(*row) for row in found.fetchall()]
    rows, lacking = sum(group.rows for group in groups), sum(group.rows for group in groups if group.least is None)
    groups = [group for group in groups if group.least is not None]
    problem = f"{name} has no time in {lacking:,} of {rows:,} rows."
    if 2 * lacking > rows and not asked:
        raise InputError(problem)

    forms, date = {group.form for group in groups}, _clipped(_MOST_NANOSECONDS)
    if forms & {_DAY_FIRST, _MONTH_FIRST}:
        date = _slashed_dates(database, name, month_first=_MONTH_FIRST in forms)
    number, dated = _numbers([group for group in groups if group.form == _NUMBER], name, bool(forms - {_NUMBER}))
    nanoseconds = f"if(form = {_NUMBER}, {number}, {date})"
    if lacking and not asked:
        log.warning("%s They count as its earliest. With --time they are dropped.", problem)
        nanoseconds = f"coalesce({nanoseconds}, (SELECT min({nanoseconds}) FROM events))"
    return Clock(nanoseconds, dated)


def _numbers(groups: list[_Times], name: str, beside_dates: bool) -> Clock:
    """Work out the unit of the times that are numbers. Two units, which would be put out of order, are refused."""
    if beside_dates and (odd := [group.least for group in groups if group.magnitude not in (8, 9)]):
        raise InputError(f"{name} has both dates and the time {odd[0]}. Give all times in one form.")
    if groups and all(group.compact for group in groups):
        return Clock(f"epoch_ns({_COMPACT})", dated=True)
    for small, large in pairwise(groups):
        if small.compact or (small.magnitude >= 8 and (large.compact or large.magnitude - small.magnitude >= 3)):
            raise InputError(f"{name} has the times {small.least} and {large.least}. Give all times in one unit.")
    largest = max((group.most for group in groups), default=0)
    unit = next((unit for unit in (10**9, 10**6, 10**3) if largest * unit < _MOST_NANOSECONDS), 1)
    nanoseconds = f"{_clipped(_MOST_NANOSECONDS // unit)} * {unit} + billionths // {10**9 // unit}"
    return Clock(nanoseconds, beside_dates or largest * unit >= 10**17)


def _clipped(limit: int) -> str:
    return f"CASE WHEN whole > {limit} THEN {limit} WHEN whole < -{limit} THEN -{limit} ELSE whole END"


def _slashed_dates(database: Database, name: str, *, month_first: bool) -> str:
    """Return SQL for dates, with 01/05/2024 in the order that one such as 13/05/2024 or 05/13/2024 shows."""
    stamp, unsure = "make_timestamp_ns(whole)", f"form = {_DAY_FIRST} AND abs(whole) < {_MOST_NANOSECONDS}"
    (example,) = database.sql(f"SELECT max(strftime({stamp}, '%d/%m/%Y')) FROM events WHERE {unsure}").fetchall()[0]
    day_first = example is not None and int(example[:2]) > 12
    if day_first == month_first:
        problem = "and others that begin with the month" if day_first else "which could mean two days"
        raise InputError(f"{name} has the date {example}, {problem}. Give {_FIX}.")
    swapped = f"epoch_ns(strptime(strftime({stamp}, '%d %m %Y %H %M %S'), '%m %d %Y %H %M %S'))"
    return f"CASE WHEN {month_first} AND {unsure} THEN {swapped} ELSE {_clipped(_MOST_NANOSECONDS)} END"
