"""Opens text with a line for each user: `user item item ...`."""

import logging
import re

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Table
from dist_iova.ingest.delimited import STRICTLY, looks_like_header
from dist_iova.ingest.text import Text, literal

log = logging.getLogger(__name__)

_WIDER_THAN_A_LOG = 6  # user, item, rating, time and one more
_MOST_LINE_BYTES = 1 << 24


def open_lists(text: Text, chooser: ColumnChooser) -> Table | None:
    """Return None if the text is a table."""
    options, lines = chooser.options, [line for line in text.lines if line.strip()]
    first, headed = _words(lines[0]), options.header
    if headed is None:
        headed = chooser.recognises(first) or (len(first) == 2 and looks_like_header(first, []))
    if options.format != "lists" and not _holds_lists(text.name, first if headed else [], lines[headed:], chooser):
        return None
    if any('"' in line for line in lines):
        raise InputError(f"{text.name} has quotes, which lists of items do not. Remove them, or give --format csv.")
    line = "line" if options.sep else "replace(replace(line, chr(9), ' '), ',', ' ')"
    sep = literal((options.sep or " ").replace("\\t", "\t"))
    clause = f"""
        FROM (SELECT list_filter(string_split({line}, {sep}), lambda word: word != '') AS words
              FROM read_csv({literal(text.path)}, {STRICTLY}, columns = {{'line': 'VARCHAR'}}, skip = {int(headed)},
                            sep = chr(31), quote = '', escape = '',
                            max_line_size = {_MOST_LINE_BYTES}, buffer_size = {2 * _MOST_LINE_BYTES}))
        WHERE len(words) > 0"""
    return Table(text.name, ["user", "items"], ["words[1]", "words[2:]"], lambda _: clause, lists=True)


def _words(line: str) -> list[str]:
    return re.findall(r"[^\s,]+", line)


def _holds_lists(name: str, header: list[str], lines: list[str], chooser: ColumnChooser) -> bool:
    """Whether lines of ids, each of another user, are too uneven to be a table. Where they could be either, it asks."""
    options, rows = chooser.options, list(filter(None, map(_words, lines)))
    widths, chosen = set(map(len, rows)), enumerate((options.user, options.item))
    separators = [{line.count(sep) for line in lines} for sep in "\t,;|:"]
    if (
        any((options.format, options.sep, chooser.required[2:], header[2:], max(widths, default=0) <= 2))
        or any(column not in (None, place, str(place), *header[place : place + 1]) for place, column in chosen)
        or any(len(counts) == 1 and min(counts) > 1 for counts in separators)
    ):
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
