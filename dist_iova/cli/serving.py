"""The commands that serve from a run."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from dist_iova import api
from dist_iova.cli.common import AsJson, Device, Layout, Run, Unfinished, Workers, given, show
from dist_iova.cli.reading import Reading, reading_options
from dist_iova.errors import InputError
from dist_iova.storage.files import Location, locate

app = typer.Typer()

Files = list[str] | None  # an option that was given twice must not lose its first file
Allow = Annotated[Files, Option(metavar="FILE", help="List only these items: one id a line.")]
Deny = Annotated[Files, Option(metavar="FILE", help="Never list these items.")]
Where = Annotated[list[str] | None, Option(metavar="COL=VALUE", help="List only the items that have this value.")]
Titles = Annotated[bool, Option("--titles", help="Add the items' titles, from `prepare --items`.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out, once the new file is whole.")]


@app.command()
@reading_options()
def recommend(
    run: Run,
    out: Annotated[str, Option(help="A .parquet or .csv file to make.")],
    k: Annotated[int, Option("-k", help="Items for each user.")] = 10,
    data: Annotated[str | None, Option(help="Serve the users of this store.")] = None,
    history: Annotated[
        Files, Option(metavar="INPUT", help="Serve the users of this log, from it alone. Quote a glob.")
    ] = None,
    allow: Allow = None,
    deny: Deny = None,
    where: Where = None,
    exclude: Annotated[Files, Option(metavar="PAIRS", help="Never list these pairs of user and item.")] = None,
    per: Annotated[str | None, Option(metavar="COL", help="A list for each value of this column of items.")] = None,
    titles: Titles = False,
    explain: Annotated[bool, Option("--explain", help="Add why each item is listed.")] = False,
    repeats: Annotated[bool, Option("--repeats", help="A user's own items may be listed.")] = False,
    workers: Workers = "1",
    device: Device = "auto",
    layout: Layout = "auto",
    overwrite: Overwrite = False,
    unfinished: Unfinished = False,
    as_json: AsJson = False,
    *,
    reading: Reading,
) -> None:
    """Write each user's best items."""
    asked = reading | given(data=data, history=history or None, exclude=exclude or None, layout=layout)
    asked |= _filters(allow, deny, where) | given(per=per, titles=titles, explain=explain)
    asked |= given(repeats=repeats, unfinished=unfinished)
    show(api.recommend(run, out, k, workers=workers, device=device, overwrite=overwrite, **asked), as_json)


@app.command()
def similar(
    run: Run,
    given_ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="The default is all of them.")] = None,
    ids: Annotated[Files, Option(metavar="FILE", help="A file of ids, one a line, in place of ID.")] = None,
    out: Annotated[str | None, Option(help="A .parquet or .csv file to make. The default is to print CSV.")] = None,
    k: Annotated[int, Option("-k", help="Neighbours for each.")] = 10,
    users: Annotated[bool, Option("--users", help="Find similar users, not items.")] = False,
    data: Annotated[str | None, Option(help="With --users, compare the users of this store.")] = None,
    allow: Allow = None,
    deny: Deny = None,
    where: Where = None,
    titles: Titles = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
    unfinished: Unfinished = False,
    as_json: AsJson = False,
) -> None:
    """Find the items most like each item, or the users most like each user."""
    if given_ids and ids:
        raise InputError(f"Both the id {given_ids[0]!r} and --ids were given. Give ids in one way.")
    if as_json and out is None:
        raise InputError("--json prints counts, but the lists themselves would be printed. Give --out for them.")
    asked = given(ids=given_ids or _located(ids), users=users, data=data, titles=titles) | _filters(allow, deny, where)
    summary = api.similar(run, out, k, device=device, overwrite=overwrite, unfinished=unfinished, **asked)
    if out is not None:
        show(summary, as_json)


@app.command()
def export(
    run: Run,
    out: Annotated[str, Option(help="The folder to make: a path, or s3://bucket/path.")],
    only: Annotated[
        list[str] | None, Option(help="items, users or onnx. The default is all that the model has.")
    ] = None,
    data: Annotated[str | None, Option(help="Export the users of this store.")] = None,
    device: Device = "auto",
    unfinished: Unfinished = False,
    as_json: AsJson = False,
) -> None:
    """Write item and user vectors, and an ONNX model."""
    show(api.export(run, out, only=only, data=data, device=device, unfinished=unfinished), as_json)


@app.command()
def serve(
    source: Annotated[
        str, Argument(metavar="RUN|ROOT", help="A run, or a nightly root whose published run to follow.")
    ],
    host: Annotated[str, Option(help="Any address but loopback needs a secret in DIST_IOVA_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    data: Annotated[str | None, Option(help="Look users up in this store.")] = None,
    allow: Allow = None,
    deny: Deny = None,
    where: Where = None,
    device: Device = "auto",
    unfinished: Unfinished = False,
) -> None:
    """Answer requests for lists and similar items over HTTP."""
    filters = _filters(allow, deny, where)
    api.serve(source, host=host, port=port, data=data, device=device, unfinished=unfinished, **filters)


def _filters(allow: Files, deny: Files, where: list[str] | None) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    for condition in where or ():
        column, equals, value = condition.partition("=")
        if not equals:
            raise InputError(f"--where is {condition!r}. Give a column and a value, such as category=Toys.")
        values.setdefault(column, []).append(value)
    return given(allow=_located(allow), deny=_located(deny), where=values or None)


def _located(files: Files) -> list[Location] | None:
    return list(map(locate, files)) if files else None
