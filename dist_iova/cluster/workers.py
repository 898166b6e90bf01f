"""How many workers a job asks for, and where they fit."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from dist_iova.errors import InputError
from dist_iova.parallel import resources
from dist_iova.parallel.group import choose_device

log = logging.getLogger(__name__)

MOST_CPUS_A_WORKER = 8  # on a cluster that others may share

Count = int | str | tuple[int, int]
Nodes = list[dict[str, float]]  # each one's Ray resources


class Workers(NamedTuple):
    least: int
    most: int

    @classmethod
    def parse(cls, given: Count) -> "Workers":
        text = ":".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise InputError(f"--workers is {text}. Give 1 or more, or a range such as 2:8.")
        return cls(int(found[1]), int(found[2] or found[1]))


class Placement(NamedTuple):
    workers: Workers
    device: str
    cpus: int  # for each worker
    rendezvous: Path | None = None  # a folder, in place of a port that torch would open on every interface
    home: Path | None = None  # the user's, where the cluster was given another

    def set_up_worker(self) -> None:
        torch.set_num_threads(self.cpus)
        if self.home:
            os.environ["HOME"] = str(self.home)


def in_this_process(workers: Workers) -> bool:
    """Return whether a job runs where it was started. A Ray job does not, as its driver is on the head node."""
    # Ray sets the first in a job's driver, and the second if no --entrypoint-* option has reserved anything for it.
    on_head = {"RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"} <= os.environ.keys()
    return workers.most == 1 and not on_head


def on_this_machine(workers: Count, device: str) -> tuple[int, str] | None:
    """Return the number of workers and their device, or None unless they will run on a private cluster."""
    wanted = Workers.parse(workers)
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if wanted.most == 1 or connected or _cluster_address() or dist.is_torchelastic_launched():
        return None
    device = local_device_type(device, wanted.least)
    room = torch.cuda.device_count() if device == "cuda" else threads()
    return min(max(room, wanted.least), wanted.most), device


def threads() -> int:
    return min(torch.get_num_threads(), resources.cpus())


def _cluster_address() -> str:
    address = os.environ.get("RAY_ADDRESS", "")
    if address.startswith(("http://", "https://")):
        _warn_once(
            "RAY_ADDRESS names a dashboard, which takes only submitted jobs, so the workers run on this machine. "
            "To run them there, use `ray job submit` or launch/submit.sh."
        )
        return ""
    return address


def local_device_type(wanted: str, workers: int) -> str:
    gpus = torch.cuda.device_count()
    return choose_device(checked_device(wanted, gpus, cuda_problem), gpus, workers)


def checked_device(wanted: str, gpus: int, problem: Callable[[], str]) -> str:
    """Return `wanted`, but the CPU for `auto` if there are GPUs and `problem` says why they cannot be used."""
    if wanted == "cpu" or not gpus or not (reason := problem()):
        return wanted
    if wanted == "cuda":
        raise InputError(f"The GPUs cannot be used. Mend this, or choose the cpu device: {reason}")
    _warn_once(f"The GPUs cannot be used, so this job runs on the CPU: {reason}")
    return "cpu"


@cache  # torch says why only once
def cuda_problem() -> str:
    """Return why CUDA does not start, or nothing. Counting GPUs would not tell: it works under too old a driver."""
    with warnings.catch_warnings(record=True, action="always") as reasons:
        if torch.cuda.is_available():
            return ""
    return str(reasons[0].message) if reasons else f"torch {torch.__version__} finds no CUDA device."


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def count_gpus(nodes: Nodes) -> int:
    return int(sum(node.get("GPU", 0) for node in nodes))


def room_on(nodes: Nodes, device: str, cpus: int = 1) -> int:
    """Return how many workers with so many CPUs each fit on the nodes."""
    return sum(
        int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if device == "cuda" else sys.maxsize)) for node in nodes
    )


def place(nodes: Nodes, workers: Workers, device: str) -> Placement:
    """Gives each worker as many CPUs as fit. Left to itself, Ray would wait for ever for workers that do not."""
    device = choose_device(device, count_gpus(nodes), workers.least)
    if (room := room_on(nodes, device)) < workers.least:
        raise InputError(
            f"--workers is {workers.least}, but the Ray cluster has CPUs for {room}. Lower it, or add nodes."
        )
    wanted = room if device == "cuda" else workers.most  # so that no GPU is left without CPUs
    sizes = (cpus for cpus in range(MOST_CPUS_A_WORKER, 0, -1) if room_on(nodes, device, cpus) >= wanted)
    return Placement(workers, device, next(sizes, 1))
