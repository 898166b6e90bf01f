"""The `dist-iova` command. Results go to standard output, and progress to standard error."""

import json
import logging
import os
import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dist_iova import api
from dist_iova.errors import DistIovaError

app = typer.Typer(
    help="Train variational-autoencoder recommenders, from a laptop to a GPU cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Places are text, because they may be s3:// addresses.
Run = Annotated[str, Argument(metavar="RUN", help="A folder made by `train`.")]
Workers = Annotated[
    str, Option(metavar="N", help="1 runs in this process; more run under Ray Train. MIN:MAX is elastic.")
]
Layout = Annotated[str, Option(help="auto, users (each worker holds the whole model) or items (a slice each).")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Model = Annotated[
    str | None, Option(help="iova (the default), mult-vae, ease, wmf, ...; an unknown name lists them all.")
]
Recipe = Annotated[str | None, Option(help="A YAML file of settings, or a shipped recipe's name.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.epochs=50.")]
Column = Annotated[str | None, Option(metavar="COL", help="A name or a 0-based position.")]
Format = Annotated[str | None, Option(help="csv, tsv or parquet, where the file's ending does not say.")]
Separator = Annotated[str | None, Option(help="The separator, where it is not found.")]
Encoding = Annotated[str | None, Option(help="Such as cp1252 or utf-16. The default is utf-8.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")]
Trim = Annotated[bool | None, Option("--trim/--no-trim", help="Whether spaces around an id are dropped.")]
MinRating = Annotated[float | None, Option(help="Keep events rated at least this.")]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _show(result: Mapping[str, Any], as_json: bool) -> None:
    from dist_iova.config import flatten

    if as_json:
        print(json.dumps(result))
        return
    lines = {name: value for name, value in flatten(result) if value is not None}
    for name, value in lines.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            value = f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"
        print(f"{name:{max(map(len, lines))}}  {value}")


def _show_metrics(metrics: Mapping[str, float]) -> None:
    from dist_iova.config import CUTOFFS

    print(f"Test split: {metrics['users']:,} users ({metrics['skipped_users']:,} more have nothing held out)")
    print(" " * 14 + "".join(f"{f'@{k}':>8}" for k in CUTOFFS))
    for name in dict.fromkeys(key.partition("@")[0] for key in metrics if "@" in key):
        print(f"{name:14}" + "".join(f"{metrics[f'{name}@{k}']:8.4f}" for k in CUTOFFS))
    if "rmse" in metrics:
        print(f"{'rmse':14}{metrics['rmse']:8.4f}")


@app.command()
def demo(out: Annotated[Path, Option(help="The run folder to make.")], workers: Workers = "1") -> None:
    """Run the whole job on built-in synthetic data."""
    from dist_iova.study.demo import LISTS, run_demo

    _show_metrics(run_demo(out, workers))
    print(f"The data are synthetic: each user mostly follows one genre. The lists are in {out / LISTS}.")


@app.command()
def prepare(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="CSV, TSV or Parquet logs.")],
    out: Annotated[str, Option(help="The store to make: a path, or s3://bucket/path.")],
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    format: Format = None,
    sep: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    trim: Trim = None,
    min_rating: MinRating = None,
    min_user: Annotated[int | None, Option(help="Keep users with at least this many events.")] = None,
    min_item: Annotated[int | None, Option(help="Keep items with at least this many events.")] = None,
    split: Annotated[str | None, Option(help="per-user (80/10/10, the default), held-out-users or none.")] = None,
    held_out_users: Annotated[int | None, Option(help="In each group. The default is a tenth, up to 10,000.")] = None,
    test: Annotated[Path | None, Option(help="A log of test events, in place of a random tenth.")] = None,
    seed: Annotated[int | None, Option(help="Of the split.")] = None,
    as_json: AsJson = False,
) -> None:
    """Filter and split logs into a store."""
    reading = _given(
        user=user, item=item, rating=rating, format=format, sep=sep, encoding=encoding, header=header, trim=trim
    )
    choosing = _given(min_rating=min_rating, min_user=min_user, min_item=min_item, split=split, seed=seed)
    choosing |= _given(held_out_users=held_out_users)
    _show(api.prepare(inputs, out, test=test, **reading, **choosing).summary, as_json)


