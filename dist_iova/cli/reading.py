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
