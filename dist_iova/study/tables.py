"""Tables of results, and how they are written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

METHOD = (
    "The mean is over test users and seeds. ± is its 95% interval over users, and sd the standard deviation of the "
    "seeds' means. p is from a paired t-test over users against {reference}, with Holm's correction over the table."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: dict[str, str]  # each heading's number format, or "" for text
    rows: Sequence[Sequence[Any]]

    def cells(self) -> list[list[str]]:
        return [
            [
                "" if value is None else format(value, kind)
                for value, kind in zip(row, self.columns.values(), strict=True)
            ]
            for row in self.rows
        ]

    def padded(self, cells: list[list[str]]) -> list[list[str]]:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        sides = [">" if kind else "<" for kind in self.columns.values()]
        return [
            [f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)] for row in cells
        ]

    def as_text(self) -> str:
        lines = ("  ".join(row).rstrip() for row in self.padded([list(self.columns), *self.cells()]))
        return "\n".join([self.title, *lines])


def significance_table(title: str, scores: Sequence[dict[str, Any]], metric: str) -> Table:
    columns = {
        "model": "",
        "seeds": "d",
        metric: ".4f",
        "±": ".4f",
        "sd": ".4f",
        "change": "+.1%",
        "p": ".2g",
        "verdict": "",
    }
    keys = "mean", "margin", "seed_deviation", "change", "p_holm"
    rows = [[row["label"], len(row["seeds"]), *map(row[metric].get, keys), verdict(row[metric])] for row in scores]
    return Table(title, columns, rows)


def verdict(figures: dict[str, Any]) -> str | None:
    if "significant" not in figures:
        return None
    return "unclear" if not figures["significant"] else "better" if figures["difference"] > 0 else "worse"
