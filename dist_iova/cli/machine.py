"""The commands that measure and check the machines."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dist_iova.cli.common import AsJson, Model, Overrides, Recipe, Workers, given, show
from dist_iova.errors import DistIovaError

app = typer.Typer()


@app.command()
def bench(
    data: Annotated[
        str, Argument(metavar="DATA", help="A store, or a synthetic shape: ml-1m, small-sparse, ml-20m, msd, wide.")
    ] = "ml-1m",
    overrides: Overrides = None,
    model: Model = None,
    config: Recipe = None,
    epochs: Annotated[int, Option(min=1, help="Whole epochs to time.")] = 3,
    users: Annotated[int | None, Option(min=1, help="Use only this many of the users.")] = None,
    workers: Workers = "1",
    yardstick: Annotated[Path | None, Option(help="The dense baseline's script, to time beside ours.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time training and ranking by phase."""
    from dist_iova.config import parse_overrides
    from dist_iova.tools import bench

    training = given(model=model, config=config, settings=parse_overrides(overrides or []), workers=workers)
    show(bench.bench(data, epochs=epochs, users=users, yardstick=yardstick, **training), as_json)


@app.command()
def doctor(
    words: Annotated[
        list[str] | None, Argument(metavar="[DATA] [KEY=VALUE]...", help="A store and settings, as `train` would get.")
    ] = None,
    out: Annotated[str | None, Option(help="Check that every worker can write here.")] = None,
    model: Model = None,
    config: Recipe = None,
    workers: Workers = "1",
    as_json: AsJson = False,
) -> None:
    """Check versions, devices, kernels, collectives, storage and memory."""
    from dist_iova.config import gather_changes, parse_overrides
    from dist_iova.tools import doctor

    words = words or []
    data = words.pop(0) if words and not re.match(r"\w+\.[\w.]+=", words[0]) else None
    report = doctor.doctor(data, out, gather_changes(config, model, parse_overrides(words)), workers)
    show(report if as_json else {**report, "problems": len(report["problems"])}, as_json)
    if report["problems"]:
        raise DistIovaError("\n".join(report["problems"]))


@app.command()
def dashboard(
    entity: Annotated[str, Option(help="The W&B user or team.")],
    project: Annotated[str, Option(help="As tracking.project.")] = "dist-iova",
) -> None:
    """Save a W&B view of throughput, workers, losses and validation, and print its address."""
    from dist_iova.tools.dashboard import publish

    print(publish(entity, project))
