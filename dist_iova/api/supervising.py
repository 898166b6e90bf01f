"""The starting process's part in training: it locks the run folder, shows progress, and passes signals on."""

import logging
from contextlib import ExitStack, closing

import torch

from dist_iova.cluster import launch
from dist_iova.cluster.signals import signals_put_off
from dist_iova.cluster.workers import Count, Workers
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.parallel.memory import capacity, least_capacity
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.lock import lock_run, require_room_for_refit
from dist_iova.storage.files import require_seen
from dist_iova.training.events import Event
from dist_iova.training.loop import explaining_out_of_memory
from dist_iova.training.monitoring.progress import ProgressDisplay
from dist_iova.training.monitoring.tracking import WandbMirror
from dist_iova.training.request import TrainingRequest

log = logging.getLogger(__name__)


def supervise(request: TrainingRequest, workers: Count, quiet: bool) -> None:
    out, wanted = request.out, Workers.parse(workers)
    with signals_put_off() as stop, ExitStack() as stack:
        token = None if launch.is_follower() else stack.enter_context(lock_run(out, resume=request.resume)).resolve()
        job = request.resolve()
        if token and job.origin.lineage.refit:
            require_room_for_refit(out)
        if token and request.resume and not RunFolder.found_at(out):
            log.info("%s holds no run yet, so a new one starts.", out)
        device = job.settings.train.device
        # The workers check too, but a private cluster takes many seconds to start.
        if local := launch.on_this_machine(workers, device):
            count, here = local[0], torch.device(local[1])
            job.require_fits(here, count, capacity(here, count))

        def work(group: Group, link: Link) -> int:
            lock = group.all_gather_object(token)[0] or job.out
            group.run_on_all(job.store.require_here)
            group.run_on_all(lambda: require_seen(lock))
            if wanted.least < wanted.most and not local:  # better refused now than when nodes are lost
                job.require_fits(group.device, wanted.least, least_capacity(group))
            with explaining_out_of_memory():
                return job.run(group, link, lock)

        display = stack.enter_context(closing(ProgressDisplay(quiet)))
        mirror = stack.enter_context(WandbMirror(job.settings.tracking, job.out))

        def listen(event: Event) -> None:
            display(event)
            mirror(event)

        if stopped_by := launch.run(work, workers, device, Link(listen, lambda: stop.number), job.settings.parallel):
            stop.number = stopped_by  # under torchrun, another rank may have had the signal
            if token:
                log.warning("Stopped, with a checkpoint in %s. Give --resume to go on.", out)
