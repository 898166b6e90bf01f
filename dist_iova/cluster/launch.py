"""Chooses how a job's workers start: in this process, under torchrun, or under Ray Train."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from dist_iova.cluster.driver import Job, run_on_ray
from dist_iova.cluster.workers import Count, Workers, in_this_process, local_device_type, on_this_machine
from dist_iova.config import ParallelSettings
from dist_iova.errors import InputError
from dist_iova.parallel.group import Group, current_device
from dist_iova.parallel.link import Link

__all__ = ["is_follower", "local_device", "on_this_machine", "run"]

_UNLINKED, _DEFAULTS = Link(), ParallelSettings()


def run[T](job: Job[T], workers: Count, device: str, link: Link = _UNLINKED, limits: ParallelSettings = _DEFAULTS) -> T:
    """Run `job` on every worker, and return its result. Under Ray it runs again if a worker is lost."""
    wanted = Workers.parse(workers)
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device is {device!r}. Give auto, cpu or cuda.")
    if dist.is_torchelastic_launched():
        return _run_as_rank(job, wanted, device, link, limits)
    if in_this_process(wanted):
        return job(Group(local_device(device)), link)
    return run_on_ray(job, wanted, device, link, limits)


def local_device(wanted: str) -> torch.device:
    return current_device(local_device_type(wanted, 1))


def is_follower() -> bool:
    """Return whether this is one of torchrun's later ranks, which skip what a command does only once."""
    return dist.is_torchelastic_launched() and os.environ["RANK"] != "0"


def _run_as_rank[T](job: Job[T], workers: Workers, device: str, link: Link, limits: ParallelSettings) -> T:
    size = int(os.environ["WORLD_SIZE"])
    if workers.most > 1 and not workers.least <= size <= workers.most:
        raise InputError(f"--workers is {workers.least}, but torchrun started {size}. Leave --workers out.")
    device = local_device_type(device, int(os.environ["LOCAL_WORLD_SIZE"]))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        # Kept until exit: torchrun's store does not let a second group start cleanly.
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=limits.timeout_seconds))
        atexit.register(dist.destroy_process_group)
    group = Group.current(device)
    dist.barrier()  # every rank has checked --out before the leader fills it
    result = job(group, link if group.is_leader else Link(stop_signal=link.stop_signal))
    dist.barrier()  # and finds it complete on return
    return result
