"""A study folder. Several processes may fill it at once: each part has a lock, and appears whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import Field, JsonValue

from dist_iova.errors import InputError
from dist_iova.storage.atomic import require_vacant, scratch_owner
from dist_iova.storage.failures import reading, writing
from dist_iova.storage.locations import Address, Location, entries, locate, remove
from dist_iova.storage.manifests import read_manifest, write_manifest
from dist_iova.storage.output import locate_output
from dist_iova.store.manifest import Record, StoreSummary

VERSION = 1
MANIFEST, RECIPE_FILE, _LOCK = "study.json", "recipe.yaml", ".lock"


class StoredVariant(Record):
    entry: str
    group: str | None
    swept: dict[str, JsonValue]


class StoredExperiment(Record):
    name: str  # of its folder
    model: str
    random: bool
    code: str | None = None  # a hash of the source that made it


class StoredData(Record, validate_by_name=True, serialize_by_alias=True):
    """A data set's store, and its experiments by label. An alias is the key that the format has."""

    source: str  # a hash of the plan's entry
    store: str
    hash: str
    summary: StoreSummary
    experiments: dict[str, StoredExperiment] = Field(default={}, validation_alias="arms", serialization_alias="arms")


class StudyManifest(Record, validate_by_name=True, serialize_by_alias=True):
    """The content of `study.json`."""

    title: str = ""
    seeds: tuple[int, ...] = ()
    metrics: tuple[str, ...] = ()
    reference: str = ""
    variants: dict[str, StoredVariant] = Field(default={}, validation_alias="lines", serialization_alias="lines")
    unopened: tuple[str, ...] = ()  # the data sets that have no store yet
    data: dict[str, StoredData] = {}  # noqa: RUF012


class Result(Record):
    best_epoch: int
    test: dict[str, int | float]


class Failure(Record):
    problem: str


def _read[R: Record](kind: type[R], folder: Path, name: str) -> R | None:
    if not (path := folder / f"{name}.json").is_file():
        return None
    with reading(path):
        return kind.model_validate(read_manifest(folder, name, VERSION, "compare"))


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock a folder, and clear what a killed holder left. Without `wait`, raise filelock's Timeout if it is held."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK, blocking=wait):
        for entry in filter(scratch_owner, entries(folder)):
            remove(entry)
        yield


class SeedFolder:
    """One experiment's run with one seed, and its scores. It is done once it has a result."""

    def __init__(self, experiment: Path, seed: int) -> None:
        self.experiment, self.seed, self.path = experiment, seed, experiment / f"seed-{seed}"
        self.run, self.users = self.path / "run", self.path / "users.parquet"

    def result(self) -> Result | None:
        return _read(Result, self.path, "result")

    def problem(self) -> str | None:
        failure = _read(Failure, self.path, "failure")
        return failure.problem if failure else None

    def write(self, outcome: Result | Failure) -> None:
        write_manifest(self.path, "result" if isinstance(outcome, Result) else "failure", VERSION, outcome.model_dump())


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @classmethod
    def begin(cls, address: Address) -> "StudyFolder":
        """Start a study, or go on with the one that is there."""
        path = locate_output(address)
        if not isinstance(path, Path):
            raise InputError(f"--out is {path}, but a study needs file locks. Give a folder on a disk.")
        others = [entry for entry in entries(path) if entry.name != _LOCK and scratch_owner(entry) != MANIFEST]
        if (others or path.is_file()) and not (path / MANIFEST).is_file():
            require_vacant(path, folder=True)
        folder = cls(path)
        with locked(folder.path):
            if not (path / MANIFEST).is_file():
                folder.write(StudyManifest())
        return folder

    def manifest(self, name: str = "study") -> StudyManifest:
        return _read(StudyManifest, self.path, name) or StudyManifest()

    def write(self, manifest: StudyManifest, name: str = "study") -> None:
        write_manifest(self.path, name, VERSION, manifest.model_dump(mode="json", exclude_unset=True))

    def address_of(self, store: Location) -> str:
        """Return a store's address, relative where it can be so that the folder may move."""
        inside = isinstance(store, Path) and store.is_relative_to(self.path)
        return str(Path(str(store)).relative_to(self.path) if inside else store)

    def seeds(self, manifest: StudyManifest, data: str, label: str) -> list[SeedFolder]:
        """Return an experiment's folder for each seed. A model with no randomness has one, whatever the seeds."""
        stored = manifest.data[data].experiments[label]
        folder = self.path / "cells" / data / stored.name
        return [SeedFolder(folder, seed) for seed in (manifest.seeds if stored.random else [0])]


def resolved(address: str, home: Path) -> Location:
    """Return the place that an address names, where a relative path starts from `home`."""
    place = locate(address)
    return home / place if isinstance(place, Path) else place
