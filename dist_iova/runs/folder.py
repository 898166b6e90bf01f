"""A run folder: resolved config, best weights, id maps, the store's path and hash, and a line of metrics an epoch."""

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dist_iova import models
from dist_iova.config import Config
from dist_iova.data.ids import ITEMS_FILE, USERS_FILE, read_ids
from dist_iova.data.store import Store
from dist_iova.errors import InputError
from dist_iova.files import read_manifest, reading, require_vacant, staged, staged_folder, write_manifest
from dist_iova.models.base import Model
from dist_iova.ops.layers import Catalogue
from dist_iova.ops.select import choose_kernels, load_ops

log = logging.getLogger(__name__)

VERSION = 1
WEIGHTS_FILE, METRICS_FILE = "weights.safetensors", "metrics.jsonl"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: dict[str, Any]
    data: dict[str, Any]  # the store's path, hash, summary and columns
    execution: dict[str, Any]  # the workers, device and code path that trained it
    finished: bool = False

    @classmethod
    def create(cls, path: Path, config: Config, store: Store, execution: dict[str, Any]) -> "RunFolder":
        require_vacant(path, folder=True)
        data = {"path": str(store.path), "hash": store.hash, "summary": store.summary, "columns": store.columns}
        run = cls(path, config.model_dump(mode="json"), data, execution)
        with staged_folder(path) as folder:
            for name in (USERS_FILE, ITEMS_FILE):
                shutil.copyfile(store.path / name, folder / name)
            run._write_manifest(folder)
        return run

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        path = Path(path).expanduser()
        run = cls(path.resolve(), **read_manifest(path, "run", VERSION, "train"))
        if not run.finished and not run.has_weights:
            raise InputError(f"{path} has no weights yet. Wait for its first epoch, or train again.")
        if not run.finished:
            log.warning("%s did not finish, or is still training. Its best weights so far are used.", path)
        return run

    def __fspath__(self) -> str:
        return str(self.path)

    def note_store_moved(self, to: Path) -> None:
        replace(self, data={**self.data, "path": str(to.resolve())})._write_manifest(self.path)

    def discard(self, keep_folder: bool) -> None:
        for entry in self.path.iterdir():
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
        if not keep_folder:
            with suppress(OSError):  # W&B may still be writing there
                self.path.rmdir()

    def finish(self) -> None:
        replace(self, finished=True)._write_manifest(self.path)

    def _write_manifest(self, folder: Path) -> None:
        write_manifest(folder, "run", VERSION, {key: value for key, value in asdict(self).items() if key != "path"})

    def append_metrics(self, record: dict[str, float]) -> None:
        with (self.path / METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.path / METRICS_FILE).read_text(encoding="utf-8").splitlines()]

    @property
    def has_weights(self) -> bool:
        return (self.path / WEIGHTS_FILE).exists()

    def save_weights(self, weights: dict[str, Tensor], epoch: int) -> None:
        with staged(self.path / WEIGHTS_FILE) as path:
            save_file(weights, path, {"epoch": str(epoch)})
            shutil.copymode(self.path / ITEMS_FILE, path)  # safetensors would leave it readable by its owner alone

    @property
    def best_epoch(self) -> int:
        with reading(self.path / WEIGHTS_FILE, SafetensorError), safe_open(self.path / WEIGHTS_FILE, "pt") as file:
            return int(file.metadata()["epoch"])

    def load_model(self, device: torch.device) -> Model:
        ops = load_ops(choose_kernels("auto", device.type), device)
        config = models.configure(self.config)
        model = models.build(config, Catalogue(self.data["summary"]["items"], ops, device, config.train.precision))
        path = self.path / WEIGHTS_FILE
        with reading(path, SafetensorError, RuntimeError), safe_open(path, "pt") as file:
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        return model

    @cached_property
    def item_ids(self) -> pa.Array:
        return read_ids(self.path / ITEMS_FILE)

    def training_store(self, moved_to: str | os.PathLike[str] | None = None) -> Store:
        """The store that the run was trained on, and no other: another split could hold its training events out."""
        path = Path(moved_to or self.data["path"])
        if moved_to is None and not path.exists():
            raise InputError(f"{self.path} was trained on {path}, which is gone. Give its new place with --data.")
        store = Store.open(path)
        if store.hash != self.data["hash"]:
            raise InputError(
                f"{path} (hash {store.hash[:12]}) is not the data that {self.path} was trained on "
                f"(hash {self.data['hash'][:12]}). Give that store with --data, or train on this one."
            )
        return store.verified()
