"""What an epoch and a full ranking cost here, beside the hardware's floor and, if it is given, a dense baseline."""

import gc
import importlib.util
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import torch

from dist_iova import api
from dist_iova.cluster.launch import local_device
from dist_iova.cluster.workers import Count
from dist_iova.config import gather_changes
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.vae import Vae
from dist_iova.ops.constraints import Constraints
from dist_iova.parallel.group import Group
from dist_iova.preparing.split import split
from dist_iova.preparing.synthetic import planted_tastes
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import locate
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import TRAIN, Matrix
from dist_iova.tools import machine

SHAPES = {  # users, items, draws
    "ml-1m": (6_040, 3_260, 1_140_000),
    "small-sparse": (10_000, 40_000, 300_000),
    "ml-20m": (116_677, 20_108, 8_500_000),
    "msd": (471_355, 41_140, 27_700_000),
    "wide": (100_000, 1_000_000, 4_000_000),
}
YARDSTICK_WAYS = ("plain", "resident", "compiled")
TOP_K = 100


def bench(
    data: str,
    *,
    model: str | None = None,
    config: str | None = None,
    settings: Mapping[str, Any] | None = None,
    epochs: int = 3,
    users: int | None = None,
    workers: Count = 1,
    yardstick: Path | None = None,
    ways: Sequence[str] = YARDSTICK_WAYS,
) -> dict[str, Any]:
    """Time training and ranking, and return the measurements by name.

    `data` is a store or the name of a synthetic shape, and `users` keeps only that many of its users.
    """
    if yardstick and not yardstick.is_file():
        raise InputError(f"--yardstick {yardstick} is not a file. Give the path of dense_vae.py.")
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        scratch = Path(folder)
        store = store_to_time(data, users, scratch / "data", yardstick)
        if yardstick and "model.name" not in gather_changes(config, model, settings):
            model = "iova"  # the yardstick has no iova-plus
        training = {"model": model, "config": config, "workers": workers}
        settings = {**(settings or {}), "train.epochs": epochs, "train.patience": epochs}
        device = local_device(settings.get("train.device", "auto"))
        report: dict[str, Any] = {"data": data, "synthetic": not locate(data).is_dir()}
        report |= machine.with_peak_memory(device, _measure, store, scratch, training, settings)
        run = RunFolder.open(scratch / "run")
        if report["workers"] > 1:  # rather than the driver's
            report["peak_memory_gib"] = run.metrics()[-1]["workers/peak_memory_gib"]
        report |= _floors(run, device)
        if yardstick:
            report["yardstick"] = {
                way: machine.with_peak_memory(device, _measure_yardstick, yardstick, store, way, run) for way in ways
            }
            for task in ("train", f"top{TOP_K}"):
                fastest = max(results[f"{task}_users_per_s"] for results in report["yardstick"].values())
                report[f"{task}_over_yardstick"] = report[f"{task}_users_per_s"] / fastest
    return report


def store_to_time(data: str, users: int | None, scratch: Path, yardstick: Path | None = None) -> Store:
    if not locate(data).is_dir():
        return _write_store(_synthetic(data, yardstick), users, scratch)
    store = Store.open(data).verified()
    return _write_store(store.matrix, users, scratch) if users else store


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise InputError(f"--yardstick {path} is not a Python file. Give the path of dense_vae.py.")
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _synthetic(shape: str, yardstick: Path | None) -> Matrix:
    if shape not in SHAPES:
        raise InputError(f"{shape} is neither a store nor a shape. The shapes are: {', '.join(SHAPES)}.")
    matrix = _import(yardstick).interactions(shape) if yardstick else planted_tastes(*SHAPES[shape])
    return split(sp.csr_array(matrix), hold_out=False, seed=0)


def _write_store(matrix: Matrix, users: int | None, path: Path) -> Store:
    matrix = matrix.take(np.arange(min(users or matrix.users, matrix.users)))
    return Store.write(path, matrix, pa.array(np.arange(matrix.users)), pa.array(np.arange(matrix.items)), {}, {})


