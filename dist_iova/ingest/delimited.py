"""Opens delimited text: CSV and its relatives, and lines of `user item item ...`.

DuckDB is told the dialect. Its sniffer takes `a|b` in a cell for columns, an apostrophe for a quote, and the rows
between two stray quotes for one cell, and it knows neither `::` nor Hive's separator.
"""

import csv
import io
import logging
import re
from collections import Counter
from contextlib import suppress
from itertools import chain

import duckdb

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Table, stem, usual
from dist_iova.ingest.text import Text, literal

log = logging.getLogger(__name__)

_STRICTLY = "header = false, auto_detect = false, hive_partitioning = false, compression = 'none'"
FORMULA_ESCAPE = r"^'('*[=+\-@\t\r])"  # the apostrophe that our own CSV files put before an id such as +4915
# Those of a later group often stand inside values, so they count only where no earlier one splits the rows.
_SEPARATORS = (("\x01",), ("\t",), ("::",), (",", ";"), ("|",), (" ",))
_NO_QUOTES = "quote = '', escape = ''"
_DOUBLED = """quote = '"', escape = '"'"""
_BACKSLASHED = """quote = '"', escape = '\\'"""  # Spark's
_ESCAPED = r"quote = '', escape = '\', strict_mode = false, nullstr = '\N'"  # Snowflake and MySQL write a\,b
_UNQUOTE = r"""if(starts_with({0}, '"') AND regexp_full_match({0}, '"([^"]|["\\]")*"'),
                  regexp_replace({0}[2:-2], '["\\]"', '"', 'g'), {0})"""
_UNESCAPE = r"if(starts_with({0}, ''''), regexp_replace({0}, {1}, '\1'), {0})"
_WIDER_THAN_A_LOG = 6  # user, item, rating, time and one more
_MOST_LINE_BYTES = 1 << 24


def open_delimited(database: duckdb.DuckDBPyConnection, text: Text, chooser: ColumnChooser) -> Table:
    sep = _separator(text, chooser)
    rows = _sample(text, sep)
    width = _width(rows)[0]
    header = _header_row(text.name, rows, width, chooser)
    rows = [row for row in rows[header:] if len(row) == width]
    columns = {f"c{place}": "VARCHAR" for place in range(width)}
    skip = 0 if header is None else header + 1
    arguments = f"{literal(text.path)}, {_STRICTLY}, sep = {literal(sep)}, columns = {columns}, skip = {skip}"
    quoting = _quoting(database, text, arguments, sep, headed=header is not None)

    def cleaned(cell: str, place: int) -> str:
        if quoting == _NO_QUOTES and b'"' in text.marks:
            cell = _UNQUOTE.format(cell)
        trim = chooser.settings.trim
        if trim or (trim is None and _follows_a_space(rows, place, sep)):
            cell = f"trim({cell})"
        return _UNESCAPE.format(cell, literal(FORMULA_ESCAPE)) if b"'" in text.marks else cell

    def clause(places: list[int]) -> str:
        """Files joined end to end repeat their header."""
        read = f"FROM read_csv({arguments}, {quoting})"
        repeats = [f"{cells[at]} = {cleaned(literal(rows[0][at]), at)}" for at in places[:2]]
        return read if header is None else f"{read} WHERE ({' AND '.join(repeats)}) IS NOT TRUE"

    cells = [cleaned(cell, place) for place, cell in enumerate(columns)]
    commas = sep == ";" and any(re.fullmatch(r"\s*-?\d+,\d\d?", cell) for cell in chain(*rows[1:]))
    quoted = '"' in text.lines[-1]
    return Table(text.name, rows[0], cells, clause, headed=header is not None, exact=quoted, decimal_comma=commas)


def _follows_a_space(rows: list[list[str]], place: int, sep: str) -> bool:
    """Whether a space follows every separator before a column, as in `a, b`."""
    unquoted = [row[place] for row in rows if row[place] and sep not in row[place]]
    return place > 0 and {cell[0] for cell in unquoted} == {" "}


def _quoting(database: duckdb.DuckDBPyConnection, text: Text, arguments: str, sep: str, *, headed: bool) -> str:
    """Return the first way to quote under which the whole file parses. Between tabs, a quote is mostly a character."""
    ways, between = [_NO_QUOTES] if sep in "\t\x01" or b'"' not in text.marks else [], re.escape(sep)
    ways += [way for way, mark in ((_DOUBLED, b'"'), (_BACKSLASHED, b'\\"')) if mark in text.marks]
    if not re.search(f'(?m)(^|{between})"[^"]*"({between}|$)', "".join(text.lines)):  # no cell is quoted
        if text.marks & {b"\\,", b"\\\n"}:
            ways.append(_ESCAPED)
        elif b'"' in text.marks and not headed:  # as in Snowflake's export, where a cell may begin with a quote
            ways.append(_NO_QUOTES)
    for way in ways if len(ways) > 1 else ():
        with suppress(duckdb.InvalidInputException):
            database.execute(f"SELECT count(*) FROM read_csv({arguments}, {way})").fetchall()
            return way
    return ways[0]


def _sample(text: Text, sep: str) -> list[list[str]]:
    """Return the first rows. The csv module takes a separator of one character, and cells of limited length."""
    head = "".join(line if len(line) < 1 << 16 else line[: 1 << 16] + "\n" for line in text.lines)
    head = head.replace(sep, "\x1f")[: csv.field_size_limit()]
    escapes = (None, "\\") if "\\" in head else (None,)
    readings = (list(csv.reader(io.StringIO(head), delimiter="\x1f", escapechar=escape)) for escape in escapes)
    rows = max(readings, key=lambda rows: _width(rows)[::-1])  # that with the most rows alike
    if sep == "\t" and len({line.count(sep) for line in text.lines if line.strip()}) == 1:  # no quote spans lines
        rows = [next(csv.reader([line], delimiter="\x1f")) for line in head.split("\n")]
    return [[cell.replace("\x1f", sep) for cell in row] for row in rows]


