"""Nested settings that `config.override` cannot take, because they hold lists of sections or names with dots."""

from typing import Any

from pydantic import ValidationError

from dist_iova.config import Section
from dist_iova.errors import InputError


def checked[S: Section](kind: type[S], tree: Any, source: object, manual: str = "docs/study.md") -> S:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part)) or "the content"
        wanted = problem["msg"].removeprefix("Value error, ")
        found = {"missing": "is missing", "extra_forbidden": "is not a known key"}.get(
            problem["type"], f"is {problem['input']!r}: {wanted[0].lower()}{wanted[1:]}"
        )
        raise InputError(f"In {source}, {place} {found}. {manual} gives the format.") from None