@app.command()
def train(
    data: Annotated[str, Argument(metavar="DATA", help="A store made by `prepare`.")],
    out: Annotated[str, Option(help="The run folder to make: a path, or s3://bucket/path.")],
    overrides: Overrides = None,
    model: Model = None,
    config: Recipe = None,
    workers: Workers = "1",
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, or start it.")] = False,
) -> None:
    """Train a model, and keep the weights that validate best."""
    from dist_iova.config import parse_overrides

    settings = parse_overrides(overrides or [])
    run = api.train(data, out, model=model, config=config, settings=settings, workers=workers, resume=resume)
    records, metric, events = run.metrics(), run.config["train"]["metric"], run.data["summary"]
    score = records[run.best_epoch - 1].get(f"validation/{metric}")
    print(
        f"{out} holds epoch {run.best_epoch} of {len(records)}"
        + ("." if score is None else f": validation {metric} {score:.4f}.")
    )
    print(
        f"Its weights have seen the {events['train']:,} training events, "
        f"and none of the {events['validation']:,} validation and {events['test']:,} test events."
    )


@app.command()
def evaluate(
    run: Run,
    data: Annotated[str | None, Option(help="The run's store, if it has moved.")] = None,
    workers: Workers = "1",
    device: Device = "auto",
    layout: Layout = "auto",
    as_json: AsJson = False,
) -> None:
    """Score a run on its test split, ranking the whole catalogue."""
    metrics = api.evaluate(run, data=data, workers=workers, device=device, layout=layout)
    _show(metrics, as_json) if as_json else _show_metrics(metrics)


@app.command()
def recommend(
    run: Run,
    out: Annotated[str, Option(help="A .parquet or .csv file to make.")],
    k: Annotated[int, Option("-k", help="Items for each user.")] = 10,
    data: Annotated[str | None, Option(help="Serve the users of this store.")] = None,
    history: Annotated[list[Path] | None, Option(help="Serve the users of this log, from it alone.")] = None,
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    format: Format = None,
    sep: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    trim: Trim = None,
    min_rating: MinRating = None,
    workers: Workers = "1",
    device: Device = "auto",
    layout: Layout = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out, once the new file is whole.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write each user's best unseen items."""
    reading = _given(
        user=user, item=item, rating=rating, format=format, sep=sep, encoding=encoding, header=header, trim=trim
    )
    reading |= _given(min_rating=min_rating, data=data, history=history or None, layout=layout)
    _show(api.recommend(run, out, k, workers=workers, device=device, overwrite=overwrite, **reading), as_json)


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
    from dist_iova.study import bench

    training = _given(model=model, config=config, settings=parse_overrides(overrides or []), workers=workers)
    _show(bench.bench(data, epochs=epochs, users=users, yardstick=yardstick, **training), as_json)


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
    from dist_iova.study import doctor

    words = words or []
    data = words.pop(0) if words and not re.match(r"\w+\.[\w.]+=", words[0]) else None
    report = doctor.doctor(data, out, gather_changes(config, model, parse_overrides(words)), workers)
    _show(report if as_json else report | {"problems": len(report["problems"])}, as_json)
    if report["problems"]:
        raise DistIovaError("\n".join(report["problems"]))


@app.command()
def dashboard(
    entity: Annotated[str, Option(help="The W&B user or team.")],
    project: Annotated[str, Option(help="As tracking.project.")] = "dist-iova",
) -> None:
    """Save a W&B view of throughput, workers, losses and validation, and print its address."""
    from dist_iova.study.dashboard import publish

    print(publish(entity, project))


def main() -> None:
    logging.getLogger("dist_iova").handlers = [logging.StreamHandler()]
    logging.getLogger("dist_iova").setLevel(logging.INFO)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115  # under torchrun, one rank prints the result
    # So that a scheduler's SIGTERM, like Ctrl-C, removes partial output.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="dist-iova")
    except (DistIovaError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, DistIovaError) else 1)