def _width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many rows have it."""
    return max(Counter(map(len, filter(None, rows))).items(), key=lambda pair: pair[::-1])


def _separator(text: Text, chooser: ColumnChooser) -> str:
    if chooser.options.sep or chooser.options.format == "tsv":
        return (chooser.options.sep or "\t").replace("\\t", "\t")
    for sep in chain(*_SEPARATORS):
        if len(names := text.lines[0].split(sep)) > 1 and chooser.recognises([name.strip('"\n') for name in names]):
            return sep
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
    line = next((number for number in whole[:10] if chooser.recognises(rows[number]) or _names_ids(rows[number])), None)
    # One further down, after rows with numbers, is a repeated header or a coincidence.
    if line is None or any(re.search(r"\d", "".join(rows[number][1:])) for number in whole if number < line):
        # A spreadsheet pads its title lines with separators.
        line = next((number for number in whole if sum(map(bool, rows[number])) > 1), whole[0])
        if chooser.options.header is None:
            headed = _looks_like_header(rows[line], [rows[number] for number in whole if number > line])
            if not any(cell.isdecimal() for cell in rows[line]):
                reading, flag = ("a header", "--no-header") if headed else ("data", "--header")
                log.info("%s: the row %s is read as %s. If it is not, give %s.", name, rows[line][:5], reading, flag)
            if not headed:
                return None
    if line:
        log.info("%s: passed over %d line(s) above the header.", name, line)
    return line


def _names_ids(row: list[str]) -> bool:
    """Whether a row has a name such as `item_id`, which unlike `book` is never a value."""
    return any(stem(row[at]).endswith("id") for at in usual("item", row))


def _looks_like_header(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row holds no number, and has a usual name, or stands above numbers, or is alone in having no digits."""
    number = r"\s*[-+]?[\d.,]+\s*"
    if any(re.fullmatch(number, cell) for cell in first):
        return False
    kind = number if re.search(r"\d", "".join(first)) else r".*\d.*"
    if usual("user", first) or _names_ids(first) or {"item", "sku"} & set(map(stem, first)):
        return True
    return any(
        name and any(cells) and all(re.fullmatch(kind, cell) for cell in cells if cell)
        for name, *cells in zip(first, *rest, strict=False)
    )


def open_lists(text: Text, chooser: ColumnChooser) -> Table | None:
    """Return None if the text is a table."""
    options, lines = chooser.options, [line for line in text.lines if line.strip()]
    first, headed = _words(lines[0]), options.header
    if headed is None:
        headed = chooser.recognises(first) or (len(first) == 2 and _looks_like_header(first, []))
    if options.format != "lists" and not _holds_lists(text.name, first if headed else [], lines[headed:], chooser):
        return None
    if any('"' in line for line in lines):
        raise InputError(f"{text.name} has quotes, which lists of items do not. Remove them, or give --format csv.")
    line = "line" if options.sep else "replace(replace(line, chr(9), ' '), ',', ' ')"
    sep = literal((options.sep or " ").replace("\\t", "\t"))
    clause = f"""
        FROM (SELECT list_filter(string_split({line}, {sep}), lambda word: word != '') AS words
              FROM read_csv({literal(text.path)}, {_STRICTLY}, columns = {{'line': 'VARCHAR'}}, skip = {int(headed)},
                            sep = chr(31), quote = '', escape = '',
                            max_line_size = {_MOST_LINE_BYTES}, buffer_size = {2 * _MOST_LINE_BYTES}))
        WHERE len(words) > 0"""
    return Table(text.name, ["user", "items"], ["words[1]", "words[2:]"], lambda _: clause, lists=True)


def _words(line: str) -> list[str]:
    return re.findall(r"[^\s,]+", line)


def _holds_lists(name: str, header: list[str], lines: list[str], chooser: ColumnChooser) -> bool:
    """Whether lines of ids, each of another user, are too uneven to be a table. Where they could be either, it asks."""
    options, rows = chooser.options, list(filter(None, map(_words, lines)))
    widths = set(map(len, rows))
    if options.format or options.sep or len(chooser.required) > 2 or len(header) > 2 or max(widths, default=0) <= 2:
        return False
    for place, column in enumerate((options.user, options.item)):
        if column not in (None, place, str(place), *header[place : place + 1]):
            return False
    for sep in "\t,;|:":
        if len(counts := {line.count(sep) for line in lines}) == 1 and min(counts) > 1:
            return False
    one_line_each = len({row[0] for row in rows}) == len(rows)
    ids = one_line_each and all(re.fullmatch(r"[\w-]*\d[\w-]*", cell) for row in rows for cell in row)
    wide = max(widths) >= _WIDER_THAN_A_LOG
    expected = not header and chooser.earlier.get("item", {}).get("lists")  # a test file or a history, of such a log
    if (expected and one_line_each) or (ids and wide and len(widths) > 2):
        log.info("%s is read as lines of a user and their items. If it is a table, give --format csv.", name)
        return True
    if expected or (ids and (wide or len(widths) > 1 or re.search("[\t,]", lines[0]))):
        raise InputError(
            f"{name} could be a table, or have a user and their items on each line ({lines[0].strip()[:40]!r}). "
            "Give --format csv or --format lists."
        )
    return False
