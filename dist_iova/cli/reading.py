"""The options that say how a log is read."""

from typing import Annotated

from typer import Option

Column = Annotated[str | None, Option(metavar="COL", help="A name or a 0-based position.")]
Format = Annotated[str | None, Option(help="csv, tsv, jsonl, lists or parquet, where the file does not show it.")]
Separator = Annotated[str | None, Option(help="The separator, where it is not found.")]
Encoding = Annotated[str | None, Option(help="Such as cp1252 or utf-16. The default is utf-8.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")]
Trim = Annotated[bool | None, Option("--trim/--no-trim", help="Whether spaces around an id are dropped.")]
MinRating = Annotated[float | None, Option(help="Keep events rated at least this.")]
