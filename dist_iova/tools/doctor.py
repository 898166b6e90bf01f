"""Checks a machine or a cluster as a job would meet it, and lists every problem rather than the first."""

import platform
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any, NotRequired, TypedDict

import torch

from dist_iova import models
from dist_iova.cluster import launch
from dist_iova.cluster.workers import Count
from dist_iova.config import Config
from dist_iova.errors import DistIovaError
from dist_iova.ops.select import choose_kernels, load_ops
from dist_iova.parallel import memory
from dist_iova.parallel.group import Group
from dist_iova.storage.files import Address, Location, require_seen, scratch_beside, staged
from dist_iova.storage.output import locate_output
from dist_iova.storage.remote import Remote
from dist_iova.store.folder import Store
from dist_iova.tools import machine
from dist_iova.training.planning.memory import LAYOUTS, Planner
from dist_iova.training.planning.resolve import resolve_training

_PACKAGES = "dist_iova", "torch", "triton", "numba", "numpy", "pyarrow", "safetensors", "ray", "wandb", "duckdb"
_LARGE_MESSAGE = 1 << 22  # float32 values
_REPEATS = 10


class Worker(TypedDict, total=False):
    host: str
    device: str
    versions: dict[str, str | None]
    kernels: str
    kernels_match_definition: bool
    sees_data: bool
    writes_out: bool


class Findings(TypedDict):
    versions: dict[str, str | None]
    workers: dict[int, Worker]
    all_reduce: NotRequired[dict[str, float]]
    memory_gib: dict[str, float]
    layout: NotRequired[str]
    problems: list[str]


def doctor(data: Address | None, out: Address | None, changes: Mapping[str, Any], workers: Count) -> Findings:
    """Returns what the workers found. Its `problems` is empty when all is well."""
    config, store = models.configure(changes), None if data is None else Store.open(data).verified()
    settings = config.model_dump()
    with ExitStack() as stack:
        scratch = None
        if out is not None and not launch.is_follower():
            place = locate_output(out)
            inside = isinstance(place, Remote) or place.is_dir()
            scratch = stack.enter_context(scratch_beside(place / "doctor" if inside else place))
        found = launch.run(
            lambda group, _: _examine(group, models.configure(settings), store, group.all_gather_object(scratch)[0]),
            workers,
            config.train.device,
            limits=config.parallel,
        )
    versions = found["versions"] = _versions()  # of this process
    for rank, worker in found["workers"].items():
        for name, version in worker.pop("versions").items():
            if name != "dist_iova" and version and versions[name] and version != versions[name]:
                found["problems"].append(f"Worker {rank} has {name} {version}, but this process has {versions[name]}.")
    return found


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def _examine(group: Group, config: Config, store: Store | None, scratch: Location | None) -> Findings:
    problems: list[str] = []
    device, capacity = group.device, memory.least_capacity(group)
    me: Worker = {
        "host": socket.gethostname(),
        "device": machine.describe(torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"),
        "versions": _versions(),
    }

    @contextmanager
    def noting_problems() -> Iterator[None]:
        try:
            yield
        except (DistIovaError, OSError) as error:
            problems.append(str(error))

    with noting_problems():
        me["kernels"] = choose_kernels(config.train.kernels, device.type)
        load_ops(me["kernels"], device, check=True)
        me["kernels_match_definition"] = True
    if store:
        with noting_problems():
            me["sees_data"] = False
            store.require_here()
            me["sees_data"] = True
    if scratch:
        with noting_problems():
            me["writes_out"] = False
            require_seen(scratch)
            with staged(scratch / f"worker-{group.rank}") as draft:
                draft.write_text("written")
            me["writes_out"] = True

    found = Findings(
        versions={},
        workers=dict(enumerate(group.all_gather_object(me))),
        memory_gib={"a_worker_has": capacity / memory.GIB},
        problems=[],
    )
    if group.size > 1:
        with noting_problems():
            found["all_reduce"] = _time_all_reduce(group)
    if store:
        with noting_problems():
            planner = Planner(resolve_training(config, store.summary, device), store.summary)
            for layout in LAYOUTS if planner.can_slice else LAYOUTS[:1]:
                found["memory_gib"][f"{layout}_layout_needs"] = planner.training_bytes(layout, group.size) / memory.GIB
            found["layout"] = planner.training_layout(group.size, capacity)
    found["problems"] += dict.fromkeys(text for each in group.all_gather_object(problems) for text in each)
    return found


def _time_all_reduce(group: Group) -> dict[str, float]:
    def seconds(size: int) -> float:
        values = torch.zeros(size, device=group.device)
        group.all_reduce(values)[0].item()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            group.all_reduce(values)
        values[0].item()
        return (time.perf_counter() - start) / _REPEATS

    sent = 2 * 4 * _LARGE_MESSAGE * (group.size - 1) / group.size
    speed = {"latency_us": seconds(1) * 1e6, "gb_per_s": sent / seconds(_LARGE_MESSAGE) / 1e9}
    total, wanted = (
        group.all_reduce(torch.tensor(group.rank + 1, device=group.device)).item(),
        sum(range(group.size + 1)),
    )
    if total != wanted:
        raise DistIovaError(f"An all-reduce gave {total} on worker {group.rank}, and should give {wanted}.")
    return speed
