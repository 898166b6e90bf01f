"""Runs the part of a plan that the study's folder lacks."""

import logging
import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from torch.distributed import is_torchelastic_launched

from dist_iova.cluster.tasks import task_pool
from dist_iova.cluster.workers import Count, Workers
from dist_iova.errors import DistIovaError, InputError
from dist_iova.runs.folder import CHECKPOINTS
from dist_iova.storage.files import Address
from dist_iova.store.folder import Store
from dist_iova.study.fingerprint import digest
from dist_iova.study.folder import Failure, StoredData, StoredVariant, StudyFolder, StudyManifest, locked
from dist_iova.study.plan import Experiment, Plan, read_plan, require_among
from dist_iova.study.runner import Task
from dist_iova.study.scores import Summary, summarise
from dist_iova.study.stores import store_for

log = logging.getLogger(__name__)

type Experiments = dict[str, dict[str, Experiment]]  # by data set and label


def run_study(
    name: str | os.PathLike[str],
    out: Address,
    places: Mapping[str, Address],
    only_data: Collection[str],
    only_models: Collection[str],
    only_seeds: Collection[int],
    workers: Count,
) -> Summary:
    if is_torchelastic_launched():
        raise InputError("`compare` does not run under torchrun. Start it by itself, with --workers N.")
    plan, home = read_plan(name)
    wanted = Workers.parse(workers)
    names = {each.label: [each.label, each.entry.label, each.entry.group] for each in plan.variants()}
    require_among("A name in --data", places, plan.data)
    require_among("--only-data", only_data, plan.data)
    require_among("--only-model", only_models, (each for own in names.values() for each in own if each))
    require_among("--only-seed", only_seeds, plan.seeds)
    experiments = {data: plan.experiments(data, home) for data in plan.data}

    study, stores = StudyFolder.begin(out), {}
    for data in plan.data:
        if not only_data or data in only_data:
            stores[data] = store_for(data, plan.data[data], places.get(data), home, study)
            stores[data].require("test")
    with locked(study.path):
        earlier = study.manifest()
        manifest = _manifest(plan, experiments, stores, study, earlier)
        _keep_outdated(study, earlier, manifest)
        study.write(manifest)

    # Seed by seed, so that a study that is cut short has every model. Labels with the same settings share their runs.
    tasks: dict[Path, Task] = {}
    for seed in only_seeds or plan.seeds:
        for data, store in stores.items():
            for label, experiment in experiments[data].items():
                if not only_models or set(only_models) & set(names[label]):
                    folder = study.seeds(manifest, data, label)[plan.seeds.index(seed) if experiment.is_random else 0]
                    title = f"{label} on {data}, seed {folder.seed}"
                    tasks.setdefault(folder.path, Task(title, study, folder, experiment, store))
    due = [task for task in tasks.values() if not task.folder.result() or (task.folder.run / CHECKPOINTS).exists()]
    log.info("%d of %d runs are done already.", len(tasks) - len(due), len(tasks))
    _run(due, wanted, plan.metrics[0])
    return summarise(study, manifest, list(stores), failed=sum(not task.folder.result() for task in due))


def _run(tasks: list[Task], workers: Workers, metric: str) -> None:
    if not tasks:
        return
    devices = {str(task.experiment.changes.get("train.device", "auto")) for task in tasks}
    with task_pool(workers, devices.pop() if len(devices) == 1 else "auto") as run_all:
        for wait in (False, True):  # runs that another process has locked are left for last
            taken = []
            for place, ended in run_all([partial(task, wait) for task in tasks]):
                task = tasks[place]
                if isinstance(ended, DistIovaError):
                    task.folder.write(Failure(problem=str(ended)))
                if not ended:
                    taken.append(task)
                elif result := task.folder.result():
                    log.info("%s: test %s %.4f.", task.title, metric, result.test[metric])
                elif problem := task.folder.problem():
                    log.warning("%s failed. %s", task.title, problem)
            tasks = taken


def _manifest(
    plan: Plan, experiments: Experiments, stores: dict[str, Store], study: StudyFolder, earlier: StudyManifest
) -> StudyManifest:
    """Describe all of the plan, whatever part is run. Other data sets keep their stores while their source stays."""
    data = {}
    for name, source in plan.data.items():
        known, identity = earlier.data.get(name), digest(source.model_dump(mode="json", exclude_defaults=True))
        if store := stores.get(name):
            known = StoredData(
                source=identity, store=study.address_of(store.path), hash=store.hash, summary=store.summary
            )
        if known and known.source == identity:
            stored = {label: experiment.stored(known.hash) for label, experiment in experiments[name].items()}
            data[name] = known.model_copy(update={"experiments": stored})
    variants = {
        each.label: StoredVariant(entry=each.entry.label, group=each.entry.group, swept=each.swept)
        for each in plan.variants()
    }
    head = plan.model_dump(include={"title", "seeds", "metrics", "reference"})
    unopened = tuple(name for name in plan.data if name not in data)
    return StudyManifest(**head, variants=variants, unopened=unopened, data=data)


def _keep_outdated(study: StudyFolder, earlier: StudyManifest, manifest: StudyManifest) -> None:
    """Say which results have stopped counting and why, and keep the manifest from which they can be reported."""
    causes: dict[tuple[str, str], list[str]] = {}
    for name, data in manifest.data.items():
        for label, new in data.experiments.items():
            old = earlier.data[name].experiments.get(label) if name in earlier.data else None
            if old and old.name != new.name and any(each.result() for each in study.seeds(earlier, name, label)):
                cause = "code" if old.model == new.model and old.code != new.code else "settings"
                causes.setdefault((name, cause if earlier.data[name].hash == data.hash else "data"), []).append(label)
    for (name, cause), labels in causes.items():
        log.warning("On %s, the %s changed, so earlier results are not reused for: %s.", name, cause, ", ".join(labels))
    if causes:
        study.write(earlier, kept := f"study-{digest(earlier.model_dump(mode='json'))}")
        log.warning("Those results are kept. `dist-iova report %s.json` shows them.", study.path / kept)
