"""Tensors saved by all workers at once, a slice of the catalogue each, and read back by any number of workers."""

import re
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dist_iova.errors import DistIovaError
from dist_iova.models.base import Model
from dist_iova.ops.layers import Table
from dist_iova.parallel.group import Group
from dist_iova.runs.checksums import sealed, unsealed, verified
from dist_iova.storage.files import (
    Location,
    entries,
    read_manifest,
    reading,
    remove,
    sha256,
    staged,
    write_manifest,
)
from dist_iova.store.manifest import Record

VERSION = 2
MANIFEST = "snapshot.json"
_STORED = "/stored"  # ends the name of the mask of the rows that a table stores


class Tensors(NamedTuple):
    narrow: dict[str, Tensor]  # the same on every worker
    wide: dict[str, Tensor]  # a row for each item in `held`
    held: range
    items: int

    @classmethod
    def of(cls, model: Model) -> "Tensors":
        narrow = model.state_dict()
        tables = (f"{name}.values" for name, module in model.named_modules() if isinstance(module, Table))
        return cls(narrow, {name: narrow.pop(name) for name in tables}, model.catalogue.held, model.catalogue.items)

    def rows(self, name: str, items: range) -> Tensor:
        return self.wide[name][items.start - self.held.start : items.stop - self.held.start]

    def cloned(self) -> "Tensors":
        narrow, wide = ({name: tensor.clone() for name, tensor in part.items()} for part in (self.narrow, self.wide))
        return self._replace(narrow=narrow, wide=wide)


class Part(Record):
    """One worker's file, with the rows of the items from `start` to `stop`. The first also has the narrow tensors."""

    file: str
    start: int
    stop: int
    sha256: str


@dataclass(frozen=True)
class Snapshot[Notes: Record]:
    """A folder of tensors. It exists once its manifest does, which is written last and removed first."""

    path: Location
    parts: list[Part]
    notes: Notes

    @staticmethod
    def open[N: Record](path: Location, notes: type[N]) -> "Snapshot[N]":
        with reading(path / MANIFEST, TypeError, AttributeError):
            if not (path / MANIFEST).is_file():
                raise FileNotFoundError("no such file")
            fields = unsealed(read_manifest(path, "snapshot", VERSION, "train"))
            return Snapshot(path, [Part(**part) for part in fields["parts"]], notes.model_validate(fields["notes"]))

    @staticmethod
    def begun_in(folder: Location) -> list[Location]:
        """Return the snapshots in `folder`, whole or not, oldest first. Whatever else is there is the user's."""
        return [path for path in entries(folder) if re.fullmatch(r"epoch-\d+(-batch-\d+)?", path.name)]

    @staticmethod
    def complete_in(folder: Location) -> list[Location]:
        return [path for path in Snapshot.begun_in(folder) if path.is_dir() and (path / MANIFEST).is_file()]

    @staticmethod
    def remove(path: Location) -> None:
        if path.is_dir():
            remove(path / MANIFEST)
        remove(path)

    @classmethod
    def write(cls, path: Location, tensors: Tensors, notes: Record, group: Group) -> None:
        def clear() -> None:
            with saving(path):
                cls.remove(path)

        def write_part() -> Part:
            mine, file = group.slice_of(tensors.items), f"part-{group.rank:05}.safetensors"
            rows = {key: kept for name in tensors.wide for key, kept in _compact(name, tensors.rows(name, mine))}
            with saving(path), staged(path / file) as draft:
                usual = draft.with_name("usual")
                usual.touch()
                save_file(rows | (tensors.narrow if group.is_leader else {}), draft)
                shutil.copymode(usual, draft)  # safetensors would leave it readable by its owner alone
                return Part(file=file, start=mine.start, stop=mine.stop, sha256=sha256(draft))

        def commit() -> None:
            fields = {"parts": [part.model_dump() for part in parts], "notes": notes.model_dump()}
            with saving(path):
                write_manifest(path, "snapshot", VERSION, sealed(fields))

        group.run_on_leader(clear)
        try:
            parts = group.run_on_all(write_part)
            group.run_on_leader(commit)
        except DistIovaError:
            if group.is_leader:
                with suppress(DistIovaError):
                    clear()
            raise

    def verify(self, items: range) -> None:
        for _ in self._files(items):
            pass

    def read_into(self, tensors: Tensors) -> None:
        for part, file in self._files(tensors.held):
            common = range(max(part.start, tensors.held.start), min(part.stop, tensors.held.stop))
            with reading(self.path / part.file, SafetensorError):
                if part is self.parts[0]:
                    with safe_open(file, "pt") as stored:
                        for name, tensor in tensors.narrow.items():
                            tensor.copy_(stored.get_tensor(name))
                for name in tensors.wide if common else ():
                    # Mapped anew for each table, so that the pages already copied do not stay resident.
                    with safe_open(file, "pt") as stored:
                        rows = _expanded(stored, name)[common.start - part.start : common.stop - part.start]
                        tensors.rows(name, common).copy_(rows)

    def chunks(self, names: Container[str], items: range) -> Iterator[tuple[str, int, Tensor]]:
        """Yield each stored chunk of those tensors, mapped, after its name and the item that its first row stands for.

        Parts that have none of `items` are passed over, but for the first.
        """
        for part, file in self._files(items):
            with reading(self.path / part.file, SafetensorError), safe_open(file, "pt") as stored:
                for name in filter(names.__contains__, stored.keys()):
                    yield name, part.start, _expanded(stored, name)

    def _files(self, items: range) -> Iterator[tuple[Part, Path]]:
        """Yield the parts that a holder of `items` needs, each with its checked file."""
        for part in self.parts:
            if part is self.parts[0] or max(part.start, items.start) < min(part.stop, items.stop):
                with verified(self.path / part.file, part.sha256) as file:
                    yield part, file


def _compact(name: str, table: Tensor) -> list[tuple[str, Tensor]]:
    """Leave out a table's rows of zeros, if they are most of it."""
    if table.dim() == 2 and table.numel():
        stored = (table.amax(1) != 0) | (table.amin(1) != 0)
        if 2 * stored.sum() < len(table):
            return [(name, table[stored]), (name + _STORED, stored)]
    return [(name, table)]


def _expanded(file: safe_open, name: str) -> Tensor:
    """Return a stored tensor, mapped, or a copy of it that has its rows of zeros again."""
    tensor: Tensor = file.get_tensor(name)
    if name + _STORED not in file.keys():  # noqa: SIM118  # it is no dict
        return tensor
    stored = file.get_tensor(name + _STORED)
    # NumPy's zeros take no memory until they are written.
    whole = torch.from_numpy(np.zeros((len(stored), tensor.shape[1]), tensor.numpy().dtype))
    return whole.index_copy_(0, stored.nonzero()[:, 0], tensor)


@contextmanager
def saving(path: Location) -> Iterator[None]:
    """Report a failure to write `path`, which belongs to a run in progress."""
    try:
        yield
    except (OSError, SafetensorError, DistIovaError) as error:
        cause = error.__cause__ or error
        raise DistIovaError(
            f"Cannot save {path}: {str(getattr(cause, 'strerror', None) or cause).rstrip('.')}. "
            "What was saved before is whole: mend the cause, and continue with --resume."
        ) from None
