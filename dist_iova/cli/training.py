"""The commands that make a run and score it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dist_iova import api
from dist_iova.cli.common import (
    AsJson,
    Device,
    Layout,
    Model,
    Overrides,
    Recipe,
    Run,
    Unfinished,
    Workers,
    show,
    show_metrics,
)

app = typer.Typer()


@app.command()
def demo(out: Annotated[Path, Option(help="The run folder to make.")], workers: Workers = "1") -> None:
    """Run the whole job on built-in synthetic data."""
    from dist_iova.tools.demo import LISTS, run_demo

    show_metrics(run_demo(out, workers))
    print(f"The data are synthetic: each user mostly follows one genre. The lists are in {out / LISTS}.")


@app.command()
def train(
    data: Annotated[str, Argument(metavar="DATA", help="A store made by `prepare`.")],
    out: Annotated[str, Option(help="The run folder to make: a path, or s3://bucket/path.")],
    overrides: Overrides = None,
    model: Model = None,
    config: Recipe = None,
    workers: Workers = "1",
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, or start it.")] = False,
    warm_start: Annotated[
        str | None, Option(metavar="RUN", help="Start from this run's weights and settings, matched by id.")
    ] = None,
    refit: Annotated[
        bool | None, Option(help="Then go on training on all of the input, for serving. It is the default.")
    ] = None,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Let --warm-start take a run that did not finish.")
    ] = False,
) -> None:
    """Train a model, and keep the weights that validate best."""
    from dist_iova.config import parse_overrides

    settings = parse_overrides(overrides or [])
    run = api.train(
        data,
        out,
        model=model,
        config=config,
        settings=settings,
        workers=workers,
        resume=resume,
        warm_start=warm_start,
        refit=refit,
        unfinished=unfinished,
    )
    records, metric, events = run.metrics(), run.config.train.metric, run.served.data.summary
    score = run.best_record().get(f"validation/{metric}")
    print(
        f"{out} holds epoch {run.best_epoch} of {len(records)}"
        + ("." if score is None else f": validation {metric} {score:.4f}.")
    )
    if run.served is not run:
        print(f"Its refit, which `recommend` uses, has seen all {events.train:,} events of the input.")
        return
    print(
        f"Its weights have seen the {events.train:,} training events, "
        f"and {'none' if run.clean else 'through the warm start perhaps some'} "
        f"of the {events.validation:,} validation and {events.test:,} test events."
    )


@app.command()
def evaluate(
    run: Run,
    repeats: Annotated[
        bool, Option("--repeats", help="Keep users' earlier items in the lists and in the truth.")
    ] = False,
    periods: Annotated[
        int, Option(metavar="N", help="Score the last N test periods. Each earlier one trains a run of its own.")
    ] = 1,
    data: Annotated[str | None, Option(help="The run's store, if it has moved.")] = None,
    workers: Workers = "1",
    device: Device = "auto",
    layout: Layout = "auto",
    unfinished: Unfinished = False,
    as_json: AsJson = False,
) -> None:
    """Score a run on its test split, ranking the whole catalogue, beside simple baselines."""
    metrics = api.evaluate(
        run,
        repeats=repeats,
        periods=periods,
        data=data,
        workers=workers,
        device=device,
        layout=layout,
        unfinished=unfinished,
    )
    show(metrics, as_json) if as_json else show_metrics(metrics)