def _measure(store: Store, scratch: Path, training: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    # Two users load and compile the kernels, so that the timed epochs do not.
    start = time.perf_counter()
    small = _write_store(store.matrix, 2, scratch / "small")
    alone: dict[str, Any] = training | {"workers": 1}
    api.train(small, scratch / "warm", **alone, settings=settings | {"train.epochs": 1}, refit=False, quiet=True)
    shutil.rmtree(scratch / "warm")
    warm_up = time.perf_counter() - start

    start = time.perf_counter()
    run = api.train(store, scratch / "run", **training, settings=settings, refit=False)
    whole, records, train = time.perf_counter() - start, run.metrics(), run.config.train
    walls = np.diff([0, *(record["elapsed_seconds"] for record in records)])
    evaluation = [record["seconds/evaluation"] for record in records]
    epoch = float(np.median(walls - evaluation))
    phases = [name for name in records[0] if name.startswith("seconds/")]
    return {
        "machine": machine.describe(run.execution.device),
        "workers": run.execution.workers,
        "layout": run.config.parallel.layout,
        "bytes_reduced_per_step": records[-1]["workers/bytes_reduced_per_step"],
        "model": run.config.model.name,
        **{name: getattr(store.summary, name) for name in ("users", "items", "train")},
        **{name: getattr(train, name) for name in ("batch_size", "kernels", "precision", "head")},
        "warm_up_s": warm_up,
        "start_and_finish_s": whole - records[-1]["elapsed_seconds"],
        "epoch_s": epoch,
        **{
            f"{name.removeprefix('seconds/')}_s": statistics.median(record[name] for record in records)
            for name in phases
        },
        "train_users_per_s": store.matrix.users / epoch,
        f"top{TOP_K}_users_per_s": _ranking_rate(run, store),
    }


def _ranking_rate(run: RunFolder, store: Store) -> float:
    gc.collect()  # the trainer's tables, which would otherwise count towards the peak
    device = local_device(run.config.train.device)
    model, size = run.load_model(Group(device)), block_size(device, TOP_K)
    loader = BatchLoader(store.matrix, device, ratings=model.reads_ratings, events=model.reads_events)

    def rank(users: int) -> None:
        for block in loader.blocks(np.split(np.arange(users), range(size, users, size))):
            model.rank(block.rows(TRAIN), Constraints(block.rows(TRAIN), hides_history=True), TOP_K)

    rank(min(store.matrix.users, size))
    return store.matrix.users / machine.seconds(lambda: rank(store.matrix.users), device, at_least=1.0)


def _floors(run: RunFolder, device: torch.device) -> dict[str, float | None]:
    """Return the rates that this machine's arithmetic and memory would allow.

    They count only the head's products, and Adam's three arrays read and written once a step.
    """
    model, train, users = run.load_model(Group(device)), run.config.train, run.data.summary.users
    if not isinstance(model, Vae) or not model.fused:
        return {}
    ops, product = model.ops, 2 * model.autoencoder.head.weight.values.numel()
    state_bytes = 3 * sum(tensor.nbytes for tensor in model.autoencoder.state_dict().values())
    arithmetic = 3 * product * users / machine.flops_per_second(ops, device, train.precision)
    traffic = 2 * state_bytes * math.ceil(users / int(train.batch_size)) / machine.bytes_per_second(device)
    applies = train.head == "exact" and run.execution.workers == 1
    return {
        "train_users_per_s_at_floor": users / max(arithmetic, traffic) if applies else None,
        f"top{TOP_K}_users_per_s_at_floor": machine.flops_per_second(ops, device, "fp32") / product,
        "weights_and_adam_gib": state_bytes / 2**30,
    }


def _measure_yardstick(path: Path, store: Store, way: str, run: RunFolder) -> dict[str, Any]:
    matrix, batch_size = store.matrix, int(run.config.train.batch_size)
    offsets = np.append(0, matrix.lengths(TRAIN).cumsum())
    arrays = np.ones(offsets[-1], np.float32), np.concatenate(list(matrix.in_training(matrix.indices))), offsets
    csr = sp.csr_matrix(arrays, (matrix.users, matrix.items))
    steps = 50 if torch.cuda.is_available() else max(1, 2500 // batch_size)
    results: dict[str, Any] = _import(path).measure(csr, run.config.model.name, way, batch_size, steps)
    return results
