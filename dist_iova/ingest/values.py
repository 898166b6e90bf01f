"""The SQL that turns a source's cells, of whatever type, into ids, ratings and times."""

import re
from typing import Any

import pyarrow as pa

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser
from dist_iova.ingest.limits import MOST_ID_BYTES

_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
_SIGNED = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}
NOT_INTEGER = "an id is not an integer: "
_INTEGERS = _SIGNED | _EXACT_BELOW.keys()  # the types of column whose ids are 64-bit integers
_BLANK = r"""({0} IS NULL OR upper(trim({0})) IN ('', 'NA', 'N/A', '#N/A', 'NULL', 'NONE', 'NAN', 'NAT', '\N'))"""
_FULL_WIDTH = "".join(map(chr, range(0xFF0B, 0xFF1B)))  # signs, points and digits, as East Asian keyboards type them
_NARROW = f"translate({{0}}, '{_FULL_WIDTH}\N{MINUS SIGN}\N{NO-BREAK SPACE}', '+,-./0123456789:- ')"
# Those that can mean only one day. 01/02/2024 cannot.
_DAYS = "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%Y-%m-%d", "%Y/%m/%d"
_CLOCKS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
# Of HTTP, mail, web servers' logs and ISO 8601's basic form. Those with an offset are parsed apart, because DuckDB
# carries one row's offset over to a later row that has none.
_IN_UTC = ["%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"]
_WITH_OFFSET = ["%a, %d %b %Y %H:%M:%S %z", "%d/%b/%Y:%H:%M:%S %z", "%Y%m%dT%H%M%S%z"]
# DuckDB knows no summer time by its name, and takes BST for Bangladesh's.
_SUMMER_TIMES = {"BST": "+01", "CEST": "+02", "EEST": "+03", "EDT": "-04", "CDT": "-05", "MDT": "-06", "PDT": "-07"}


def id_type(types: set[str]) -> pa.DataType:
    """Of the ids that came from columns of these types."""
    return pa.int64() if types <= _INTEGERS else pa.uint64() if types == {"UBIGINT"} else pa.large_string()


def event_values(
    query: str, types: dict[str, str], numbered: set[str], chooser: ColumnChooser, name: str
) -> tuple[str, dict[str, Any]]:
    """A query for `user, item, liked, rating` and, if needed, a time, with the parameters that it adds."""
    for role in chooser.roles:
        if re.match(r"STRUCT|MAP|UNION|.*\]$", types[role]):
            raise InputError(f"{name} has a {types[role][:60]} as its {role}. Give --{role} a column of single values.")
    min_rating, liked, rating = chooser.options.min_rating, "true", "NULL"
    if "rating" in types:
        rating = _rating(types["rating"], asked="rating" in chooser.roles)
    if min_rating is not None:
        # A float32 3.6 is below the float64 3.6.
        liked = f"rating >= '{min_rating!r}'::{'FLOAT' if types['rating'] == 'FLOAT' else 'DOUBLE'}"
    values = [*(_id(role, types[role], role in numbered) for role in ("user", "item")), liked]
    values.append("CASE WHEN isfinite(try_cast(rating AS FLOAT)) THEN rating END")
    query = f"SELECT *, {rating} AS rating FROM ({query})"
    parameters: dict[str, Any] = {}
    if chooser.timed:
        time, parameters = _time(types["time"], chooser.options.time_format)
        query = f"SELECT *, {time} AS moment FROM ({query})"
        values += ["moment.whole", "moment.fraction", "moment.dated"]
    return f"SELECT {', '.join(values)} FROM ({query})", parameters


def whole_float(cell: str, role: str, kind: str = "DOUBLE") -> str:
    """pandas turns whole numbers with gaps into floats."""
    refusal = f"error('it has the floating-point {role} id ' || {cell} || '; give ids as integers or text')"
    return f"""CASE WHEN {cell} IS NULL OR isnan({cell}) THEN NULL
                    WHEN {cell} = floor({cell}) AND abs({cell}) < {_EXACT_BELOW[kind]} THEN {cell}::BIGINT
                    ELSE {refusal} END"""


def _id(role: str, kind: str, numbered: bool) -> str:
    cell = f"{role}_cell"
    if kind in _INTEGERS:
        return cell if kind in _SIGNED else whole_float(cell, role, kind)
    text = f"{cell}::VARCHAR"
    if kind == "BLOB":  # as Hive and Impala write text
        refusal = f"error('it has the binary {role} id ' || left({text}, 40) || '; give ids as integers or text')"
        text = f"CASE WHEN {cell} IS NOT NULL THEN coalesce(try(decode({cell})), {refusal}) END"
    if numbered:
        number = f"try_cast({text} AS BIGINT)"
        signal = f"error('{NOT_INTEGER}{role}')"
        return f"CASE WHEN {number}::VARCHAR = {text} THEN {number} WHEN {text} != '' THEN {signal} END"
    refusal = f"""error('one of its {role} ids has ' || strlen({text}) || ' bytes, and the limit is {MOST_ID_BYTES:,}'
                        || '; give shorter ids, or check --{role}')"""
    return f"CASE WHEN strlen({text}) > {MOST_ID_BYTES} THEN {refusal} WHEN {text} != '' THEN {text} END"


