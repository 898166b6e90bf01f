"""The commands that serve from a run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dist_iova import api
from dist_iova.cli.common import AsJson, Device, Layout, Run, Workers, given, show
from dist_iova.cli.reading import Column, Encoding, Format, Header, MinRating, Separator, Trim

app = typer.Typer()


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
    reading = given(
        user=user, item=item, rating=rating, format=format, sep=sep, encoding=encoding, header=header, trim=trim
    )
    reading |= given(min_rating=min_rating, data=data, history=history or None, layout=layout)
    show(api.recommend(run, out, k, workers=workers, device=device, overwrite=overwrite, **reading), as_json)
