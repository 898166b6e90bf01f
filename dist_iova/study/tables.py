"""Tables of results, as text, CSV, Markdown and LaTeX. Labels, ids and titles stay text in each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from dist_iova.serving.output import spelt_for, write_tables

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
        return "\n".join([self.title, *("  ".join(row).rstrip() for row in self._aligned(str))])

    def as_markdown(self) -> str:
        head, *body = self._aligned(lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text))
        rule = [
            "-" * (len(cell) - 1) + (":" if kind else "-")
            for cell, kind in zip(head, self.columns.values(), strict=True)
        ]
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))

    def as_latex(self) -> str:
        """For the booktabs package."""
        head, *body = (" & ".join(row) + r" \\" for row in self._aligned(_latex))
        sides = "".join("r" if kind else "l" for kind in self.columns.values())
        lines = (
            rf"\begin{{tabular}}{{{sides}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        )
        return "\n".join(lines) + "\n"

    def write_csv(self, path: Path) -> None:
        """Numbers in full, and no marks."""
        columns = {}
        for place, (heading, kind) in enumerate(self.columns.items()):
            values = [row[place] for row in self.rows]
            columns[heading] = pa.array(values) if kind else spelt_for(path, pa.array(values, pa.large_string()))[0][0]
        write_tables(path, [pa.table(columns)])

    def _aligned(self, escape: Callable[[str], str]) -> list[list[str]]:
        cells = [[escape(cell) for cell in row] for row in (self.columns, *self.cells())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        shapes = [f"{'>' if kind else '<'}{width}" for kind, width in zip(self.columns.values(), widths, strict=True)]
        return [list(map(format, row, shapes)) for row in cells]


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))


def _formatted(value: Any, kind: str) -> str:
    if value is None:
        return ""
    if kind == P_VALUE:
        return f"<{_LEAST_P}" if value < _LEAST_P else f"{value:.4f}"
    return one_line(format(value, kind))


def significance_table(title: str, scores: Sequence[dict[str, Any]], metric: str) -> Table:
    columns = {"model": TEXT, "seeds": "d", metric: ".4f", "±": ".4f", "sd": ".4f", "change": "+.1%", "p": P_VALUE}
    keys = "mean", "margin", "seed_deviation", "change", "p_holm"
    rows = [[row["label"], len(row["seeds"]), *map(row[metric].get, keys), verdict(row[metric])] for row in scores]
    return Table(title, columns | {"verdict": TEXT}, rows)


def verdict(figures: dict[str, Any]) -> str | None:
    if "significant" not in figures:
        return None
    return "unclear" if not figures["significant"] else "better" if figures["difference"] > 0 else "worse"
