"""Runs what a study's folder lacks of its plan."""

import logging
import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch.distributed import is_torchelastic_launched

from dist_iova.cluster.tasks import task_pool
from dist_iova.cluster.workers import Count, Workers
from dist_iova.errors import DistIovaError, InputError
from dist_iova.runs.folder import CHECKPOINTS
from dist_iova.storage.files import Address
from dist_iova.store.folder import Store
from dist_iova.study.experiment import Task
from dist_iova.study.folder import Cell, StudyFolder
from dist_iova.study.plan import Arm, Plan, digest, read_plan, require_among
from dist_iova.study.scores import summarise
from dist_iova.study.stores import store_for

log = logging.getLogger(__name__)


def run_study(
    name: str | os.PathLike[str],
    out: Address,
    places: Mapping[str, Address],
    only_data: Collection[str],
    only_models: Collection[str],
    only_seeds: Collection[int],
    workers: Count,
) -> dict[str, Any]:
    if is_torchelastic_launched():
        raise InputError("`compare` does not run under torchrun. Start it by itself, with --workers N.")
    plan, home = read_plan(name)
    wanted = Workers.parse(workers)
    names = {line.label: [line.label, line.entry.label, line.entry.group] for line in plan.lines()}
    require_among("A name in --data", places, plan.data)
    require_among("--only-data", only_data, plan.data)
    require_among("--only-model", only_models, (each for own in names.values() for each in own if each))
    require_among("--only-seed", only_seeds, plan.seeds)
    arms = {data: plan.arms(data, home) for data in plan.data}

    study, stores = StudyFolder.begin(out), {}
    for data in plan.data:
        if not only_data or data in only_data:
            stores[data] = store_for(data, plan.data[data], places.get(data), home, study)
            stores[data].require("test")
    manifest = study.revise(partial(_manifest, plan, arms, stores, study))

    # Seed by seed, so that a study that is cut short has every model. Lines with the same settings share their cells.
    tasks: dict[Cell, Task] = {}
    for seed in only_seeds or plan.seeds:
        for data, store in stores.items():
            for label, arm in arms[data].items():
                if not only_models or set(only_models) & set(names[label]):
                    cell = study.cells(manifest, data, label)[plan.seeds.index(seed) if arm.is_random else 0]
                    tasks.setdefault(cell, Task(f"{label} on {data}, seed {cell.seed}", study, cell, arm, store))
    due = [task for cell, task in tasks.items() if not cell.read("result") or (cell.run / CHECKPOINTS).exists()]
    log.info("%d of %d cells are done already.", len(tasks) - len(due), len(tasks))
    _run(due, wanted, plan.metrics[0])
    failed = sum(not cell.read("result") for cell in tasks)
    return summarise(study, manifest, list(stores)) | {"failed": failed}


def _run(tasks: list[Task], workers: Workers, metric: str) -> None:
    if not tasks:
        return
    devices = {str(task.arm.changes.get("train.device", "auto")) for task in tasks}
    with task_pool(workers, devices.pop() if len(devices) == 1 else "auto") as run_all:
        for wait in (False, True):  # cells that another process has are left for last
            taken = []
            for place, ended in run_all([partial(task, wait) for task in tasks]):
                task = tasks[place]
                if isinstance(ended, DistIovaError):
                    task.cell.write("failure", {"problem": str(ended)})
                if not ended:
                    taken.append(task)
                elif result := task.cell.read("result"):
                    log.info("%s: test %s %.4f.", task.title, metric, result["test"][metric])
                elif failure := task.cell.read("failure"):
                    log.warning("%s failed. %s", task.title, failure["problem"])
            tasks = taken


def _manifest(
    plan: Plan, arms: dict[str, dict[str, Arm]], stores: dict[str, Store], study: StudyFolder, earlier: dict[str, Any]
) -> dict[str, Any]:
    """All of the plan, whatever part this process runs. Other data sets keep their stores while their source stays."""
    data: dict[str, Any] = {}
    for name, source in plan.data.items():
        known = earlier["data"].get(name)
        identity = digest(source.model_dump(mode="json", exclude_defaults=True))
        if store := stores.get(name):
            known = {
                "source": identity,
                "store": study.address_of(store.path),
                "hash": store.hash,
                "summary": store.summary.model_dump(exclude_unset=True),
            }
        if known and known["source"] == identity:
            data[name] = known | {
                "arms": {
                    label: {"name": arm.name_on(known["hash"]), "model": arm.model, "random": arm.is_random}
                    for label, arm in arms[name].items()
                }
            }
    lines = {
        line.label: {"entry": line.entry.label, "group": line.entry.group, "swept": line.swept} for line in plan.lines()
    }
    head = plan.model_dump(include={"title", "seeds", "metrics", "reference"})
    return head | {"lines": lines, "unopened": [name for name in plan.data if name not in data], "data": data}
