"""Starts a job's workers under Ray Train, and relays what the leader reports."""

import logging
import os
import queue
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from dist_iova.cluster.launch import Job, Listener, T, ignore
from dist_iova.cluster.private import private_cluster
from dist_iova.errors import DistIovaError, InputError
from dist_iova.parallel.group import Group, choose_device

MOST_CPUS_A_WORKER = 8  # on a cluster that others may share
_SETTINGS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else `uv run` makes Ray upload the folder and build a new environment
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "180",
}


class Placement(NamedTuple):
    device: str
    cpus: int  # for each worker
    rendezvous: Path | None = None  # a file, in place of a port that torch would open on every interface


def run_on_ray(job: Job[T], workers: int, device: str, listener: Listener) -> T:
    with patch.dict(os.environ, _SETTINGS | dict(os.environ)), _cluster(workers, device) as placement:
        from ray.util.queue import Queue

        events, outcome = Queue(actor_options={"num_cpus": 0}), Future[T]()

        def fit() -> None:
            try:
                outcome.set_result(_fit(job, workers, placement, events))
            except BaseException as error:
                outcome.set_exception(error)

        # Off the main thread, Ray Train leaves Ctrl-C alone; its own handler would exit with status 0.
        threading.Thread(target=fit, daemon=True).start()
        while not (outcome.done() and events.empty()):
            with suppress(queue.Empty):
                listener(events.get(timeout=0.2))
        return outcome.result()


@contextmanager
def _cluster(workers: int, device: str) -> Iterator[Placement]:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if not connected and not os.environ.get("RAY_ADDRESS"):
        device = choose_device(device, torch.cuda.device_count(), workers)
        cpus = max(1, torch.get_num_threads() // workers)
        with private_cluster(cpus * workers, workers if device == "cuda" else 0) as scratch:
            yield Placement(device, cpus, scratch / "rendezvous")
        return
    import ray

    with ExitStack() as stack:
        if not connected:
            stack.enter_context(ray.init(logging_level=logging.ERROR, log_to_driver=False))
        yield place([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, device)


def place(nodes: list[dict[str, float]], workers: int, device: str) -> Placement:
    """The most CPUs a worker with which all fit. Left to itself, Ray would wait for ever for workers that cannot."""
    device = choose_device(device, int(sum(node.get("GPU", 0) for node in nodes)), workers)

    def room(cpus: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if device == "cuda" else workers) for node in nodes
        )

    for cpus in range(1 if device == "cuda" else MOST_CPUS_A_WORKER, 0, -1):
        if room(cpus) >= workers:
            return Placement(device, cpus)
    raise InputError(f"--workers is {workers}, but the Ray cluster has CPUs for {room(1):.0f}. Lower it, or add nodes.")


def _fit(job: Job[T], workers: int, placement: Placement, events: Any) -> T:
    from ray.train import ControllerError, FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
    from ray.train.torch import TorchTrainer

    def work() -> T:
        torch.set_num_threads(placement.cpus)
        group = Group.current(placement.device)
        return job(group, events.put if group.leads else ignore)

    with tempfile.TemporaryDirectory(prefix="dist-iova-", ignore_cleanup_errors=True) as unused_storage:
        trainer = TorchTrainer(
            work,
            torch_config=_torch_config(placement),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=placement.device == "cuda", resources_per_worker={"CPU": placement.cpus}
            ),
            run_config=RunConfig(
                name=f"dist-iova-{uuid.uuid4().hex[:8]}",
                storage_path=unused_storage,
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env={"env_vars": {"HOME": str(Path.home())}} if placement.rendezvous else None,
            ),
        )
        try:
            result: T = trainer.fit().return_value
        except WorkerGroupError as error:
            for failure in error.worker_failures.values():
                if isinstance(failure, DistIovaError):
                    raise failure from None
            raise
        except ControllerError as error:
            raise DistIovaError(f"Ray Train could not start {workers} workers: {error}") from error
    return result


def _torch_config(placement: Placement) -> Any:
    from ray.train.torch import TorchConfig

    if placement.rendezvous is None:
        return TorchConfig()
    backend, address = "nccl" if placement.device == "cuda" else "gloo", placement.rendezvous.as_uri()

    class FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            import ray

            size, start = len(worker_group), worker_group.execute_single_async
            ray.get([start(rank, dist.init_process_group, backend, address, None, size, rank) for rank in range(size)])

    @dataclass
    class FileConfig(TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    return FileConfig()
