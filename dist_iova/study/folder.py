"""A study folder. Several processes may fill it at once: each part has a lock, and appears whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from dist_iova.errors import InputError
from dist_iova.storage.files import (
    Address,
    Location,
    claiming,
    entries,
    locate,
    read_manifest,
    remove,
    require_vacant,
    scratch_owner,
    write_manifest,
)

VERSION = 1
MANIFEST, _LOCK = "study.json", ".lock"
RECIPE_FILE, TRIALS_FILE = "recipe.yaml", "trials.json"


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises filelock's Timeout if another process has it. Clears what a killed holder left."""
    with claiming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK, blocking=wait):
        for entry in filter(scratch_owner, entries(folder)):
            remove(entry)
        yield


@dataclass(frozen=True)
class Cell:
    """One model with one seed on one store. It is done once it has a result."""

    arm: Path
    seed: int

    @property
    def path(self) -> Path:
        return self.arm / f"seed-{self.seed}"

    @property
    def run(self) -> Path:
        return self.path / "run"

    @property
    def users(self) -> Path:
        return self.path / "users.parquet"

    def read(self, kind: str) -> dict[str, Any] | None:
        """Its `result` or its `failure`."""
        return read_manifest(self.path, kind, VERSION, "compare") if (self.path / f"{kind}.json").is_file() else None

    def write(self, kind: str, fields: dict[str, Any]) -> None:
        write_manifest(self.path, kind, VERSION, fields)


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @classmethod
    def begin(cls, address: Address) -> "StudyFolder":
        """Start a study, or go on with the one that is there."""
        path = locate(address)
        if not isinstance(path, Path):
            raise InputError(f"--out is {path}, but a study needs file locks. Give a folder on a disk.")
        others = [entry for entry in entries(path) if entry.name != _LOCK and scratch_owner(entry) != MANIFEST]
        if (others or path.is_file()) and not (path / MANIFEST).is_file():
            require_vacant(path, folder=True)
        folder = cls(path.resolve())
        folder.revise(lambda manifest: manifest)
        return folder

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path, "study", VERSION, "compare")

    def revise(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        with locked(self.path):
            manifest = change(self.manifest() if (self.path / MANIFEST).is_file() else {"data": {}})
            write_manifest(self.path, "study", VERSION, manifest)
        return manifest

    def address_of(self, store: Location) -> str:
        """Relative where it can be, so that the folder may move."""
        inside = isinstance(store, Path) and store.is_relative_to(self.path)
        return str(Path(str(store)).relative_to(self.path) if inside else store)

    def store_at(self, address: str) -> Location:
        place = locate(address)
        return self.path / place if isinstance(place, Path) else place

    def cells(self, manifest: dict[str, Any], data: str, label: str) -> list[Cell]:
        """A model with no randomness has one, whatever the seeds."""
        arm = manifest["data"][data]["arms"][label]
        seeds = manifest["seeds"] if arm["random"] else [0]
        return [Cell(self.path / "cells" / data / arm["name"], seed) for seed in seeds]
