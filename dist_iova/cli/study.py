"""The commands that compare, tune and report."""

from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dist_iova.cli.common import AsJson, Model, Recipe, show
from dist_iova.cli.reading import Reading, reading_options
from dist_iova.errors import DistIovaError, InputError
from dist_iova.reporting import api as reporting
from dist_iova.study import api

app = typer.Typer()


@app.command()
def compare(
    study: Annotated[str, Argument(metavar="STUDY", help="A YAML file, or a shipped study's name.")],
    out: Annotated[str, Option(help="The study folder to make, or to go on with.")],
    data: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="A data set's log or store.")] = None,
    only_data: Annotated[list[str] | None, Option(metavar="NAME", help="Run this data set. May be repeated.")] = None,
    only_model: Annotated[list[str] | None, Option(metavar="LABEL", help="Run this entry or group. Likewise.")] = None,
    only_seed: Annotated[list[int] | None, Option(metavar="SEED", help="Run this seed. Likewise.")] = None,
    workers: Annotated[str, Option(metavar="N", help="1 runs in this process; more share the runs under Ray.")] = "1",
    as_json: AsJson = False,
) -> None:
    """Train and test models × data sets × seeds, and say which differences are significant."""
    places = {name: path for name, _, path in (word.partition("=") for word in data or ())}
    for name, path in places.items():
        if not path:
            raise InputError(f"--data is {name!r}. Write NAME=PATH, or choose a data set with --only-data.")
    result = api.compare(
        study,
        out,
        data=places,
        only_data=only_data or (),
        only_models=only_model or (),
        only_seeds=only_seed or (),
        workers=workers,
    )
    show(result, as_json) if as_json else _show_study(result)
    if result["failed"]:
        raise DistIovaError(f"{result['failed']} run(s) failed. The same command tries them again.")


def _show_study(result: dict[str, Any]) -> None:
    from dist_iova.study.scores import Summary
    from dist_iova.study.tables import METHOD, significance_table

    summary = Summary.model_validate(result)
    for data, rows in groupby(summary.scores, lambda row: row.data):
        scores = list(rows)
        for metric in summary.metrics:
            print(significance_table(data, scores, metric).as_text(), end="\n\n")
    if summary.scores:
        print(METHOD.format(reference=summary.reference))
    for run in summary.missing:
        if run.problem:
            print(f"Failed: {run.label} on {run.data}, seed {run.seed}. {run.problem}")
    if waiting := sum(not run.problem for run in summary.missing):
        print(f"{waiting} run(s) are not done yet.")


@app.command()
def tune(
    data: Annotated[str, Argument(metavar="DATA", help="A store made by `prepare`.")],
    out: Annotated[str, Option(help="The recipe to write, for `train --config`.")],
    fixed: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings that are not searched.")
    ] = None,
    model: Model = None,
    config: Recipe = None,
    trials: Annotated[int | None, Option(help="At most this many; 20 if there is no budget.")] = None,
    minutes: Annotated[float | None, Option(help="At most this long, but the first trial is always finished.")] = None,
    seed: Annotated[int, Option(help="Of the search.")] = 0,
    space: Annotated[Path | None, Option(help="A YAML file of ranges and choices, added to the model's own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Search a model's settings on the validation split, and write the best as a recipe."""
    from dist_iova.config import parse_overrides

    settings = parse_overrides(fixed or [])
    summary = api.tune(
        data, out, model=model, config=config, settings=settings, trials=trials, minutes=minutes, seed=seed, space=space
    )
    show(summary, as_json)


@app.command()
@reading_options("sep", "encoding")
def report(
    source: Annotated[str, Argument(metavar="RUN_OR_STUDY", help="A folder made by `train` or `compare`.")],
    out: Annotated[str, Option(help="The folder to make.")],
    data: Annotated[str | None, Option(help="A run's store, if it has moved.")] = None,
    reference: Annotated[str | None, Option(help="The label that a study's models are tested against.")] = None,
    titles: Annotated[Path | None, Option(help="A file whose first two columns are item ids and titles.")] = None,
    *,
    reading: Reading,
) -> None:
    """Write one HTML page on a run or a study, and its tables as CSV, Markdown and LaTeX."""
    print(reporting.report(source, out, data=data, reference=reference, titles=titles, **reading))