def _rating(kind: str, *, asked: bool) -> str:
    """The rating as a number, or NULL where there is none. A column that nobody asked for is never refused."""
    cell = "rating_cell"
    if kind != "VARCHAR":
        return f"nullif({'cast' if asked else 'try_cast'}({cell} AS DOUBLE), 'NaN')"
    narrow = _NARROW.format(cell)
    refusal = (
        f"error('it has the rating \"' || left({cell}, 40) || '\", which is not a number; give a number or --rating')"
    )
    # One or two digits after a comma can only be decimals. Three could be thousands, and are refused.
    return rf"""nullif(coalesce(
        try_cast({cell} AS DOUBLE),
        CASE WHEN {_BLANK.format(cell)} THEN NULL
             WHEN regexp_full_match({narrow}, '\s*[-+]?\d+(\.\d*|,\d\d?)?\s*') THEN replace({narrow}, ',', '.')::DOUBLE
             ELSE {refusal if asked else "NULL"} END), 'NaN')"""


def _moment(whole: str, fraction: str = "0", *, dated: bool = False) -> str:
    """A time is a whole number and a fraction, because no one type holds every kind exactly. Dates count seconds."""
    return f"{{'whole': ({whole})::BIGINT, 'fraction': ({fraction})::DOUBLE, 'dated': {dated}}}"


def _from_number(number: str) -> str:
    return _moment(f"floor({number})", f"{number} - floor({number})")


def _from_ticks(ticks: str, a_second: int) -> str:
    rest = f"(({ticks} % {a_second}) + {a_second}) % {a_second}"
    return _moment(f"({ticks} - {rest}) // {a_second}", f"({rest}) / {a_second}", dated=True)


def _time(kind: str, pattern: str | None) -> tuple[str, dict[str, Any]]:
    cell = "time_cell"
    if kind == "DATE" or kind.startswith("TIMESTAMP"):
        ticks = (f"epoch_ns({cell})", 10**9) if kind.endswith("_NS") else (f"epoch_us({cell})", 10**6)
        return _from_ticks(*ticks), {}
    if kind in _SIGNED and not pattern:
        return _moment(cell), {}
    if kind in _EXACT_BELOW:
        return f"CASE WHEN NOT isnan({cell}) THEN {_from_number(cell)} END", {}
    text, blank = f"{cell}::VARCHAR", _BLANK.format(f"{cell}::VARCHAR")
    refusal = f"""error('it has the time "' || left({text}, 40) || '", which {{}}; give {{}}')"""
    if pattern:
        parsed = f"try_strptime(trim({text}), $time_format)"
        ticks = (f"epoch_ns({parsed})", 10**9) if "%n" in pattern else (f"epoch_us({parsed})", 10**6)
        unfit = refusal.format("does not fit --time-format", "one that fits every row")
        moment = f"CASE WHEN {parsed} IS NOT NULL THEN {_from_ticks(*ticks)} WHEN NOT {blank} THEN {unfit} END"
        return moment, {"time_format": pattern}
    unclear = refusal.format("is not a number or a date that can mean only one day", "--time-format, such as %d/%m/%Y")
    tidy = f"trim({_NARROW.format(text)})"
    exact = f"try_cast({tidy} AS DECIMAL(38, 18))"
    # The cast keeps microseconds only, so the fraction is taken from the text.
    fraction = rf"('0.' || regexp_extract({text}, ':\d\d[.,](\d+)', 1))::DOUBLE"
    respelt = rf"replace(regexp_replace({text}, ' ([-+]\d\d(:?\d\d)?)$', '\1'), ',', '.')"
    for zone, offset in _SUMMER_TIMES.items():
        respelt = f"replace({respelt}, ' {zone}', '{offset}')"
    as_given = f"CASE WHEN NOT contains({text}, ' BST') THEN try_cast({text} AS TIMESTAMPTZ) END"
    iso = f"coalesce({as_given}, try_cast({respelt} AS TIMESTAMPTZ))"
    in_utc = [day + clock for day in _DAYS for clock in _CLOCKS] + _IN_UTC
    worded = f"coalesce(try_strptime({tidy}, {in_utc}), try_strptime({tidy}, {_WITH_OFFSET})::TIMESTAMP)"
    return (
        rf"""CASE
        WHEN regexp_full_match({text}, '-?\d+') THEN {_moment(text)}
        WHEN regexp_matches({text}, '^\s*\d{{4}}[-/]\d\d?[-/]') AND {iso} IS NOT NULL
            THEN {_moment(f"floor(epoch({iso}))", fraction, dated=True)}
        WHEN {blank} THEN NULL
        WHEN {exact} IS NOT NULL THEN {_from_number(exact)}
        WHEN year({worded}) >= 1000 THEN {_moment(f"epoch({worded})", dated=True)}
        ELSE {unclear} END""",
        {},
    )
