"""The options that say how a log is read."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from dist_iova.ingest.options import ReadingFields

Reading = dict[str, Any]  # the reading options that were given, by their Python names
type Command = Callable[..., None]


def reading_options(*names: str) -> Callable[[Command], Command]:
    """Give a command these reading options, or all of them, in place of its keyword parameter `reading`."""
    fields = inspect.get_annotations(ReadingFields)
    added = [_parameter(name, *get_args(fields[name])) for name in names or fields]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> None:
            values = {option.name: arguments.pop(option.name) for option in added}
            command(**arguments, reading={name: value for name, value in values.items() if value not in (None, [])})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "reading"]
        gathered.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        gathered.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return gathered

    return decorate


def _parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
    """Return a field as Typer takes it. A list or a mapping is an option that can be given several times."""
    flag, kinds = "--" + name.replace("_", "-"), {get_origin(each) or each for each in get_args(kind)}
    typed: Any
    if bool in kinds:
        typed, option = bool | None, Option(f"{flag}/--no-{flag[2:]}", help=text)
    elif dict in kinds:
        typed, option = list[str] | None, Option(flag.removesuffix("s"), metavar="NAME=NUMBER", help=text)
    else:
        typed = list[str] | None if list in kinds else float | None if float in kinds else str | None
        option = Option(flag, metavar="COL" if int in kinds else None, help=text)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[typed, option])


Column = Annotated[str | None, Option(metavar="COL", help="A name or a 0-based position.")]
Format = Annotated[str | None, Option(help="csv, tsv, jsonl, lists or parquet, where the file does not show it.")]
Separator = Annotated[str | None, Option(help="The separator, where it is not found.")]
Encoding = Annotated[str | None, Option(help="Such as cp1252 or utf-16. The default is utf-8.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")]
Trim = Annotated[bool | None, Option("--trim/--no-trim", help="Whether spaces around an id are dropped.")]
MinRating = Annotated[float | None, Option(help="Keep events rated at least this.")]
