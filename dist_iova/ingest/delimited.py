"""Opens CSV and its relatives: finds the separator and the header in the first lines, then reads strictly."""

import csv
import logging
import re
from collections import Counter
from typing import Any

from dist_iova.ingest.columns import ColumnChooser, Source, looks_like_header, own_places
from dist_iova.ingest.text import Text

log = logging.getLogger(__name__)

# Those of a later group often stand inside values, so they count only where no earlier one splits the rows.
_SEPARATORS = (("\t",), ("::",), (",", ";"), ("|",), (" ",))
# In tab-separated text a quote is an ordinary character, unless it encloses a whole value.
_UNQUOTE = """CASE WHEN starts_with({0}, '"') AND regexp_full_match({0}, '"([^"]|"")*"')
                   THEN replace({0}[2:-2], '""', '"') ELSE {0} END"""


def open_delimited(text: Text, name: str, chooser: ColumnChooser) -> Source:
    options, lines = chooser.options, text.lines
    sep = options.sep.replace("\\t", "\t") if options.sep else "\t" if options.format == "tsv" else _separator(lines)
    rows = _cells(lines, sep)
    width = _width(rows)[0]
    header_line = _header_line(name, rows, width, chooser)
    headed = header_line is not None
    first, *rest = (row for row in rows[header_line:] if len(row) == width)
    layout = chooser.choose(first, headed, name)

    cells = {}
    for role, place in own_places(layout).items():
        cell = _UNQUOTE.format(f"c{place}") if sep == "\t" else f"c{place}"
        unquoted = [row[place] for row in (first, *rest) if row[place] and sep not in row[place]]
        after_comma_space = place and unquoted and all(value.startswith(" ") for value in unquoted)
        cells[role] = f"trim({cell})" if options.trim or (options.trim is None and after_comma_space) else cell
    quoting = {"quote": "", "escape": ""} if sep == "\t" else {"quote": '"', "escape": text.escape}
    settings: dict[str, Any] = {"sep": sep, **quoting, "columns": {f"c{place}": "VARCHAR" for place in range(width)}}
    settings["skip"] = 0 if header_line is None else header_line + 1
    query = f"""
        FROM (SELECT {", ".join(f"{cell} AS {role}_cell" for role, cell in cells.items())}
              FROM read_csv($path, header = false, auto_detect = false, hive_partitioning = false, compression = 'none',
                            {", ".join(f"{key} = ${key}" for key in settings)}))"""
    if headed:  # files joined end to end repeat their header
        titles: dict[str, Any] = {role: layout[role]["name"] for role in ("user", "item") if role in cells}
        query += " WHERE " + (" OR ".join(f"{role}_cell IS DISTINCT FROM ${role}" for role in titles) or "true")
        settings |= titles
    return Source(query, {"path": text.pattern, **settings}, layout, '"' in lines[-1], None if headed else width)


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


def _header_line(name: str, rows: list[list[str]], width: int, chooser: ColumnChooser) -> int | None:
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
                log.info("%s: the row %s is read as %s. If it is not, give %s.", name, rows[line][:5], reading, flag)
            if not headed:
                return None
    if line:
        log.info("%s: passed over %d line(s) above the header.", name, line)
    return line
