"""Chooses which of a table's columns hold the user, the item, the time and the rest."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from pydantic import field_validator

from dist_iova.config import Section, override
from dist_iova.errors import InputError
from dist_iova.ingest.options import Column, ReadingFields

log = logging.getLogger(__name__)

Layout = dict[str, dict[str, Any]]
"""For each role, the `position` of its column and its `name` (None without a header)."""

_ACTS = (
    "event|invoice|order|purchased?|transaction|interaction|rat(ing|ed)|review(ed)?|click(ed)?|viewed|played|created"
)
_USUAL_NAMES = {  # a role's later pattern counts only where the earlier ones match no column
    "user": ("(user|username|uid|customer|visitor|reviewer)(id)?", "(member|account|client)(id)?"),
    "item": ("(item|iid|movie|product|article|book|track|song|isbn|asin|sku)(id)?",),
    "rating": ("ratings?|bookrating|overall|stars|score",),
    "time": (
        "(event|unix)?(timestamp|ts|datetime)(ms|utc)?|(event|unix|unixreview)?time(ms|utc)?|epoch",
        f"({_ACTS})(at|ts|time|timestamp|datetime)",
        f"({_ACTS})?date|dt|tdat",
    ),
    "weight": (),
    "event": ("(event|action|interaction|behaviou?r)(type|name)|event|action|behaviou?r",),
    "label": ("label", "(is)?click(ed)?|liked"),
    "quantity": ("quantity|qty",),
}


class LogOptions(ReadingFields, Section):
    """How a log is read."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Check a user's keywords, and raise InputError for a wrong one."""
        if isinstance(weights := given.get("event_weights"), Mapping):  # which `override` would take for a section
            given = {**given, "event_weights": [f"{event}={weight}" for event, weight in weights.items()]}
        return override(cls(), given)

    @field_validator("event_weights", mode="before")
    @classmethod
    def _from_assignments(cls, given: Any) -> Any:
        return dict(str(each).rpartition("=")[::2] for each in given) if isinstance(given, list) else given

    @field_validator("missing", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int) else given

    def meaning(self) -> dict[str, Any]:
        """Return the options that decide what a history means, to be stored and applied to later ones."""
        kept = {"min_rating", "event_weights", "missing", "trim", "time_format"}
        return self.model_dump(include=kept, exclude_none=True)


@dataclass
class Table:
    """One file or frame, as DuckDB reads it."""

    name: str  # for messages
    names: list[str]  # of the columns or, without a header, the first row
    cells: list[str]  # the SQL of each column
    clause: Callable[[list[int]], str]  # the FROM clause under which the cells at these positions can be selected
    headed: bool = True
    exact: bool = True  # false for unquoted text, where a space around an id may be an accident
    decimal_comma: bool = False  # whether it has numbers such as 4,5, so that 1.200 is a thousand and more
    lists: bool = False  # whether its lines are `user item item ...`
    partition: dict[str, str | None] = field(default_factory=dict)  # the columns in its folders' names

    def refusal(self, problem: str, fix: str) -> InputError:
        """Return an error that lists the columns."""
        listing = ", ".join(f"{place}: {name[:40]!r}" for place, name in enumerate(self.names[:30]))
        listing += "".join(f", and {name!r} from its folder" for name in self.partition)
        shown = "Its columns are" if self.headed else "It has no header, and its first row is"
        return InputError(f"{self.name} {problem}. {shown} {listing}. {fix}.")


def stem(name: str) -> str:
    """Return `userid` for `User-ID`, `user_id:token` and `userId`."""
    return re.sub(r"[\W_]", "", name.partition(":")[0].lower())


def usual(role: str, names: Sequence[str]) -> list[int]:
    """Return the positions of the names that a role most often has."""
    tiers = ([at for at, name in enumerate(names) if re.fullmatch(tier, stem(name))] for tier in _USUAL_NAMES[role])
    return next(filter(None, tiers), [])


def named(column: Column | None, names: Sequence[str]) -> list[int]:
    """Return the positions of a name: of its exact spelling or, failing that, of any letter case."""
    if not column or str(column).isdecimal():
        return []
    loose = [place for place, name in enumerate(names) if name.strip().lower() == str(column).strip().lower()]
    return [place for place in loose if names[place] == column] or loose


