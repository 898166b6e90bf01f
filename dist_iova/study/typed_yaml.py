"""Nested settings that `config.override` cannot take, because they hold lists of sections or names with dots."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dist_iova.config import S
from dist_iova.errors import InputError


def read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from None


def checked(kind: type[S], tree: Any, source: object) -> S:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part)) or "the content"
        wanted = problem["msg"].removeprefix("Value error, ")
        found = {"missing": "is missing", "extra_forbidden": "is not a known key"}.get(
            problem["type"], f"is {problem['input']!r}: {wanted[0].lower()}{wanted[1:]}"
        )
        raise InputError(f"In {source}, {place} {found}. docs/study.md gives the format.") from None
