"""A prepared data set on disk. Workers are given its path, and map its arrays."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.errors import InputError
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
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE, read_ids, write_ids
from dist_iova.store.manifest import StoredColumns, StoreManifest, StoreSummary
from dist_iova.store.matrix import TEST, VALIDATION, Matrix

VERSION = 1
_OFFSETS_FILE, _INDICES_FILE, _UNREACHABLE_FILE = "offsets.npy", "indices.npy", "unreachable.npy"
_RATINGS_FILE, _TRAINED_FILE = "ratings.npy", "trained.npy"


def counts_of(matrix: Matrix) -> dict[str, int]:
    parts = {"train": matrix.training_lengths(), "validation": matrix.lengths(VALIDATION), "test": matrix.lengths(TEST)}
    ratings = () if matrix.ratings is None else matrix.in_training(matrix.ratings)
    return {
        "users": matrix.users,
        "items": matrix.items,
        "interactions": len(matrix.indices),
        **{name: int(lengths.sum()) for name, lengths in parts.items()},
        "training_users": len(matrix.training_users()),
        "training_ratings": sum(int(np.isfinite(chunk).sum()) for chunk in ratings),
    }


@dataclass(frozen=True)
class Store:
    path: Location
    summary: StoreSummary
    columns: StoredColumns
    fingerprints: dict[str, str]

    @classmethod
    def open(cls, address: Address) -> "Store":
        path = locate(address)
        fields = read_manifest(path, "store", VERSION, "prepare")
        with reading(path / "store.json", TypeError):
            manifest = StoreManifest.model_validate(fields)
            if not all(re.fullmatch(r"\w+\.\w+", name) for name in manifest.fingerprints):
                raise ValueError("it names a file outside the store")
            return cls(path.resolve(), **dict(manifest))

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
    ) -> "Store":
        """`notes` join the matrix's own counts in the summary."""
        summary = StoreSummary.model_validate(counts_of(matrix) | notes)
        arrays: dict[str, NDArray[Any] | None] = {
            _OFFSETS_FILE: matrix.offsets,
            _INDICES_FILE: matrix.indices,
            _RATINGS_FILE: matrix.ratings,
            _TRAINED_FILE: matrix.trained,
            _UNREACHABLE_FILE: unreachable,
        }
        with staged_folder(path) as folder:
            for name, array in arrays.items():
                if array is not None:
                    np.save(folder / name, array)
            write_ids(folder / USERS_FILE, user_ids)
            write_ids(folder / ITEMS_FILE, item_ids)
            fingerprints = {file.name: sha256(file) for file in sorted(folder.iterdir())}
            manifest = StoreManifest(summary=summary, columns=columns, fingerprints=fingerprints)
            write_manifest(folder, "store", VERSION, manifest.model_dump(exclude_unset=True))
        return cls.open(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """The arrays never travel to another process."""
        return Store, (self.path, self.summary, self.columns, self.fingerprints)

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
        optional = (self._map(name) if name in self.fingerprints else None for name in (_RATINGS_FILE, _TRAINED_FILE))
        return Matrix(self._map(_OFFSETS_FILE), self._map(_INDICES_FILE), self.summary.items, *optional)

    @cached_property
    def unreachable(self) -> NDArray[np.int64] | None:
        """For each user, how many test events are on items that the input never had. They count as misses."""
        return self._map(_UNREACHABLE_FILE) if _UNREACHABLE_FILE in self.fingerprints else None

    @cached_property
    def user_ids(self) -> pa.Array:
        return read_ids(self.folder / USERS_FILE)

    @cached_property
    def item_ids(self) -> pa.Array:
        return read_ids(self.folder / ITEMS_FILE)

    def _map(self, name: str) -> NDArray[Any]:
        # Copy-on-write only because torch wants writable arrays: nothing writes, so the pages stay shared.
        with reading(self.path / name):
            return np.asarray(np.load(self.folder / name, mmap_mode="c"))
