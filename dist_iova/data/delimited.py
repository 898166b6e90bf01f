"""Opens CSV and its relatives: finds the separator and the header in the first lines, then reads strictly."""

import csv
import glob
import io
import logging
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from dist_iova.data.columns import ColumnChooser, Layout, looks_like_header
from dist_iova.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_LINES = 200
# Those of a later group often stand inside values, so they count only where no earlier one splits the rows.
_SEPARATORS = (("\t",), ("::",), (",", ";"), ("|",), (" ",))
# In tab-separated text a quote is an ordinary character, unless it encloses a whole value.
_UNQUOTE = """CASE WHEN starts_with({0}, '"') AND regexp_full_match({0}, '"([^"]|"")*"')
                   THEN replace({0}[2:-2], '""', '"') ELSE {0} END"""


def open_delimited(path: Path, copy: Path, chooser: ColumnChooser) -> tuple[str, dict[str, Any], Layout, bool]:
    """A query for the chosen columns, its parameters, their layout, and whether the file quotes its values."""
    options = chooser.options
    escape = _copy_as_utf8(path, copy, options.encoding)
    with copy.open(encoding="utf-8-sig") as text:
        lines = list(islice(text, _SAMPLE_LINES))
    if not "".join(lines).strip():
        raise InputError(f"{path} is empty. Give a log with a row for each event.")
    sep = options.sep.replace("\\t", "\t") if options.sep else "\t" if options.format == "tsv" else _separator(lines)
    rows = _cells(lines, sep)
    width = _width(rows)[0]
    header_line = _header_line(path, rows, width, chooser)
    headed = header_line is not None
    first, *rest = (row for row in rows[header_line:] if len(row) == width)
    layout = chooser.choose(first, headed, str(path))

    cells = {}
    for role, column in layout.items():
        place = column["position"]
        cell = _UNQUOTE.format(f"c{place}") if sep == "\t" else f"c{place}"
        after_comma_space = place and all(row[place].startswith(" ") for row in (first, *rest) if row[place])
        cells[role] = f"trim({cell})" if options.trim or (options.trim is None and after_comma_space) else cell
    quoting = {"quote": "", "escape": ""} if sep == "\t" else {"quote": '"', "escape": escape}
    settings: dict[str, Any] = {"sep": sep, **quoting, "columns": {f"c{place}": "VARCHAR" for place in range(width)}}
    settings["skip"] = 0 if header_line is None else header_line + 1
    query = f"""
        FROM (SELECT {", ".join(f"{cell} AS {role}_cell" for role, cell in cells.items())}
              FROM read_csv($path, header = false, auto_detect = false, hive_partitioning = false,
                            {", ".join(f"{name} = ${name}" for name in settings)}))"""
    if headed:  # files joined end to end repeat their header
        query += " WHERE user_cell IS DISTINCT FROM $user OR item_cell IS DISTINCT FROM $item"
        settings |= {role: layout[role]["name"] for role in ("user", "item")}
    return query, {"path": glob.escape(str(copy)), **settings}, layout, '"' in lines[-1]


def _copy_as_utf8(path: Path, copy: Path, encoding: str) -> str:
    """Unpack, with one kind of line ending and no lines of spaces. Returns the character that escapes a quote."""
    escape = '"'
    try:
        with (
            io.TextIOWrapper(pa.input_stream(path), encoding) as text,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            while lines := text.read(1 << 22) + text.readline():
                out.write(re.sub(r"\n +(?=\n|$)", "\n", lines))
                if re.search(r'\\"[^",;|\t\n]', lines):
                    escape = "\\"
    except (UnicodeError, LookupError) as error:
        fix = "Give its --encoding, such as cp1252 or utf-16, or its --format."
        raise InputError(f"{path} is not {encoding} text ({error}). {fix}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. Check that the file is whole.") from None
    return escape


def _cells(lines: list[str], sep: str) -> list[list[str]]:
    """A row for each line. The csv module takes separators of one character only."""
    rows = (
        next(csv.reader([line[: csv.field_size_limit()].replace(sep, "\x1f")], delimiter="\x1f"), []) for line in lines
    )
    return [[cell.replace("\x1f", sep) for cell in row] for row in rows]


def _width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return max(Counter(map(len, filter(None, rows))).items(), key=lambda pair: pair[::-1])


def _separator(lines: list[str]) -> str:
    for group in _SEPARATORS:
        widths = {sep: _width(_cells(lines, sep)) for sep in group}
        if splitting := [sep for sep in group if widths[sep][0] > 1]:
            return max(splitting, key=lambda sep: widths[sep][::-1])
    return ","


def _header_line(path: Path, rows: list[list[str]], width: int, chooser: ColumnChooser) -> int | None:
    """Lines above a header are a title. Without a header, no line is passed over."""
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
                reading, flag = ("a header", "--no-header") if headed else ("an event", "--header")
                log.info("%s: the row %s is read as %s. If it is not, give %s.", path, rows[line][:5], reading, flag)
            if not headed:
                return None
    if line:
        log.info("%s: passed over %d line(s) above the header.", path, line)
    return line
