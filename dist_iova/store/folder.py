"""A prepared data set on disk. Workers are given its path, and map its arrays."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.parallel.threads import map_threaded
from dist_iova.storage.files import (
    Address,
    Location,
    locate,
    read_manifest,
    reading,
    sha256,
    staged_folder,
    unseen,
    write_manifest,
)
from dist_iova.store.cache import mirrored
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE, positions, read_ids, write_ids
from dist_iova.store.manifest import StoredColumns, StoreManifest, StoreSummary, Times
from dist_iova.store.matrix import COLUMNS, TEST, VALIDATION, Matrix, Parts
from dist_iova.store.periods import unreturned

VERSION = 2
_ARRAYS = "offsets", "trained", *COLUMNS  # of a matrix, each in a file of its name
_EVENTS, _DISLIKED, _DROPPED = (
    "event_",
    "disliked_",
    "dropped_",
)  # the prefixes of the other matrices' files
_UNREACHABLE_FILE, _ITEM_TABLE_FILE = "unreachable.npy", "item_table.parquet"


def counts_of(matrix: Matrix, *, dated: bool = False) -> dict[str, Any]:
    """Returns the fields of a summary that follow from the matrix."""
    parts = {"train": matrix.training_lengths(), "validation": matrix.lengths(VALIDATION), "test": matrix.lengths(TEST)}
    ratings = () if matrix.ratings is None else matrix.in_training(matrix.ratings)
    counts: dict[str, Any] = {
        "users": matrix.users,
        "items": matrix.items,
        "interactions": len(matrix.indices),
        **{name: int(lengths.sum()) for name, lengths in parts.items()},
        "training_users": len(matrix.training_users()),
        "training_ratings": sum(int(np.isfinite(chunk).sum()) for chunk in ratings),
    }
    if (events := matrix.events) and events.times is not None:
        ends = [end for times in events.in_training(events.times) if len(times) for end in (times.min(), times.max())]
        times = Times(first=min(ends, default=0), last=max(ends, default=0), dated=dated)
        counts |= {"events": len(events.indices), "times": times}
    return counts


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Store:
    path: Location
    summary: StoreSummary
    columns: StoredColumns
    fingerprints: dict[str, str]
    # Of a view: the call that makes it from another store, and the time by which its users and items exist.
    made_by: tuple[Callable[..., "Store"], tuple[Any, ...]] | None = field(default=None, repr=False, compare=False)
    cut: float | None = None

    @classmethod
    def open(cls, address: Address) -> "Store":
        path = locate(address)
        fields = read_manifest(path, "store", VERSION, "prepare")
        with reading(path / "store.json", TypeError):
            manifest = StoreManifest.model_validate(fields)
            if fields.pop("sha256", None) not in (None, _checksum(fields)):
                raise ValueError("its checksum has changed")
            if not all(re.fullmatch(r"\w+\.\w+", name) for name in manifest.fingerprints):
                raise ValueError("it names a file outside the store")
            return cls(path.resolve(), manifest.summary, manifest.columns, manifest.fingerprints)

    @classmethod
    def write(
        cls,
        path: Location,
        matrix: Matrix,
        user_ids: pa.Array,
        item_ids: pa.Array,
        notes: dict[str, Any],
        columns: StoredColumns,
        unreachable: NDArray[np.int64] | None = None,
        *,
        dated: bool = False,
        recorded: Matrix | None = None,
        disliked: Matrix | None = None,
        dropped_users: tuple[pa.Array, Matrix] | None = None,
        item_table: pa.Table | None = None,
    ) -> "Store":
        """Write a store. `notes` join the matrix's own counts in the summary."""
        summary = StoreSummary.model_validate(counts_of(matrix, dated=dated) | notes)
        events = recorded or matrix.events
        matrices = {"": matrix, _EVENTS: events and replace(events, trained=None), _DISLIKED: disliked}
        if dropped_users and len(dropped_users[1].indices):
            matrices[_DROPPED] = dropped_users[1]
        arrays = {f"{kind}{name}.npy": getattr(each, name, None) for kind, each in matrices.items() for name in _ARRAYS}
        with staged_folder(path) as folder:
            for name, array in (arrays | {_UNREACHABLE_FILE: unreachable}).items():
                if array is not None:
                    np.save(folder / name, array)
            write_ids(folder / USERS_FILE, user_ids)
            write_ids(folder / ITEMS_FILE, item_ids)
            if dropped_users and _DROPPED in matrices:
                write_ids(folder / f"{_DROPPED}{USERS_FILE}", dropped_users[0])
            if item_table is not None:
                pq.write_table(item_table, folder / _ITEM_TABLE_FILE)
            files = sorted(folder.iterdir())
            fingerprints = dict(zip((file.name for file in files), map_threaded(sha256, files), strict=True))
            manifest = StoreManifest(summary=summary, columns=columns, fingerprints=fingerprints)
            fields = manifest.model_dump(mode="json", exclude_unset=True)
            write_manifest(folder, "store", VERSION, fields | {"sha256": _checksum(fields)})
        return cls.open(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """The arrays never travel to another process."""
        return self.made_by or (Store, (self.path, self.summary, self.columns, self.fingerprints))

    @property
    def root(self) -> "Store":
        """The store as it is on disk, of which this may be a view."""
        return self.made_by[1][0].root if self.made_by else self

    def require_here(self) -> None:
        """On a worker, whose machine may have nothing, or last night's store, at the same path."""
        if not (self.path / "store.json").exists() or Store.open(self.path).hash != self.hash:
            raise unseen(self.path)

    @cached_property
    def folder(self) -> Path:
        """Where its files are on this machine."""
        return self.path if isinstance(self.path, Path) else mirrored(self.path, self.hash, self.fingerprints)

    @property
    def hash(self) -> str:
        return hashlib.sha256(" ".join(self.fingerprints.values()).encode()).hexdigest()

    def verified(self) -> "Store":
        """The kernels trust every index, so a job reads the files through once before it starts."""
        if not isinstance(self.path, Path):
            return self  # each machine checks its copy
        for name, fingerprint in self.fingerprints.items():
            with reading(self.path / name):
                if sha256(self.path / name) != fingerprint:
                    raise ValueError("its checksum has changed")
        return self

    def require(self, split: str) -> None:
        if not getattr(self.summary, split):
            raise InputError(
                f"{self.path} has no {split} events (split {self.summary.split!r}). "
                "Prepare it with --test FILE, or with --split per-user from a log whose users have several events."
            )

    @cached_property
    def matrix(self) -> Matrix:
        pairs, events, periods = self._matrix(""), self.recorded, self.summary.periods
        if pairs is None:
            raise InputError(f"{self.path / 'store.json'} names no matrix. Prepare the store again.")
        if events and periods and events.returned is not None:
            events = unreturned(events, periods.ends)
        return replace(pairs, events=events and replace(events, trained=pairs.trained))

    @cached_property
    def recorded(self) -> Matrix | None:
        """The events on disk. With periods, they include those that were taken back later."""
        return self._matrix(_EVENTS)

    @cached_property
    def disliked(self) -> Matrix | None:
        """Each user's items that were rated too low or sent back, as the training part."""
        return self._matrix(_DISLIKED)

    @cached_property
    def dropped_users(self) -> tuple[pa.Array, Matrix] | None:
        """The users whom a filter removed, and all their items as the training part."""
        rows = self._matrix(_DROPPED)
        return (read_ids(self.folder / f"{_DROPPED}{USERS_FILE}"), rows) if rows else None

    @property
    def has_test_file(self) -> bool:
        return _UNREACHABLE_FILE in self.fingerprints

    @property
    def unreachable(self) -> NDArray[np.int64] | None:
        return self.unreachable_in(TEST)

    def unreachable_in(self, part: Parts) -> NDArray[np.int64] | None:
        """Returns, for each user, how many of a held-out part's items are not in the catalogue. They are misses."""
        return self._unreachable.get(part)

    @cached_property
    def _unreachable(self) -> dict[Parts, NDArray[np.int64]]:
        return {TEST: self._map(_UNREACHABLE_FILE)} if self.has_test_file else {}

    @cached_property
    def user_ids(self) -> pa.Array:
        return read_ids(self.folder / USERS_FILE)

    @cached_property
    def item_ids(self) -> pa.Array:
        return read_ids(self.folder / ITEMS_FILE)

    @property
    def item_table(self) -> pa.Table | None:
        """What `prepare --items` was given, with a row for each item, in order."""
        if _ITEM_TABLE_FILE not in self.fingerprints:
            return None
        with reading(self.path / _ITEM_TABLE_FILE):
            table = pq.ParquetFile(self.folder / _ITEM_TABLE_FILE).read()
        return table.take(positions(self.item_ids, self.root.item_ids)) if self.made_by else table

    def _matrix(self, kind: str) -> Matrix | None:
        files = {name: f"{kind}{name}.npy" for name in _ARRAYS}
        arrays: dict[str, Any] = {name: self._map(file) for name, file in files.items() if file in self.fingerprints}
        return Matrix(items=self.root.summary.items, **arrays) if arrays else None

    def _map(self, name: str) -> NDArray[Any]:
        # Copy-on-write only because torch wants writable arrays: nothing writes, so the pages stay shared.
        with reading(self.path / name):
            return np.asarray(np.load(self.folder / name, mmap_mode="c"))
