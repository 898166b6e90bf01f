"""A run folder: resolved config, best weights, id maps, the store's path and hash, and a line of metrics an epoch."""

import hashlib
import io
import json
import logging
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from dist_iova import models
from dist_iova.config import Config, flatten
from dist_iova.errors import InputError
from dist_iova.models.base import Model
from dist_iova.ops.select import choose_kernels, open_catalogue
from dist_iova.parallel.group import Group
from dist_iova.runs import snapshot
from dist_iova.runs.checksums import sealed, unsealed, verified
from dist_iova.runs.manifest import Execution, Lineage, RunManifest, StoredConfig, TrainingData
from dist_iova.runs.notes import WeightsNotes
from dist_iova.runs.snapshot import Snapshot, Tensors, saving
from dist_iova.storage.files import (
    Address,
    Location,
    append,
    locate,
    read_manifest,
    reading,
    staged,
    write_manifest,
)
from dist_iova.store.folder import Store
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE, read_ids, write_ids
from dist_iova.store.views import until_validation, whole_input, with_training

log = logging.getLogger(__name__)

VERSION = 2
MANIFEST, METRICS_FILE, WEIGHTS, CHECKPOINTS = "run.json", "metrics.jsonl", "weights", "checkpoints"
COUNTS_FILE, MOVED_FILE, DEPARTED_FILE, REFIT = "counts.npy", "moved.npy", "departed.npy", "refit"
RECENT_FILE = "recent.npy"
_RECENT_PERIODS = 0.25  # the half-life of what is popular now


class Origin(NamedTuple):
    """The lineage, weights and seen events from which a new run starts."""

    lineage: Lineage = Lineage()
    weights: "RunFolder | None" = None  # the run to start from
    arrays: Mapping[str, NDArray[np.int64]] = {}  # by file: the events that those weights have seen

    def training_view(self, store: Store) -> Store:
        """Return the store as the run trains on it: what the earlier weights have seen is not held out."""
        if self.lineage.refit_of is not None:
            return whole_input(store)
        return with_training(until_validation(store), self.arrays.get(MOVED_FILE, np.zeros(0, np.int64)))


