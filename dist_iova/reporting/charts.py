"""Charts as SVG images, narrow enough for a phone. Legends are left to the page, where they can wrap."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from dist_iova.reporting.content import COLOURS, Chart
from dist_iova.study.tables import one_line

_GREY, _WIDTH, _HEIGHT, _LONGEST_LABEL = "#64748b", 4.6, 2.9, 24
_STYLE = {
    "text.parse_math": False,  # a label may hold $
    "svg.fonttype": "none",
    "svg.hashsalt": "dist-iova",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#475569",
    "axes.grid": True,
    "grid.color": "#eef2f6",
    "xtick.color": "#cbd5e1",
    "ytick.color": "#cbd5e1",
    "xtick.labelcolor": "#334155",
    "ytick.labelcolor": "#334155",
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
}

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


@contextmanager
def _axes(height: float = _HEIGHT) -> Iterator[Any]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield Figure((_WIDTH, height), layout="constrained").subplots()


def _source(axes: Any) -> str:
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _short(label: str) -> str:
    """Cut a label in the middle, because those of a sweep differ at their ends."""
    half = _LONGEST_LABEL // 2
    return one_line(label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}")


def curves(
    caption: str, series: Series, x: str, y: str, *, log_x: bool = False, level: tuple[str, float] | None = None
) -> Chart:
    legend = list(zip(series, cycle(COLOURS), strict=False))
    with _axes() as axes:
        for (xs, ys), (_, colour) in zip(series.values(), legend, strict=True):
            axes.plot(xs, ys, color=colour, marker="o" if len(xs) <= 10 else "")
        if level:
            axes.axhline(level[1], color=_GREY, linestyle="--", linewidth=1)
            axes.annotate(level[0], (1, level[1]), xycoords=("axes fraction", "data"), ha="right", va="bottom")
        axes.set(xlabel=x, ylabel=y)
        if log_x:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            low, high = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        return Chart(caption, _source(axes), legend if len(series) > 1 else ())


def intervals(caption: str, rows: Mapping[str, tuple[float, float | None]], x: str, level: float | None) -> Chart:
    """Draw a value and its margin for each label."""
    values, margins = zip(*rows.values(), strict=True)
    with _rows(list(rows), x) as axes:
        if level is not None:
            axes.axvline(level, color=_GREY, linestyle="--", linewidth=1)
        axes.errorbar(values, range(len(rows)), xerr=[each or 0 for each in margins], fmt="o", color=COLOURS[0])
        return Chart(caption, _source(axes))


def bars(caption: str, rows: Mapping[str, float], x: str) -> Chart:
    with _rows(list(rows), x) as axes:
        axes.barh(range(len(rows)), list(rows.values()), 0.6, color=COLOURS[0], zorder=2)
        return Chart(caption, _source(axes))


@contextmanager
def _rows(labels: list[str], x: str) -> Iterator[Any]:
    with _axes(0.75 + 0.25 * len(labels)) as axes:
        axes.set_yticks(range(len(labels)), map(_short, labels))
        axes.set(xlabel=x, ylim=(len(labels) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        yield axes


def sweep(
    caption: str, values: Sequence[Any], means: Sequence[float], spreads: Sequence[float], x: str, y: str
) -> Chart:
    places = values if all(isinstance(value, int | float) for value in values) else range(len(values))
    with _axes() as axes:
        axes.errorbar(*zip(*sorted(zip(places, means, spreads, strict=True)), strict=True), fmt="o-", color=COLOURS[0])
        axes.set_xticks(places, [_short(str(value)) for value in values])
        axes.set(xlabel=x, ylabel=y)
        return Chart(caption, _source(axes))
