"""Tables of results, as text, CSV, Markdown and LaTeX. Labels, ids and titles stay text in each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from tabulate import tabulate

from dist_iova.serving.output import spelt_for, write_tables
from dist_iova.study.scores import Scores

METHOD = (
    "Means are over test users and seeds. ± is half of the 95% interval over users, and sd the standard deviation of "
    "the seeds' means. p is from a paired t-test over users against {reference}, with Holm's correction."
)
TEXT, P_VALUE, _LEAST_P = "", "p", 0.0001
UP, DOWN = "↑", "↓"

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: "{" + sign + "}" for sign in "[]*`'"}  # or they could join a line's end, or each other
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        UP: r"$\uparrow$",
        DOWN: r"$\downarrow$",
    }
)


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True)
class Table:
    title: str
    columns: dict[str, str]  # each heading's number format, or TEXT, or P_VALUE
    rows: Sequence[Sequence[Any]]
    marks: Mapping[tuple[int, str], str] = field(default_factory=dict)  # by row and heading

    def cells(self) -> list[list[str]]:
        return [
            [
                _formatted(value, kind) + self.marks.get((place, heading), "")
                for value, (heading, kind) in zip(row, self.columns.items(), strict=True)
            ]
            for place, row in enumerate(self.rows)
        ]

    def as_text(self) -> str:
        return f"{self.title}\n{self._drawn('plain', str)}"

    def as_markdown(self) -> str:
        return self._drawn("pipe", lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)) + "\n"

    def as_latex(self) -> str:
        """Return a table for the booktabs package."""
        # tabulate's own escapes leave out brackets, bars and ligatures, so its raw format is given ours.
        lines = self._drawn("latex_raw", lambda text: re.sub("-(?=-)", "-{}", text.translate(_LATEX))).splitlines()
        lines[1], lines[3], lines[-2] = r"\toprule", r"\midrule", r"\bottomrule"
        return "\n".join(lines) + "\n"

    def write_csv(self, path: Path) -> None:
        """Write the numbers in full, with no marks."""
        columns = {}
        for place, (heading, kind) in enumerate(self.columns.items()):
            values = [row[place] for row in self.rows]
            columns[heading] = pa.array(values) if kind else spelt_for(path, pa.array(values, pa.large_string()))[0][0]
        write_tables(path, [pa.table(columns)])

    def _drawn(self, style: str, escape: Callable[[str], str]) -> str:
        head, *body = ([escape(cell) for cell in row] for row in (self.columns, *self.cells()))
        sides = ["right" if kind else "left" for kind in self.columns.values()]
        return tabulate(body, head, style, colalign=sides, disable_numparse=True)


def _formatted(value: Any, kind: str) -> str:
    if value is None:
        return ""
    if kind == P_VALUE:
        return f"<{_LEAST_P}" if value < _LEAST_P else f"{value:.4f}"
    return one_line(format(value, kind))


def significance_table(title: str, scores: Sequence[Scores], metric: str) -> Table:
    columns = {"model": TEXT, "seeds": "d", metric: ".4f", "±": ".4f", "sd": ".4f", "change": "+.1%", "p": P_VALUE}
    values = attrgetter("mean", "margin", "seed_deviation", "change", "p_holm", "verdict")
    return Table(
        title, columns | {"verdict": TEXT}, [[row.label, len(row.seeds), *values(row[metric])] for row in scores]
    )
