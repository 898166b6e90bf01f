"""Reads times of any form, and brings a log's times to Unix nanoseconds.

A number's unit is known only once the whole log is read, so a time is first held in three columns: its `form`, a
`whole` number, which for a date counts nanoseconds, and the `billionths` of a number's fraction.
"""

from itertools import pairwise
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Database

from dist_iova.errors import InputError
from dist_iova.ingest.text import literal
from dist_iova.ingest.values import BLANK, EXACT_BELOW, SIGNED, as_text, narrow, refusal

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
_COMPACT = """CASE WHEN whole BETWEEN 19000101 AND 21001231 THEN try_strptime(whole::VARCHAR, '%Y%m%d')
                   WHEN whole BETWEEN 19000101000000 AND 21001231235959
                   THEN try_strptime(whole::VARCHAR, '%Y%m%d%H%M%S') END"""


class Clock(NamedTuple):
    nanoseconds: str  # SQL over the table `events`, NULL for a row with no time
    first: int
    last: int
    dated: bool  # false for a counter, such as 1, 2, 3


def with_times(query: str, kind: str, pattern: str | None) -> str:
    """Return a query that has a `time_cell`, with its three columns. What is no time raises BAD_TIME."""
    if kind == "DATE" or kind.startswith("TIMESTAMP"):
        return f"SELECT *, {_nanoseconds('time_cell')} AS whole, 0 AS billionths, {_DATE} AS form FROM ({query})"
    if kind in SIGNED and not pattern:
        return f"SELECT *, time_cell AS whole, 0 AS billionths, {_NUMBER} AS form FROM ({query})"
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


def find_clock(database: Database, name: str) -> Clock:
    """Work out the unit of the times in `events`. Two units, which would be put in the wrong order, are refused."""
    forms = {form for (form,) in database.sql("SELECT DISTINCT form FROM events WHERE whole IS NOT NULL").fetchall()}
    if forms & {_DAY_FIRST, _MONTH_FIRST}:
        _settle_day_and_month(database, name, month_first=_MONTH_FIRST in forms)
    sizes = database.sql(f"""
        SELECT floor(log10(greatest(whole, 1))), count({_COMPACT}) = count(*), min(whole), max(whole)
        FROM events WHERE form = {_NUMBER} AND whole IS NOT NULL GROUP BY 1 ORDER BY 1""").fetchall()
    dated = bool(forms - {_NUMBER})
    if dated and (odd := [least for digits, _, least, _ in sizes if digits not in (8, 9)]):
        raise InputError(f"{name} has both dates and the time {odd[0]}. Give all times in one form.")
    if sizes and all(compact for _, compact, _, _ in sizes):  # such as 20240501
        number, dated = f"epoch_ns({_COMPACT})", True
    else:
        for (fewer, compact, early, _), (more, _, late, _) in pairwise(sizes):
            if (compact and more > 7) or (fewer >= 8 and more - fewer >= 3):
                raise InputError(f"{name} has the times {early} and {late}. Give all times in one unit.")
        largest = max((most for *_, most in sizes), default=0)
        unit = next((unit for unit in (10**9, 10**6, 10**3) if largest * unit < _MOST_NANOSECONDS), 1)
        number = f"{_clipped(_MOST_NANOSECONDS // unit)} * {unit} + billionths // {10**9 // unit}"
        dated = dated or largest * unit >= 10**17
    nanoseconds = f"CASE WHEN form = {_NUMBER} THEN {number} ELSE {_clipped(_MOST_NANOSECONDS)} END"
    first, last = database.sql(f"SELECT min({nanoseconds}), max({nanoseconds}) FROM events").fetchall()[0]
    return Clock(nanoseconds, first or 0, last or 0, dated)


def _clipped(limit: int) -> str:
    return f"CASE WHEN whole > {limit} THEN {limit} WHEN whole < -{limit} THEN -{limit} ELSE whole END"


def _settle_day_and_month(database: Database, name: str, *, month_first: bool) -> None:
    """Read every date such as 01/05/2024 in the order that one such as 13/05/2024 or 05/13/2024 shows."""
    stamp, rows = "make_timestamp_ns(whole)", f"WHERE form = {_DAY_FIRST} AND abs(whole) < {_MOST_NANOSECONDS}"
    (example,) = database.sql(f"SELECT max(strftime({stamp}, '%d/%m/%Y')) FROM events {rows}").fetchall()[0]
    day_first = example is not None and int(example[:2]) > 12
    if day_first == month_first:
        problem = "and others that begin with the month" if day_first else "which could mean two days"
        raise InputError(f"{name} has the date {example}, {problem}. Give {_FIX}.")
    if month_first:
        swapped = f"strptime(strftime({stamp}, '%d %m %Y %H %M %S'), '%m %d %Y %H %M %S')"
        database.execute(f"UPDATE events SET whole = epoch_ns({swapped}) {rows}")
