"""Matches ids, from a file or from Python, against those that a run knows."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import Location, locate
from dist_iova.store.ids import as_text

log = logging.getLogger(__name__)

_SURELY_FOREIGN = 10  # so many ids, none of them known, are of another scheme


class Matched(NamedTuple):
    indices: NDArray[np.int64]  # distinct, in the order given
    unknown: int


class IdIndex:
    def __init__(self, ids: pa.Array, role: str, column: str | None = None) -> None:
        """`role` is user or item, and `column` what the log called it."""
        self.ids, self.role, self._column = ids, role, column
        self.warns = True  # of unknown ids

    @classmethod
    def of_run(cls, run: RunFolder, role: str, ids: pa.Array) -> "IdIndex":
        return cls(ids, role, run.data.columns.get(role, {}).get("name"))

    @cached_property
    def listed(self) -> list[Any]:
        return list(self.ids.to_pylist())

    @cached_property
    def _places(self) -> dict[str, int]:
        return {text: place for place, text in enumerate(as_text(self.ids).to_pylist())}

    def places(self, ids: Iterable[Any]) -> list[int]:
        """Returns each id's index, or -1. As in a log, `50.0` stands for `50` if only one of them is known."""
        places = self._places
        return [
            places[text] if text in places else places.get(text[:-2] if text.endswith(".0") else f"{text}.0", -1)
            for text in map(spelt, ids)
        ]

    def match(self, given: Any, option: str, *, needed: bool) -> Matched:
        """Looks up a file, or a collection of ids or of `Path`s. If `needed`, one of the ids must be known."""
        if isinstance(given, str | os.PathLike | Location):
            given = [locate(given)]
        if not is_collection(given) or isinstance(given, Mapping):
            raise InputError(f"{option} is a {type(given).__name__}. Give a file, or a list or one column of ids.")
        given = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else list(given)
        if given and all(isinstance(each, Location) for each in given):
            from dist_iova.ingest.id_lists import read_id_list

            option = f"{option} {', '.join(map(str, given))}"
            given = read_id_list(given, self.role, self._column, self.ids).to_pylist()
        places = {text: self._places.get(text, -1) for text in map(spelt, given) if text}
        indices = np.array([place for place in places.values() if place >= 0], np.int64)
        unknown = [text for text, place in places.items() if place < 0]
        self._refuse_misspelt(unknown, option, any_known=len(indices) > 0)
        if not len(indices) and (needed or len(unknown) >= _SURELY_FOREIGN):
            found = f"{len(unknown):,} ids, such as {unknown[0][:100]!r}, and none is known" if unknown else "no ids"
            raise InputError(f"{option} has {found}. Give {self.role}s of the run, such as {self.ids[0].as_py()!r}.")
        if unknown and self.warns:
            log.warning(
                "%s: %d of %d ids are unknown, such as %r.", option, len(unknown), len(places), unknown[0][:100]
            )
        return Matched(indices, len(unknown))

    def _refuse_misspelt(self, unknown: list[str], option: str, any_known: bool) -> None:
        """Where the known ids themselves differ only by spelling, a list that has some of them is taken as it is."""
        if not unknown or (any_known and len(self._by_stem) < len(self._places)):
            return
        for text in unknown:
            if known := self._by_stem.get(_stem(text)):
                raise InputError(
                    f"{option} has the unknown id {text[:100]!r}, where the run has the {self.role} {known[:100]!r}. "
                    "Spell it as the log does or, if it is another one, remove it."
                )

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        return {_stem(text): text for text in self._places}


def _stem(text: str) -> str:
    """Returns an id without what a spreadsheet or a data frame changes: case, spaces, a sign, and zeros at its ends."""
    return re.sub(r"(?<=\d)\.0+$", "", text.strip()).lstrip("'+0").casefold()


def id_array(ids: Iterable[Any]) -> pa.Array:
    """Returns the ids in their own type or, where they have no one type, as text."""
    ids = list(ids)
    try:
        return pa.array(ids)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array(map(spelt, ids))


def is_collection(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "columns")


def spelt(raw: Any) -> str:
    """Returns an id as the log reader spells it: a data frame's 7.0 is 7, and a missing value is no id."""
    if type(raw) in (str, int):  # the tests below are slow
        return str(raw)
    value = raw.item() if isinstance(raw, np.generic | torch.Tensor) else raw
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    if is_collection(value):
        raise InputError(f"{str(value)[:100]} is not an id. Give each id as a string or a whole number.")
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
