"""Lists of ids, from a file or from Python, matched against the ids that a run knows."""

import csv
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import Location, fetched, locate
from dist_iova.storage.remote import Remote
from dist_iova.store.ids import as_text

log = logging.getLogger(__name__)


class Matched(NamedTuple):
    indices: NDArray[np.int64]  # distinct, in the order given
    unknown: int


class IdIndex:
    def __init__(self, ids: pa.Array, role: str, column: str | None = None) -> None:
        """`role` is user or item, and `column` what the log called it."""
        self.ids, self.role, self._column = ids, role, column

    @classmethod
    def of_items(cls, run: RunFolder) -> "IdIndex":
        return cls(run.item_ids, "item", run.data.columns.get("item", {}).get("name"))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {text: place for place, text in enumerate(as_text(self.ids).to_pylist())}

    def known(self, ids: Iterable[Any]) -> list[int]:
        """Distinct and rising."""
        return sorted({self._places.get(spelt(each), -1) for each in ids} - {-1})

    def match(self, given: Any, option: str, *, needed: bool) -> Matched:
        """`given` is a file, or a collection of ids or of `Path`s. If `needed`, one of the ids must be known."""
        if isinstance(given, str | os.PathLike | Remote):
            given = [locate(given)]
        if not is_collection(given):
            raise InputError(f"{option} is a {type(given).__name__}. Give a file, or a list or one column of ids.")
        given = list(given)
        if given and all(isinstance(each, Location) for each in given):
            ids = [each for file in given for each in self._read(file, option)]
            option, given = f"{option} {', '.join(map(str, given))}", ids
        places = {text: self._places.get(text, -1) for text in map(spelt, given) if text}
        indices = np.array([place for place in places.values() if place >= 0], np.int64)
        unknown = [text[:100] for text, place in places.items() if place < 0]
        if needed and not len(indices):
            found = f"has {len(unknown):,} ids, such as {unknown[0]!r}, and none is known" if unknown else "has no ids"
            raise InputError(f"{option} {found}. Give {self.role}s of the run, such as {self.ids[0].as_py()!r}.")
        if unknown:
            log.warning("%s: %d of %d ids are unknown, such as %r.", option, len(unknown), len(places), unknown[0])
        return Matched(indices, len(unknown))

    def _read(self, path: Location, option: str) -> list[Any]:
        if not path.exists() or path.is_dir():
            raise InputError(f"{option} {path} is not a file. Give a file with one id a line or, in Python, a list.")
        try:
            with fetched(path) as file:
                if path.suffix.lower() in (".parquet", ".pq"):
                    return _only_column(file)
                with file.open(encoding="utf-8-sig", newline="") as lines:
                    ids = list(filter(None, self._cells(lines, always_csv=path.suffix.lower() == ".csv")))
        except (OSError, ValueError, csv.Error) as error:
            raise InputError(
                f"{option} {path} cannot be read: {error}. Give UTF-8 text with one id a line, "
                "or a CSV or Parquet file of one column."
            ) from None
        return ids[1:] if ids and self._is_header(ids[0]) else ids

    def _cells(self, lines: Iterator[str], always_csv: bool) -> Iterator[str]:
        """A line that is a known id stands as it is. Any other may be quoted, or padded by a spreadsheet."""
        for line in lines:
            text = line.rstrip("\r\n")
            if text in self._places and not (always_csv and text.startswith('"')):
                yield text
                continue
            if text.startswith('"'):
                cells = next(csv.reader(chain([line], lines), strict=True))
                cells = list(filter(None, cells))
            else:
                cells = [cell for part in re.split("[,;\t]", text) if (cell := part.strip())]
                if len(cells) > 1 and not any(cell.strip('"') in self._places for cell in cells):
                    cells = [text]
            if len(cells) > 1:
                raise ValueError(f"the line {text[:100]!r} has {len(cells)} values (quote it if it is one id)")
            yield from cells

    def _is_header(self, text: str) -> bool:
        other = "user" if self.role == "item" else "item"
        usual = ColumnChooser(LogOptions()).recognises([other, text.removesuffix("s")])
        return text not in self._places and (usual or text == self._column or text.lower() in ("id", "ids"))


def _only_column(file: Path) -> list[Any]:
    table = pq.ParquetFile(file).read()
    names = [name for name in table.column_names if not name.startswith("__index_level_")]  # pandas' row numbers
    if len(names) != 1:
        raise ValueError(f"it has the columns {', '.join(names[:10])}")
    return list(table[names[0]].to_pylist())


def is_collection(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "columns")


def spelt(raw: Any) -> str:
    """As the log reader spells an id: a data frame's 7.0 is 7, and a missing value is no id."""
    if type(raw) in (str, int):  # the tests below are slow
        return str(raw)
    value = raw.item() if isinstance(raw, np.generic | torch.Tensor) else raw
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
