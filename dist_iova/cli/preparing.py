"""The commands that bring data in."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dist_iova.api import preparing
from dist_iova.cli.common import AsJson, given, show
from dist_iova.cli.reading import Reading, reading_options

app = typer.Typer()

_SPLITS = "auto (next-period if there are times, else per-user), next-period, per-user, temporal, held-out-users, none."


@app.command()
def fetch(
    name: Annotated[str, Argument(metavar="NAME", help="ml-100k, ml-1m, ml-10m, ml-20m or amazon-electronics.")],
    cache: Annotated[Path | None, Option(help="Where downloads are kept. Also DIST_IOVA_CACHE.")] = None,
    mirror: Annotated[str | None, Option(help="An address that serves the same files. Also DIST_IOVA_MIRROR.")] = None,
) -> None:
    """Download a public data set, and print the path of its ratings."""
    print(preparing.fetch(name, cache=cache, mirror=mirror))


@app.command()
@reading_options()
def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs, here or on S3.")],
    out: Annotated[str, Option(help="The store to make: a path, or s3://bucket/path.")],
    *,
    reading: Reading,
    min_user: Annotated[int | None, Option(help="Keep users with at least this many items.")] = None,
    min_item: Annotated[int | None, Option(help="Keep items with at least this many users.")] = None,
    split: Annotated[str | None, Option(help=_SPLITS)] = None,
    window: Annotated[str | None, Option(help="The length of each held-out period, such as 14d or 5%.")] = None,
    held_out_users: Annotated[int | None, Option(help="Users in each held-out group; by default a tenth.")] = None,
    test: Annotated[str | None, Option(help="A log of test events, in place of a share of the input.")] = None,
    continues: Annotated[
        str | None, Option(metavar="STORE", help="An earlier store, whose training events stay in training.")
    ] = None,
    items: Annotated[str | None, Option(metavar="FILE", help="A table of items, with titles or categories.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the split.")] = None,
    as_json: AsJson = False,
) -> None:
    """Filter and split logs into a store."""
    choosing = given(
        min_user=min_user, min_item=min_item, split=split, window=window, held_out_users=held_out_users, seed=seed
    )
    store = preparing.prepare(inputs, out, test=test, continues=continues, items=items, **reading, **choosing)
    show(store.summary.model_dump(exclude_unset=True), as_json)
