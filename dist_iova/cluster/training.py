"""The starting process's part in training: it holds the run folder, shows progress, and passes signals on."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch

from dist_iova import models
from dist_iova.cluster import launch
from dist_iova.cluster.signals import signals_put_off
from dist_iova.cluster.workers import Count, Workers
from dist_iova.config import Config
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import capacity, least_capacity
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.lock import claimed, require_room_for_refit
from dist_iova.storage.files import Location, require_seen
from dist_iova.store.folder import Store
from dist_iova.training.events import Event, Link
from dist_iova.training.job import TrainingJob
from dist_iova.training.loop import explaining_out_of_memory
from dist_iova.training.monitoring.progress import ProgressDisplay
from dist_iova.training.monitoring.tracking import WandbMirror
from dist_iova.training.planning.resolve import resolve
from dist_iova.training.transfer.resume import resumed_config, resumed_warm_start
from dist_iova.training.transfer.warm_start import warm_config

log = logging.getLogger(__name__)


def supervise(
    store: Store,
    out: Location,
    changes: Mapping[str, Any],
    workers: Count,
    *,
    resume: bool,
    quiet: bool,
    warm: Location | None = None,
    refit: bool = False,
) -> None:
    with signals_put_off() as stop, ExitStack() as stack:
        mark = None if launch.is_follower() else stack.enter_context(claimed(out, resume=resume)).resolve()
        folder, earlier = out.resolve(), RunFolder.found_at(out) if resume else None
        if earlier:
            config, warm = resumed_config(earlier, store, changes), resumed_warm_start(earlier, warm)
            refit = refit or earlier.data.refit
        else:
            config = warm_config(RunFolder.open(warm), store, changes) if warm else models.configure(changes)
            warm = warm and warm.resolve()
        if refit and mark:
            require_room_for_refit(out)
        if resume and not earlier and mark:
            log.info("%s holds no run yet, so a new one starts.", out)
        _refuse_what_cannot_fit_here(config, store, workers)
        # A worker configures the model again, because a class made by subscripting Config cannot be pickled.
        settings, wanted = config.model_dump(), Workers.parse(workers)
        elastic = wanted.least < wanted.most and not launch.on_this_machine(workers, config.train.device)

        def job(group: Group, link: Link) -> int:
            claim, config = group.all_gather_object(mark)[0] or folder, models.configure(settings)
            group.run_on_all(store.require_here)
            group.run_on_all(lambda: require_seen(claim))
            if elastic:  # better refused now than when nodes are lost
                resolve(config, store.summary, group.device, wanted.least, least_capacity(group))
            with explaining_out_of_memory():
                return TrainingJob(store, folder, claim, warm, refit, group, link).run(config)

        display = stack.enter_context(closing(ProgressDisplay(quiet)))
        mirror = stack.enter_context(WandbMirror(config.tracking, folder))

        def listen(event: Event) -> None:
            display(event)
            mirror(event)

        link = Link(listen, lambda: stop.number)
        if stopped_by := launch.run(job, workers, config.train.device, link, config.parallel):
            stop.number = stopped_by  # under torchrun, another rank may have had the signal
            if mark:
                log.warning("Stopped, with a checkpoint in %s. Give --resume to go on.", out)


def _refuse_what_cannot_fit_here(config: Config, store: Store, workers: Count) -> None:
    """The workers check too, but a private cluster takes many seconds to start."""
    if local := launch.on_this_machine(workers, config.train.device):
        count, device = local[0], torch.device(local[1])
        resolve(config, store.summary, device, count, capacity(device, count))
