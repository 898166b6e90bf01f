"""Chooses how a job's workers start: in this process, under torchrun, or under Ray Train."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dist_iova.errors import InputError
from dist_iova.parallel.group import Group, choose_device, current_device

T = TypeVar("T")
Listener = Callable[[Any], None]
Job = Callable[[Group, Listener], T]


def ignore(event: Any) -> None:
    """The listener of every worker but the leader."""


def run(job: Job[T], workers: int, device: str, listener: Listener = ignore) -> T:
    """Run `job` on every worker, and return its result. What the leader reports reaches `listener` in this process."""
    if workers < 1:
        raise InputError(f"--workers is {workers}. Give 1 or more.")
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device is {device!r}. Give auto, cpu or cuda.")
    if dist.is_torchelastic_launched():
        return _run_as_rank(job, workers, device, listener)
    if workers == 1:
        return job(Group(local_device(device)), listener)
    from dist_iova.cluster.ray_train import run_on_ray

    return run_on_ray(job, workers, device, listener)


def local_device(wanted: str) -> torch.device:
    return current_device(choose_device(wanted, torch.cuda.device_count(), 1))


def _run_as_rank(job: Job[T], workers: int, device: str, listener: Listener) -> T:
    if workers not in (1, int(os.environ["WORLD_SIZE"])):
        raise InputError(
            f"--workers is {workers}, but torchrun started {os.environ['WORLD_SIZE']}. Leave --workers out."
        )
    device = choose_device(device, torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"]))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        # Kept until exit: torchrun's store does not let a second group start cleanly.
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    group = Group.current(device)
    dist.barrier()  # every rank has checked --out before the leader fills it
    result = job(group, listener if group.leads else ignore)
    dist.barrier()  # and finds it complete on return
    return result
