"""`nightly` and `rollback`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dist_iova.publishing import interface

app = typer.Typer()


@app.command()
def nightly(
    job: Annotated[Path, Argument(metavar="JOB.yaml", help="The log, the root, and any settings.")],
    fresh: Annotated[bool, Option("--fresh", help="Train from nothing instead of from last night's run.")] = False,
) -> None:
    """Prepare, train and recommend, and publish the lists if they pass the quality gate."""
    print(interface.nightly(job, fresh=fresh).model_dump_json())


@app.command()
def rollback(root: Annotated[str, Argument(metavar="ROOT", help="The root of a nightly job.")]) -> None:
    """Publish again the night before the current one."""
    print(interface.rollback(root).model_dump_json())
