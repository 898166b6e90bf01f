"""The commands that bring data in."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dist_iova.api import preparing
from dist_iova.cli.common import AsJson, given, show
from dist_iova.cli.reading import Column, Encoding, Format, Header, MinRating, Separator, Trim

app = typer.Typer()


@app.command()
def fetch(
    name: Annotated[str, Argument(metavar="NAME", help="ml-100k, ml-1m, ml-10m, ml-20m or amazon-electronics.")],
    cache: Annotated[Path | None, Option(help="Where downloads are kept. Also DIST_IOVA_CACHE.")] = None,
    mirror: Annotated[str | None, Option(help="An address that serves the same files. Also DIST_IOVA_MIRROR.")] = None,
) -> None:
    """Download a public data set, and print the path of its ratings."""
    print(preparing.fetch(name, cache=cache, mirror=mirror))


@app.command()
def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs, here or on S3.")],
    out: Annotated[str, Option(help="The store to make: a path, or s3://bucket/path.")],
    user: Column = None,
    item: Column = None,
    rating: Column = None,
    time: Column = None,
    time_format: Annotated[str | None, Option(help="Such as %d/%m/%Y, where a date could mean two days.")] = None,
    format: Format = None,
    sep: Separator = None,
    encoding: Encoding = None,
    header: Header = None,
    trim: Trim = None,
    min_rating: MinRating = None,
    min_user: Annotated[int | None, Option(help="Keep users with at least this many events.")] = None,
    min_item: Annotated[int | None, Option(help="Keep items with at least this many events.")] = None,
    split: Annotated[str | None, Option(help="per-user (the default), temporal, held-out-users or none.")] = None,
    held_out_users: Annotated[int | None, Option(help="In each group. The default is a tenth, up to 10,000.")] = None,
    test: Annotated[str | None, Option(help="A log of test events, in place of a random tenth.")] = None,
    continues: Annotated[
        str | None, Option(metavar="STORE", help="An earlier store, whose events keep their part.")
    ] = None,
    seed: Annotated[int | None, Option(help="Of the split.")] = None,
    as_json: AsJson = False,
) -> None:
    """Filter and split logs into a store."""
    reading = given(
        user=user, item=item, rating=rating, format=format, sep=sep, encoding=encoding, header=header, trim=trim
    )
    choosing = given(min_rating=min_rating, min_user=min_user, min_item=min_item, split=split, seed=seed)
    choosing |= given(held_out_users=held_out_users, time=time, time_format=time_format)
    show(
        preparing.prepare(inputs, out, test=test, continues=continues, **reading, **choosing).summary.model_dump(
            exclude_unset=True
        ),
        as_json,
    )