@dataclass(frozen=True)
class ColumnChooser:
    """Finds each role's column, by the options, by the log that a run was trained on, or by its usual names."""

    options: LogOptions
    earlier: Layout = field(default_factory=dict)  # of the log that a run was trained on
    timed: bool | None = None  # whether times are needed; with None they are read if the log plainly has them
    stored: Mapping[str, Any] = field(default_factory=dict)  # that log's `LogOptions.meaning`
    in_order: bool = False  # whether a log with no times gets its row numbers, as seconds, in their place

    @cached_property
    def settings(self) -> LogOptions:
        """The options, with the stored ones where none was given."""
        return self.options.model_copy(update={**self.stored, **self.options.meaning()})

    @cached_property
    def required(self) -> list[str]:
        """The roles that every table must have."""
        implied = {"user": True, "item": True, "rating": self.options.min_rating is not None, "time": self.timed}
        implied |= {"weight": False, "event": bool(self.options.event_weights)}
        asked = [role for role, needed in implied.items() if needed or getattr(self.options, role) is not None]
        return [role for role in asked if role != "time" or self.timed is not False]

    def recognises(self, row: Sequence[str]) -> bool:
        """Whether a row holds a column name that was asked for, or usual names for both the user and the item."""
        asked = [getattr(self.options, role) for role in self.required] + [old["name"] for old in self.earlier.values()]
        return any(named(name, row) for name in asked) or bool(usual("user", row) and usual("item", row))

    def choose(self, table: Table, chosen: Layout) -> Layout:
        """Return the table's layout. `chosen` is that of the log's earlier parts, and its names bind this one."""
        if table.lists:
            if len(self.required) > 2:
                raise InputError(f"{table.name} has lists of items, with no {self.required[2]}. Give a row an event.")
            return {"user": {"position": 0, "name": None}, "item": {"position": 1, "name": None, "lists": True}}
        places = {role: self.locate(role, table, chosen) for role in self.required}
        if len(set(places.values())) < len(places):
            listing = ", ".join(f"--{role} is column {place}" for role, place in places.items())
            raise InputError(f"{table.name}: {listing}. Give each a column of its own.")
        for role in (role for role in _USUAL_NAMES if role not in places and (role, self.timed) != ("time", False)):
            taken = {**places, "rating": -1} if role == "label" and self.settings.min_rating is None else places
            if len(found := self._candidates(role, table, chosen)) == 1 and found[0] not in taken.values():
                places[role] = found[0]
            elif len(found) > 1 and not chosen and role in LogOptions.model_fields:
                log.warning("%s has %d columns that could be the %s. Give --%s.", table.name, len(found), role, role)
        names = [*(name if table.headed else None for name in table.names), *table.partition]
        return {
            role: {"position": place if place < len(table.names) else -1, "name": names[place]}
            for role, place in places.items()
        }

    def locate(self, role: str, table: Table, chosen: Layout) -> int:
        """Return the position of a role's column, or raise InputError."""
        if len(found := self._candidates(role, table, chosen)) == 1:
            return found[0]
        wanted, fix = getattr(self.options, role), f"Give --{role} a name or a 0-based position"
        if found:
            problem = f"has {len(found)} columns that could be the {role}"
        elif wanted is not None:
            problem = f"has no {role} column {wanted!r}"
        elif before := chosen.get(role, {}).get("name"):
            problem, fix = f"lacks the {role} column {before!r} of the log's earlier parts", "Give parts that are alike"
        else:
            problem = f"does not say which column is the {role}"
        if len(table.names) == 1:
            fix += ", and --sep if that should be several columns"
        raise table.refusal(problem, fix)

    def _candidates(self, role: str, table: Table, chosen: Layout) -> list[int]:
        wanted, old, width = getattr(self.options, role, None), self.earlier.get(role, {}), len(table.names)
        before = chosen.get(role, {}).get("name")

        def among(names: Sequence[str]) -> list[int]:
            if wanted is not None:
                return named(wanted, names)
            if before:  # `user` and `userId` are one name
                stems = [stem(name).removesuffix("id") for name in (before, *names)]
                return named(before, names) or [place for place, each in enumerate(stems[1:]) if each == stems[0]]
            return named(old.get("name"), names) or usual(role, names)

        position = old.get("position") if wanted is None and not table.headed else wanted
        if str(position).isdecimal():
            return [place for place in range(width) if place == int(str(position))]
        return among(table.names if table.headed else []) or [width + place for place in among([*table.partition])]
