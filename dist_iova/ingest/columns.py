"""How a log is to be read, and which of its columns hold what."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dist_iova.config import Section
from dist_iova.errors import InputError

Column = str | int
Layout = dict[str, dict[str, Any]]
"""For each role, the `position` of its column and its `name` (None without a header)."""
IN_FOLDER_NAME = -1  # the position of a partition's column

_USUAL_NAMES = {
    "user": ("user", "username", "uid", "customer", "visitor", "reviewer", "member", "account", "client"),
    "item": ("item", "iid", "movie", "product", "article", "book", "track", "song", "isbn", "asin", "sku"),
    "rating": ("rating", "ratings", "bookrating", "overall", "stars", "score"),
    "time": (
        *("time", "timestamp", "ts", "date", "datetime", "unixtime", "unixreviewtime", "epoch", "createdat"),
        *("eventtime", "eventtimestamp", "eventdate", "timestampms", "timems"),
    ),
}


class LogOptions(Section):
    user: Column | None = None
    item: Column | None = None
    rating: Column | None = None
    time: Column | None = None
    time_format: str | None = None
    min_rating: float | None = None
    format: Literal["csv", "tsv", "jsonl", "json", "lists", "parquet"] | None = None
    sep: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    trim: bool | None = None


class Source(NamedTuple):
    """A DuckDB query for `user_cell`, `item_cell` and, where the layout has them, `rating_cell` and `time_cell`."""

    query: str  # users' text reaches it only as `parameters`
    parameters: dict[str, Any]
    layout: Layout
    exact: bool = True  # false for unquoted text, where a space around an id may be an accident
    width: int | None = None  # of a table without a header


def own_places(layout: Layout) -> dict[str, int]:
    """Of the roles whose column is in the file itself."""
    return {role: column["position"] for role, column in layout.items() if column["position"] != IN_FOLDER_NAME}


def _usual(role: str, names: Sequence[str]) -> list[int]:
    """`User-ID`, `user_id:token` and `userId` are all `user`."""
    stems = (re.sub(r"[\W_]", "", name.partition(":")[0].lower()) for name in names)
    return [place for place, stem in enumerate(stems) if {stem, stem.removesuffix("id")} & {*_USUAL_NAMES[role]}]


def _is_name(column: Column | None) -> bool:
    return isinstance(column, str) and not column.isdecimal()


def _named(column: Column | None, names: Sequence[str]) -> list[int]:
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [
        place for place, name in enumerate(names) if column and name.strip().lower() == str(column).strip().lower()
    ]


@dataclass(frozen=True)
class ColumnChooser:
    options: LogOptions
    earlier: Layout = field(default_factory=dict)  # of the log that a run was trained on
    timed: bool = False  # whether times are needed
    partition: tuple[str, ...] = ()  # the columns that folders' names add to the file's

    @property
    def roles(self) -> tuple[str, ...]:
        rated = self.options.rating is not None or self.options.min_rating is not None
        timed = self.timed or self.options.time is not None
        return ("user", "item", *["rating"] * rated, *["time"] * timed)

    def recognises(self, row: Sequence[str]) -> bool:
        """Whether a row holds a column name that was asked for, or usual names for both the user and the item."""
        asked = [getattr(self.options, role) for role in self.roles] + [old["name"] for old in self.earlier.values()]
        usual = [role for role in ("user", "item") if _usual(role, row)]
        missing = [role for role in ("user", "item") if role not in usual and not _usual(role, self.partition)]
        return any(_named(name, row) for name in asked if _is_name(name)) or (bool(usual) and not missing)

    def _unasked_rating(self, names: Sequence[str], headed: bool, taken: Container[int]) -> dict[str, int]:
        """Ratings are kept where the log plainly has them."""
        old = self.earlier.get("rating", {})
        found = (_named(old.get("name"), names) or _usual("rating", names)) if headed else [old.get("position", -1)]
        return (
            {"rating": found[0]} if len(found) == 1 and found[0] in range(len(names)) and found[0] not in taken else {}
        )

    def choose(self, names: Sequence[str], headed: bool, source: str) -> Layout:
        """`names` is the header or, without one, the first row."""
        outer = {role: name for role in self.roles if (name := self._in_partition(role, names if headed else []))}
        places = {role: self._locate(role, names, headed, source) for role in self.roles if role not in outer}
        if not places:
            raise InputError(f"{source} has only its folders' names to read. Give --item a column of the file.")
        if len(set(places.values())) < len(places):
            chosen = ", ".join(f"--{role} is column {place}" for role, place in places.items())
            raise InputError(f"{source}: {chosen}. Give each a column of its own.")
        places = self._unasked_rating(names, headed, places.values()) | places
        layout = {role: {"position": place, "name": names[place] if headed else None} for role, place in places.items()}
        if len(rated := _usual("rating", self.partition)) == 1 and "rating" not in layout:
            outer.setdefault("rating", self.partition[rated[0]])
        return layout | {role: {"position": IN_FOLDER_NAME, "name": name} for role, name in outer.items()}

    def _by_name(self, role: str, names: Sequence[str]) -> list[int]:
        if (wanted := getattr(self.options, role)) is not None:
            return _named(wanted, names) if _is_name(wanted) else []
        return _named(self.earlier.get(role, {}).get("name"), names) or _usual(role, names)

    def _in_partition(self, role: str, names: Sequence[str]) -> str | None:
        """The file's own columns come first."""
        found = [] if self._by_name(role, names) else self._by_name(role, self.partition)
        return self.partition[found[0]] if len(found) == 1 else None

    def _locate(self, role: str, names: Sequence[str], headed: bool, source: str) -> int:
        wanted, old = getattr(self.options, role), self.earlier.get(role, {})
        if _is_name(wanted) or (wanted is None and headed):
            found = self._by_name(role, names) if headed else []
        else:
            position = int(old.get("position", -1) if wanted is None else wanted)
            found = [position] if 0 <= position < len(names) else []
        if len(found) == 1:
            return found[0]
        if found:
            problem = f"has {len(found)} columns that could be the {role}"
        else:
            problem = (
                f"does not say which column is the {role}" if wanted is None else f"has no {role} column {wanted!r}"
            )
        listing = ", ".join(f"{place}: {name[:40]!r}" for place, name in enumerate(names[:30]))
        listing += "".join(f", and {name!r} from its folder" for name in self.partition)
        shown = "Its columns are" if headed else "It has no header, and its first row is"
        hint = ", and --sep if that should be several columns" if len(names) == 1 else ""
        raise InputError(f"{source} {problem}. {shown} {listing}. Give --{role} a name or a 0-based position{hint}.")


def looks_like_header(first: Sequence[str], rest: Sequence[Sequence[str]]) -> bool:
    """It holds no number, and has a usual name, or stands above numbers, or is alone in having no digits."""

    def all_match(pattern: str, cells: Sequence[str]) -> bool:
        return any(cells) and all(re.fullmatch(pattern, cell) for cell in cells if cell)

    number = r"\s*[-+]?[\d.,]+\s*"
    if any(re.fullmatch(number, cell) for cell in first):
        return False
    kind = number if re.search(r"\d", "".join(first)) else r".*\d.*"
    columns = zip(first, *rest, strict=False)
    return bool(_usual("user", first)) or any(name and all_match(kind, cells) for name, *cells in columns)
