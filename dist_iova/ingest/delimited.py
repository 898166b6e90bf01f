"""Opens CSV and its relatives. DuckDB's own guess of a dialect can pass over rows unseen, so it is told one."""

import csv
import io
import logging
import re
from collections import Counter
from contextlib import suppress

import duckdb

from dist_iova.ingest.columns import ColumnChooser, Table, usual
from dist_iova.ingest.text import Text, holds, literal

log = logging.getLogger(__name__)

STRICTLY = "header = false, auto_detect = false, hive_partitioning = false, compression = 'none'"
FORMULA_ESCAPE = r"^'('*[=+\-@\t\r])"  # the apostrophe that our own CSV files put before an id such as +4915
# Those of a later group often stand inside values, so they count only where no earlier one splits the rows.
_SEPARATORS = (("\x01",), ("\t",), ("::",), (",", ";"), ("|",), (" ",))
_NO_QUOTES, _DOUBLED, _BACKSLASHED = (
    "quote = '', escape = ''",
    """quote = '"', escape = '"'""",
    """quote = '"', escape = '\\'""",
)
_UNQUOTE = (
    """if(starts_with({0}, '"') AND regexp_full_match({0}, '"([^"]|"")*"'), replace({0}[2:-2], '""', '"'), {0})"""
)


def open_delimited(database: duckdb.DuckDBPyConnection, text: Text, chooser: ColumnChooser) -> Table:
    options = chooser.settings
    sep = options.sep.replace("\\t", "\t") if options.sep else "\t" if options.format == "tsv" else _separator(text)
    rows = _sample(text, sep)
    width = _width(rows)[0]
    header = _header_row(text.name, rows, width, chooser)
    first, *rest = (row for row in rows[header:] if len(row) == width)
    columns = {f"c{place}": "VARCHAR" for place in range(width)}
    read = f"read_csv({literal(text.path)}, {STRICTLY}, sep = {literal(sep)}, columns = {columns}"
    read += f", skip = {0 if header is None else header + 1}"
    quoting = _quoting(database, text, read, sep)

    cells = []
    for place, cell in enumerate(columns):
        cell = _UNQUOTE.format(cell) if quoting == _NO_QUOTES else cell
        unquoted = [row[place] for row in (first, *rest) if row[place] and sep not in row[place]]
        after_comma_space = place and unquoted and all(value.startswith(" ") for value in unquoted)
        cell = f"trim({cell})" if options.trim or (options.trim is None and after_comma_space) else cell
        cells.append(f"if(starts_with({cell}, ''''), regexp_replace({cell}, {literal(FORMULA_ESCAPE)}, '\\1'), {cell})")

    def clause(places: list[int]) -> str:
        """Files joined end to end repeat their header."""
        titles = {at: ", ".join(map(literal, (first[at], f'"{first[at]}"'))) for at in places[:2]}
        repeated = " AND ".join(f"c{place} IN ({spellings})" for place, spellings in titles.items())
        return f"FROM {read}, {quoting})" + f" WHERE ({repeated}) IS NOT TRUE" * (header is not None)

    decimal_comma = any(re.fullmatch(r"\s*-?\d+,\d\d?", cell) for row in rest for cell in row) and sep == ";"
    return Table(text.name, first, cells, clause, header is not None, '"' in text.lines[-1], decimal_comma)


def _quoting(database: duckdb.DuckDBPyConnection, text: Text, read: str, sep: str) -> str:
    """Return the first way to quote under which the whole file parses. Between tabs, a quote is mostly a character."""
    tabbed = sep in "\t\x01"
    ways = [_NO_QUOTES] * tabbed + [_DOUBLED, _BACKSLASHED]
    for way in ways if holds(text.path, b'"' if tabbed else b'\\"') else ():
        with suppress(duckdb.InvalidInputException):
            database.execute(f"SELECT count(*) FROM {read}, {way})").fetchall()
            return way
    return ways[0]


def _sample(text: Text, sep: str) -> list[list[str]]:
    """Return the first rows. The csv module takes a separator of one character, and cells of limited length."""
    head = "".join(line if len(line) < 1 << 16 else line[: 1 << 16] + "\n" for line in text.lines)
    head = re.sub(r'\\"(?=[^,;|\t\n])', "", head).replace(sep, "\x1f")[: csv.field_size_limit()]
    rows = list(csv.reader(io.StringIO(head), delimiter="\x1f"))
    if sep == "\t" and len({line.count(sep) for line in text.lines if line.strip()}) == 1:  # no quote spans lines
        rows = [next(csv.reader([line], delimiter="\x1f")) for line in head.split("\n")]
    return [[cell.replace("\x1f", sep) for cell in row] for row in rows]


def _width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many rows have it."""
    return max(Counter(map(len, filter(None, rows))).items(), key=lambda pair: pair[::-1])


def _separator(text: Text) -> str:
    for group in _SEPARATORS:
        widths = {sep: _width(_sample(text, sep)) for sep in group}
        if splitting := [sep for sep in group if widths[sep][0] > 1]:
            return max(splitting, key=lambda sep: widths[sep][::-1])
    return ","


def _header_row(name: str, rows: list[list[str]], width: int, chooser: ColumnChooser) -> int | None:
    """Rows above a header are a title. Without a header, no row is passed over."""
    if chooser.options.header is False:
        return None
    whole = [number for number, row in enumerate(rows) if len(row) == width]
    line = next((number for number in whole[:10] if chooser.recognises(rows[number])), None)
    # One further down, after rows with numbers, is a repeated header or a coincidence.
    if line is None or any(re.search(r"\d", "".join(rows[number][1:])) for number in whole if number < line):
        # A spreadsheet pads its title lines with separators.
        line = next((number for number in whole if sum(map(bool, rows[number])) > 1), whole[0])
        if chooser.options.header is None:
            headed = looks_like_header(rows[line], [rows[number] for number in whole if number > line])
            if not any(cell.isdecimal() for cell in rows[line]):
                reading, flag = ("a header", "--no-header") if headed else ("data", "--header")
                log.info("%s: the row %s is read as %s. If it is not, give %s.", name, rows[line][:5], reading, flag)
            if not headed:
                return None
    if line:
        log.info("%s: passed over %d line(s) above the header.", name, line)
    return line


def looks_like_header(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row holds no number, and has a usual name, or stands above numbers, or is alone in having no digits."""
    number = r"\s*[-+]?[\d.,]+\s*"
    if any(re.fullmatch(number, cell) for cell in first):
        return False
    kind = number if re.search(r"\d", "".join(first)) else r".*\d.*"
    return bool(usual("user", first) or usual("item", first)) or any(
        name and any(cells) and all(re.fullmatch(kind, cell) for cell in cells if cell)
        for name, *cells in zip(first, *rest, strict=False)
    )
