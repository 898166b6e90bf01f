"""What a report is made of. The template escapes all text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_iova.store.manifest import StoreSummary
from dist_iova.study.tables import Table

COLOURS = (
    *("#2563eb", "#ea580c", "#16a34a", "#c026d3", "#0891b2", "#ca8a04", "#dc2626"),
    *("#7c3aed", "#64748b", "#84cc16", "#f472b6", "#78350f", "#0f172a", "#5eead4"),
)


class Chart(NamedTuple):
    caption: str
    source: str  # a data: address
    legend: Sequence[tuple[str, str]] = ()  # labels and their colours


class Point(NamedTuple):
    x: float  # from 0 to 1
    y: float
    cluster: int
    name: str


class Map(NamedTuple):
    caption: str
    points: Sequence[Point]


@dataclass
class Section:
    """A heading with charts and tables. Tables go by their files' names. Those in `folded` open on a click."""

    title: str
    note: str = ""
    charts: list[Chart] = field(default_factory=list)
    maps: list[Map] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    folded: dict[str, Table] = field(default_factory=dict)


class Part(NamedTuple):
    """A data set of a study, or all of a run."""

    name: str
    note: str
    sections: list[Section]


class Report(NamedTuple):
    title: str
    note: str
    parts: list[Part]


def described(summary: StoreSummary) -> str:
    return (
        f"{summary.users:,} users, {summary.items:,} items and {summary.interactions:,} events; split {summary.split}."
    )