@dataclass(frozen=True)
class RunFolder:
    path: Location
    id: str
    config: StoredConfig
    data: TrainingData
    execution: Execution
    finished: bool = False
    checksums: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def begin(
        cls, path: Location, config: Config, store: Store, execution: Execution, epochs: int, origin: Origin
    ) -> "RunFolder":
        """Start a run or, keeping its first `epochs` lines of metrics, go on with the one that is there."""
        earlier = cls.found_at(path)
        data = TrainingData(
            path=str(store.path), hash=store.hash, summary=store.summary, columns=store.columns, **dict(origin.lineage)
        )
        contents = {}
        for name, ids in {USERS_FILE: store.user_ids, ITEMS_FILE: store.item_ids}.items():
            write_ids(buffer := io.BytesIO(), ids)  # type: ignore[arg-type]
            contents[name] = buffer.getvalue()
        arrays: dict[str, NDArray[Any]] = {COUNTS_FILE: store.matrix.training_counts(), **origin.arrays}
        if store.summary.period:
            arrays[RECENT_FILE] = store.matrix.recent_counts(store.summary.period * _RECENT_PERIODS)
        for name, array in arrays.items():
            np.save(buffer := io.BytesIO(), array)
            contents[name] = buffer.getvalue()
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        id = earlier.id if earlier else uuid.uuid4().hex
        run = cls(path, id, StoredConfig.of(config), data, execution, checksums=checksums)
        contents[METRICS_FILE] = b"".join(line + b"\n" for line in run._metric_lines()[:epochs])
        with saving(path):
            run._write_manifest()
            for name, content in contents.items():
                with staged(path / name) as draft:
                    draft.write_bytes(content)
        return run

    @classmethod
    def found_at(cls, path: Location) -> "RunFolder | None":
        """Return the run at `path`, however far it got, or None if there is none."""
        return cls._read(path) if path.is_dir() and (path / MANIFEST).is_file() else None

    @classmethod
    def checkpointed_at(cls, path: Location) -> "RunFolder | None":
        return cls.found_at(path) if Snapshot.complete_in(path / CHECKPOINTS) else None

    @classmethod
    def open(cls, address: Address) -> "RunFolder":
        path = locate(address)
        run = cls._read(path)
        run.weights  # noqa: B018  # chosen now, so that all workers load the same ones
        return run

    def require_finished(self, unfinished: bool = False, *, with_refit: bool = True) -> "RunFolder":
        """Return the run, but refuse one that was stopped or is still training unless `unfinished` asks for it."""
        if self.finished and not (with_refit and self._awaits_refit()):
            return self
        problem = f"{'The refit of ' * self.finished}{self.path} did not finish, or is still training"
        if not unfinished:
            raise InputError(
                f"{problem}. Finish it with `train --resume`, "
                "or give --unfinished (in Python, unfinished=True) to use its best weights so far."
            )
        log.warning("%s. The best weights so far are used.", problem)
        return self

    def _awaits_refit(self) -> bool:
        refit = self.found_at(self.path / REFIT)
        if refit is None or refit.data.refit_of is None:
            return self.data.refit and self.data.summary.validation > 0
        return self.data.refit and (not refit.finished or refit.data.refit_of != self.best_epoch)

    @classmethod
    def _read(cls, path: Location) -> "RunFolder":
        fields = read_manifest(path, "run", VERSION, "train")
        with reading(path / MANIFEST):
            fields = unsealed(fields) if fields.keys() & {"checksums", "sha256"} else fields
            return cls(path.resolve(), **dict(RunManifest.model_validate(fields)))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def manifest(self) -> Location:
        return self.path / MANIFEST

    def note_store_moved(self, to: Location) -> None:
        replace(self, data=self.data.model_copy(update={"path": str(to.resolve())}))._write_manifest()

    def finish(self) -> None:
        """Mark it finished, and note its best weights, so that no others can be taken for them."""
        best = f"{WEIGHTS}/{Snapshot.complete_in(self.path / WEIGHTS)[-1].name}/{snapshot.MANIFEST}"
        with saving(self.path):
            last = {name: hashlib.sha256((self.path / name).read_bytes()).hexdigest() for name in (best, METRICS_FILE)}
            replace(self, finished=True, checksums={**self.checksums, **last})._write_manifest()

    def _write_manifest(self) -> None:
        manifest = RunManifest(**{name: getattr(self, name) for name in RunManifest.model_fields})
        write_manifest(self.path, "run", VERSION, sealed(manifest.model_dump(mode="json")))

    def append_metrics(self, record: dict[str, float]) -> None:
        with saving(self.path / METRICS_FILE):
            append(self.path / METRICS_FILE, json.dumps(record, allow_nan=False).encode() + b"\n")

    def metrics(self) -> list[dict[str, float]]:
        with reading(self.path / METRICS_FILE):
            return [json.loads(line) for line in self._metric_lines()]

    def _metric_lines(self) -> list[bytes]:
        """Return the lines of `metrics.jsonl`, without a last one that was cut short."""
        path, checksum = self.path / METRICS_FILE, self.checksums.get(METRICS_FILE)
        with reading(path):
            whole, end, _ = (path.read_bytes() if checksum or path.is_file() else b"").rpartition(b"\n")
            if checksum not in (None, hashlib.sha256(whole + end).hexdigest()):
                raise ValueError("its checksum has changed")
        return whole.splitlines()

    @cached_property
    def weights(self) -> Snapshot[WeightsNotes]:
        """The snapshot of the best weights. It is the newest: older ones stay only for a checkpoint's sake."""
        saved = Snapshot.complete_in(self.path / WEIGHTS)
        if not saved:
            fix = "Restore its weights folder." if self.finished else "Wait for its first epoch, or use --resume."
            raise InputError(f"{self.path} has no weights. {fix}")
        for name in self.checksums:
            if name.startswith(f"{WEIGHTS}/"):
                best = Snapshot.open((self.path / name).parent, WeightsNotes)
                with self._verified(name):
                    return best
        return Snapshot.open(saved[-1], WeightsNotes)

    @property
    def best_epoch(self) -> int:
        return self.weights.notes.epoch

    @torch.inference_mode(False)  # as for `Model.rank`
    def load_model(self, owners: Group) -> Model:
        """Return the model with its best weights, holding this worker's slice of the catalogue."""
        config, plain = models.configure(self.settings), self.config.train.kernels == "plain"
        if plain and owners.size > 1:
            raise InputError(f"{self.path} has plain kernels, which hold the whole catalogue. Give --layout users.")
        kernels = choose_kernels("plain" if plain else "auto", owners.device.type)
        catalogue = open_catalogue(self.data.summary, kernels, config.train.precision, owners)
        model = models.build(config, catalogue)
        self.weights.read_into(Tensors.of(model))
        return model

    @cached_property
    def item_ids(self) -> pa.Array:
        with self._verified(ITEMS_FILE) as file:
            return read_ids(file)

    @cached_property
    def user_ids(self) -> pa.Array:
        with self._verified(USERS_FILE) as file:
            return read_ids(file)

    @cached_property
    def item_counts(self) -> NDArray[np.int64] | None:
        """How many training users have each item. Runs of release 0.1 do not have it."""
        stored = COUNTS_FILE in self.checksums or (self.path / COUNTS_FILE).is_file()
        return self._array(COUNTS_FILE) if stored else None

    @cached_property
    def popularity(self) -> NDArray[Any] | None:
        """The scores for a user with no history: recent events on a next-period split, else `item_counts`."""
        return self._array(RECENT_FILE) if RECENT_FILE in self.checksums else self.item_counts

    def _array(self, name: str) -> NDArray[Any]:
        with self._verified(name) as file:
            return np.asarray(np.load(file))

    def _verified(self, name: str) -> AbstractContextManager[Path]:
        return verified(self.path / name, self.checksums.get(name))

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, as dotted keys."""
        return dict(flatten(self.config.model_dump(mode="json")))

    @property
    def lineage(self) -> Lineage:
        return Lineage(**{name: getattr(self.data, name) for name in Lineage.model_fields})

    @property
    def clean(self) -> bool:
        """Whether its weights are known to have seen none of the events that `as_trained` holds out."""
        return not self.data.unchecked_start

    @cached_property
    def served(self) -> "RunFolder":
        """The run whose weights make lists: the refit if there is one, which may have more users and items."""
        refit = self.found_at(self.path / REFIT)
        if refit is None or refit.data.refit_of is None:
            return self
        if refit.finished and refit.data.refit_of == self.best_epoch:
            return self.open(refit.path)
        log.warning("The refit of %s is not finished, so its first weights are used. Give --resume.", self.path)
        return self

    def best_record(self) -> dict[str, float]:
        return self.metrics()[self.best_epoch - 1]

    def chosen_settings(self) -> dict[str, float]:
        """Return the values that validation chose for the model's `auto` settings."""
        record, settings = self.best_record(), dict(self.config.model)
        found = {name: record.get(f"solve/{name}") for name, value in settings.items() if value == "auto"}
        return {f"model.{name}": value for name, value in found.items() if value is not None}

    def departed_events(self) -> NDArray[np.int64]:
        """Return hashes of the events that earlier runs were trained on, and that a later store lacked."""
        return self._array(DEPARTED_FILE) if self.data.warm_start else np.zeros(0, np.int64)

    @property
    def origin(self) -> Origin:
        """The lineage and the events that the run started from, without the weights."""
        files = (MOVED_FILE, DEPARTED_FILE) if self.data.warm_start else ()
        return Origin(self.lineage, None, {name: self._array(name) for name in files})

    def as_trained(self, store: Store) -> Store:
        """Return its store, with every event that the weights have seen in the training part."""
        return self.origin.training_view(store)

    def training_store(self, moved_to: Address | None = None) -> Store:
        """Return the store that the run was trained on. Any other could hold out its training events."""
        path = locate(moved_to or self.data.path)
        if moved_to is None and not path.exists():
            raise InputError(f"{self.path} was trained on {path}, which is gone. Give its new place with --data.")
        store = Store.open(path)
        self.require_trained_on(store)
        return store.verified()

    def require_trained_on(self, store: Store) -> None:
        if store.hash != self.data.hash:
            raise InputError(
                f"{store.path} (hash {store.hash[:12]}) is not the data that {self.path} was trained on "
                f"(hash {self.data.hash[:12]}). Give that store, or train a new run on this one."
            )
