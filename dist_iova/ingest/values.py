"""The SQL that turns a table's cells, of whatever type, into ids and numbers."""

from dist_iova.ingest.limits import MOST_ID_BYTES
from dist_iova.ingest.text import literal

EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
SIGNED = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}
NOT_INTEGER = "an id is not an integer: "
BLANK = (
    r"({0} IS NULL OR upper(trim({0})) IN ('', '-', 'NA', 'N/A', '#N/A', 'NULL', 'NONE', 'NAN', 'NAT', '\N', '\\N'))"
)
_NO_IDS = "", r"\N", r"\\N"  # as Hive, MySQL, PostgreSQL and Snowflake write a null


def refusal(what: str, cell: str, fix: str) -> str:
    """Return SQL that stops the read, and names the value."""
    return f"""error('it has the {what} "' || left({cell}::VARCHAR, 40) || '", {fix}')"""


def as_text(cell: str, kind: str) -> str:
    return f"({cell} ->> '$')" if kind == "JSON" else f"{cell}::VARCHAR"


def narrow(text: str) -> str:
    """Return SQL for trimmed text, with ASCII for the signs, points and digits that East Asian keyboards type."""
    wide = "".join(map(chr, range(0xFF0B, 0xFF1B))) + "\N{MINUS SIGN}\N{NO-BREAK SPACE}"
    return f"trim(if(strlen({text}) = length({text}), {text}, translate({text}, '{wide}', '+,-./0123456789:- ')))"


def as_id(cell: str, kind: str, role: str, missing: list[str], *, integer: bool = False) -> str:
    """Return SQL for an id's text, or NULL. With `integer`, an id that is no plain integer raises NOT_INTEGER."""
    inexact = refusal(f"floating-point {role} id", cell, "which may have been rounded; give ids as integers or text")

    def whole(number: str, limit: int) -> str:  # pandas turns whole numbers with gaps into floats
        return f"""CASE WHEN {number} = floor({number}) AND abs({number}) < {limit} THEN {number}::BIGINT
                        WHEN NOT isnan({number}) THEN {inexact} END"""

    text = as_text(cell, kind)
    if kind in SIGNED or kind in EXACT_BELOW:
        number = f"{cell}::BIGINT" if kind in SIGNED else whole(cell, EXACT_BELOW[kind])
        if integer and not missing:
            return number
        text = f"({number})::VARCHAR"
    elif kind == "JSON":  # a number and a string with the same digits are one id
        several = refusal(role, cell, f"which is no id; give --{role} a key with single values")
        text = rf"""CASE WHEN regexp_full_match({cell}, '-?\d+') THEN {cell}::VARCHAR
                         WHEN regexp_matches({cell}, '^[\[{{]') THEN {several}
                         WHEN regexp_matches({cell}, '^[-\dN]') THEN ({whole(f"{cell}::DOUBLE", 2**53)})::VARCHAR
                         ELSE {text} END"""
    elif kind == "BLOB":  # as Hive and Impala write text
        binary = refusal(f"binary {role} id", cell, "which is not text; give ids as integers or text")
        decoded = f"try(decode({cell}))"  # with a null byte, it is rather a number, such as Polars' Int128
        text = f"CASE WHEN NOT contains({decoded}, chr(0)) THEN {decoded} WHEN {cell} IS NOT NULL THEN {binary} END"
    present = " AND ".join(f"{text} != {literal(marker)}" for marker in (*_NO_IDS, *missing))
    if integer:
        number = f"try_cast({text} AS BIGINT)"
        plain = f"{number}::VARCHAR = {text}"
        plain = f"{plain} AND {present}" if missing else plain
        return f"CASE WHEN {plain} THEN {number} WHEN {present} THEN error('{NOT_INTEGER}{role}') END"
    too_long = f"""error('one of its {role} ids has ' || strlen({text}) || ' bytes, and the limit is {MOST_ID_BYTES:,}'
                         || '; give shorter ids, or check --{role}')"""
    return f"CASE WHEN strlen({text}) > {MOST_ID_BYTES} THEN {too_long} WHEN {present} THEN {text} END"


def as_number(cell: str, kind: str, role: str, *, required: bool, decimal_comma: bool) -> str:
    """Return SQL for a number, or NULL or NaN where there is none. A column that nobody asked for is never refused."""
    if kind not in ("VARCHAR", "JSON"):
        return f"{'cast' if required else 'try_cast'}({cell} AS DOUBLE)"
    text = as_text(cell, kind)
    if decimal_comma:
        text = rf"if(regexp_full_match({text}, '-?[1-9]\d?\d?(\.\d{{3}})+(,\d+)?'), replace({text}, '.', ''), {text})"
    tidy = rf"regexp_replace({narrow(text)}, ' (\d{{3}})', '\1', 'g')"
    wrong = refusal(role, text, f"which is not a number; give a number or --{role}")
    # One or two digits after a comma can only be decimals. Three could be thousands, and are refused.
    return rf"""coalesce(
        try_cast({text} AS DOUBLE),
        CASE WHEN {BLANK.format(text)} THEN NULL
             WHEN regexp_full_match({tidy}, '[-+]?\d+(\.\d*|,\d\d?)?') THEN replace({tidy}, ',', '.')::DOUBLE
             WHEN try_cast({tidy} AS BOOLEAN) IS NOT NULL THEN {tidy}::BOOLEAN::DOUBLE
             ELSE {wrong if required else "NULL"} END)"""
