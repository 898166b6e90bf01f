"""Opens text with a line for each user: `user item item ...`."""

import logging
import re

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Source, looks_like_header
from dist_iova.ingest.text import Text

log = logging.getLogger(__name__)

_WIDER_THAN_A_LOG = 6  # user, item, rating, time and one more
_MOST_LINE_BYTES = 1 << 24


def _rows(text: Text) -> list[list[str]]:
    return [row for line in text.lines if (row := re.findall(r"[^\s,]+", line))]


def _is_headed(first: list[str], chooser: ColumnChooser) -> bool:
    if chooser.options.header is not None:
        return chooser.options.header
    return chooser.recognises(first) or (len(first) == 2 and looks_like_header(first, []))


def holds_lists(text: Text, name: str, chooser: ColumnChooser) -> bool:
    """Whether lines of ids, each of another user, are too uneven to be a table. Where they could be either, it asks."""
    options, rows, lines = chooser.options, _rows(text), [line for line in text.lines if line.strip()]
    if len(chooser.roles) > 2 or options.sep or not rows:
        return False
    names: list[str] = []
    if _is_headed(rows[0], chooser):
        names, rows, lines = rows[0], rows[1:], lines[1:]
    chosen = enumerate((options.user, options.item))
    if any(column not in (None, place, str(place), *names[place : place + 1]) for place, column in chosen):
        return False
    widths = {len(row) for row in rows}
    if len(names) > 2 or max(widths, default=0) <= 2 or any(_is_table(lines, sep) for sep in "\t,;|:"):
        return False
    one_line_each = len({row[0] for row in rows}) == len(rows)
    if not names and chooser.earlier.get("item", {}).get("lists"):  # a test file or a history, of a log of lists
        plainly, perhaps = one_line_each, True
    else:
        ids = one_line_each and all(re.fullmatch(r"[\w-]*\d[\w-]*", cell) for row in rows for cell in row)
        wide = max(widths) >= _WIDER_THAN_A_LOG
        plainly = ids and wide and len(widths) > 2
        perhaps = ids and (wide or len(widths) > 1 or any(sep in lines[0] for sep in "\t,"))
    if plainly:
        log.info("%s is read as lines of a user and their items. If it is a table, give --format csv.", name)
    elif perhaps:
        raise InputError(
            f"{name} could be a table, or have a user and their items on each line ({lines[0].strip()[:40]!r}). "
            "Give --format csv or --format lists."
        )
    return plainly


def _is_table(lines: list[str], sep: str) -> bool:
    counts = {line.count(sep) for line in lines}
    return len(counts) == 1 and min(counts) > 1


def open_lists(text: Text, name: str, chooser: ColumnChooser) -> Source:
    if len(chooser.roles) > 2:
        raise InputError(
            f"{name} has lists of items, with no {chooser.roles[2]}. Give a log with a row for each event."
        )
    if any('"' in line for line in text.lines):
        raise InputError(f"{name} has quotes, which lists of items do not. Remove them, or give --format csv.")
    options = chooser.options
    headed = any(_is_headed(first, chooser) for first in _rows(text)[:1])
    line = "line" if options.sep else "replace(replace(line, chr(9), ' '), ',', ' ')"
    query = f"""
        SELECT cells[1] AS user_cell, cells[2:] AS item_cell
        FROM (SELECT list_filter(string_split({line}, $sep), lambda cell: cell != '') AS cells
              FROM read_csv($path, header = false, auto_detect = false, hive_partitioning = false, compression = 'none',
                            columns = {{'line': 'VARCHAR'}}, sep = chr(31), quote = '', escape = '',
                            skip = {int(headed)},
                            max_line_size = {_MOST_LINE_BYTES}, buffer_size = {2 * _MOST_LINE_BYTES}))
        WHERE len(cells) > 0"""
    layout = {"user": {"position": 0, "name": None}, "item": {"position": 1, "name": None, "lists": True}}
    return Source(query, {"path": text.pattern, "sep": (options.sep or " ").replace("\\t", "\t")}, layout)
