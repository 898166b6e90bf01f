"""Writes docs/reference.md from the commands, the settings classes and the public functions.

python scripts/reference.py
"""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main
from annotationlib import Format

import dist_iova
from dist_iova import models
from dist_iova.cli import app
from dist_iova.config import flatten
from dist_iova.serving.recommender import Recommender

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

Look up a [command](#commands), a [setting](#settings) or a [Python function](#python) here.
`python scripts/reference.py` writes this page from the code, so change the code and not the page."""
ON_SETTINGS = """## Settings

Give a setting as `KEY=VALUE` on the command line, in a `--config` file, or in `settings` in Python.
[Training](training.md#settings) explains those that all models share, and [Models](models.md) explains the others."""
ON_FUNCTIONS = """## Python

An `Address` is a path or an `s3://` address. A `Count` is a number of workers, or a range such as `(2, 8)`.
`dist_iova.load` returns a `Recommender`."""
_TYPES = {"boolean": "`true` or `false`", "string": "text", "null": "none"}
_BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}

type Schema = dict[str, Any]


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(head)
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, ["---"] * len(head), *rows))
    return "\n".join(f"| {line} |" for line in lines)


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        yield from (f"### `dist-iova {name}`", command.help)
        yield table(("Argument or option", "Default", "Meaning"), map(option, command.params))


def option(parameter: Any) -> tuple[str, str, str]:
    if parameter.param_type_name == "argument":
        name = parameter.metavar
    else:
        value = "" if parameter.is_flag else " " + (parameter.metavar or parameter.opts[0].lstrip("-").upper())
        name = " / ".join([*parameter.opts, *parameter.secondary_opts]) + value
    unset = parameter.default is None or parameter.default is False
    default = "required" if parameter.required else "" if unset else f"`{parameter.default}`"
    return f"`{name}`" + " (repeatable)" * parameter.multiple, default, parameter.help or ""


def allowed(schema: Schema) -> str:
    """Return the values that a setting's JSON schema allows, in words."""
    if "anyOf" in schema:
        return ", or ".join(map(allowed, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema["type"] == "array":
        fixed = schema.get("prefixItems")
        return f"list of {len(fixed)} × {allowed(fixed[0])}" if fixed else f"list of {allowed(schema['items'])}"
    bounds = " and ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_TYPES.get(schema['type'], schema['type'])} {bounds}".strip()


def settings_of(model: str) -> dict[str, tuple[str, str]]:
    """Return the default and the allowed values of each of a model's settings, by dotted key."""
    config, found = models.configure({"model.name": model}), {}
    root = config.model_json_schema()
    for key, default in flatten(config.model_dump(mode="json")):
        schema = root
        for name in key.split("."):
            schema = schema["properties"][name]
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        found[key] = f"`{json.dumps(default, separators=(',', ':')).strip('"')}`", allowed(schema)
    del found["model.name"]
    return found


def settings() -> Iterator[str]:
    """Yield the settings of every model, leaving out of each what the first model of its class has already shown."""
    shared = {key: row for key, row in settings_of(models.DEFAULT_MODEL).items() if not key.startswith("model.")}
    head, first = ("Key", "Default", "Values"), dict[type, str]()
    yield from ("### Every model", table(head, ((f"`{key}`", *row) for key, row in shared.items())))
    for name, kind in models.MODELS.items():
        base = first.setdefault(kind, name)
        shown = shared if base == name else settings_of(base)
        rows = [(f"`{key}`", *row) for key, row in settings_of(name).items() if shown.get(key) != row]
        yield f"### `--model {name}`"
        if base != name:
            yield f"It has the settings of `{base}`, with other defaults for these:"
        yield table(head, rows) if rows else "It has no settings of its own."


def functions() -> Iterator[str]:
    public = {f"dist_iova.{name}": getattr(dist_iova, name) for name in sorted(dist_iova.__all__, key=str.swapcase)}
    public |= {method.__qualname__: method for method in (Recommender.recommend, Recommender.similar)}
    for name, value in public.items():
        yield f"### `{name}`"
        if inspect.isfunction(value):
            signature = inspect.signature(value, annotation_format=Format.STRING)
            yield f"```py\n{value.__name__}{signature.format(max_width=100, quote_annotation_strings=False)}\n```"
        yield inspect.getdoc(value) or ""


def reference() -> str:
    parts = INTRODUCTION, "## Commands", *commands(), ON_SETTINGS, *settings(), ON_FUNCTIONS, *functions()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
