"""How a log is to be read, and which of its columns hold what."""

import re
from collections.abc import Sequence
from typing import Literal

from dist_iova.config import Section
from dist_iova.errors import InputError

Column = str | int

_USUAL_NAMES = {
    "user": ("user", "u", "customer", "visitor", "reviewer", "member", "account", "client"),
    "item": ("item", "i", "movie", "product", "article", "book", "track", "song", "isbn", "asin", "sku"),
    "rating": ("rating", "ratings", "bookrating", "overall", "stars", "score"),
}


class LogOptions(Section):
    user: Column | None = None
    item: Column | None = None
    rating: Column | None = None
    format: Literal["csv", "tsv", "parquet"] | None = None
    sep: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    trim: bool | None = None


def _simplified(name: str) -> str:
    """`User-ID`, `user_id:token` and `userId` are all `userid`."""
    return re.sub(r"[\W_]", "", name.partition(":")[0].lower())


def _usual(role: str, names: Sequence[str]) -> list[int]:
    stems = _USUAL_NAMES[role]
    spellings = {stem + suffix for stem in stems for suffix in ("", "id") if stem + suffix not in ("u", "i")}
    return [place for place, name in enumerate(names) if _simplified(name) in spellings]


def _is_position(column: Column) -> bool:
    return isinstance(column, int) or column.isdecimal()


def _named(column: Column, names: Sequence[str]) -> list[int]:
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [place for place, name in enumerate(names) if name.strip().lower() == str(column).strip().lower()]


def is_header(rows: Sequence[Sequence[str]], options: LogOptions) -> bool:
    """Whether the first row names the columns: it has a name that is asked for or usual, or it alone has no digits."""
    first, rest = rows[0], rows[1:]
    asked = [column for column in (options.user, options.item, options.rating) if column and not _is_position(column)]
    if any(_named(column, first) for column in asked) or (_usual("user", first) and _usual("item", first)):
        return True
    if any(re.fullmatch(r"\s*[-+]?[\d.,]+\s*", cell) for cell in first):
        return False
    return any(
        not re.search(r"\d", name) and any(cells) and all(re.search(r"\d", cell) for cell in cells if cell)
        for name, *cells in zip(first, *rest, strict=True)
        if name
    )


def locate(
    role: str, wanted: Column | None, fallback: Column | None, names: Sequence[str], headed: bool, source: str
) -> int:
    """The position of the `role` column: the one asked for, else the one with a usual name, else `fallback`."""
    found = _usual(role, names) if wanted is None and headed else []
    column = wanted if wanted is not None or len(found) == 1 else fallback
    if column is not None and _is_position(column):
        found = [int(column)] if 0 <= int(column) < len(names) else []
    elif column is not None:
        found = _named(column, names) if headed else []
    if len(found) == 1:
        return found[0]
    listing = ", ".join(f"{place}: {name[:40]!r}" for place, name in enumerate(names[:30]))
    if len(found) > 1:
        problem = f"has {len(found)} columns that could be the {role}"
    elif column is not None:
        problem = f"has no {role} column {column!r}"
    else:
        problem = f"does not say which column is the {role}"
    shown = "Its columns are" if headed else "It has no header, and its first row is"
    hint = ", and --sep if that should be several columns" if len(names) == 1 else ""
    raise InputError(f"{source} {problem}. {shown} {listing}. Give --{role} a name or a 0-based position{hint}.")
