"""The cluster's side of a job on Ray: the actor that runs Ray Train, and what each worker does around the job."""

import logging
import os
import pickle
import re
import socket
import tempfile
import threading
import time
import traceback
import uuid
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from dist_iova.cluster.workers import Placement
from dist_iova.config import ParallelSettings
from dist_iova.errors import DistIovaError
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link, Notice

HEARTBEAT_SECONDS = 0.5
RESIZE_SECONDS = 60.0  # how often an elastic job looks for more room
_LOST_PEER = re.compile("gloo|nccl|operation timed out", re.IGNORECASE)
_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # Just after a node is lost, Ray Train still counts on it, and finds a smaller size only when this try times out.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


class Coordinator:
    """The actor that runs Ray Train, and passes messages between the driver and the workers."""

    def __init__(self) -> None:
        self._events = deque[Any]()
        self._stop_signal, self._heartbeats = 0, set[bool]()
        self._failure: DistIovaError | None = None

    def fail(self, error: DistIovaError) -> None:
        self._failure = self._failure or error

    def has_failed(self) -> bool:
        return self._failure is not None

    def post(self, event: Any) -> None:
        self._events.append(event)

    def heartbeat(self, busy: bool) -> int:
        self._heartbeats.add(busy)
        return self._stop_signal

    def collect(self, stop_signal: int) -> tuple[list[Any], set[bool]]:
        """Return the events and the heartbeats since the last call, and note the driver's stop signal."""
        self._stop_signal, heartbeats, self._heartbeats = stop_signal, self._heartbeats, set()
        return [self._events.popleft() for _ in range(len(self._events))], heartbeats

    def fit(self, handle: Any, job: bytes, placement: Placement, limits: ParallelSettings) -> Any:
        """Run the job under Ray Train, and return the first worker's result or a DistIovaError."""
        os.environ.update(_SETTINGS | dict(os.environ))
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer

        least, most = placement.workers
        with tempfile.TemporaryDirectory(prefix="dist-iova-", ignore_cleanup_errors=True) as unused_storage:
            trainer = TorchTrainer(
                lambda: _work(handle, job, placement),
                torch_config=_torch_config(placement, limits.timeout_seconds),
                scaling_config=ScalingConfig(
                    num_workers=most if least == most else (least, most),
                    elastic_resize_monitor_interval_s=RESIZE_SECONDS,
                    use_gpu=placement.device == "cuda",
                    resources_per_worker={"CPU": placement.cpus},
                ),
                run_config=RunConfig(
                    name=f"dist-iova-{uuid.uuid4().hex[:8]}",
                    storage_path=unused_storage,
                    failure_config=FailureConfig(max_failures=limits.restarts),
                    callbacks=[_no_retry_after_failure(handle)],
                ),
            )
            try:
                return trainer.fit().return_value
            except TrainingFailedError as error:
                cause = " ".join(str(error).split())[:600]
                return self._failure or DistIovaError(f"Gave up after at most {limits.restarts} restarts. {cause}")


def _no_retry_after_failure(coordinator: Any) -> Any:
    """Return a callback that stops Ray Train from retrying a worker's own failure.

    Ray Train would retry a bug as it does a lost worker, but it does not retry a callback that raises.
    """
    import ray
    from ray.train import UserCallback

    class NoRetry(UserCallback):
        def after_exception(self, run_context: Any, worker_exceptions: Any) -> None:
            if ray.get(coordinator.has_failed.remote()):
                raise RuntimeError("A worker failed of itself.")
            rank, error = min(worker_exceptions.items(), key=lambda failure: is_lost_peer(failure[1]))
            coordinator.post.remote(Notice(f"Worker {rank} was lost: {' '.join(str(error).split())[:400]}"))

    return NoRetry()


def _work(coordinator: Any, job: bytes, placement: Placement) -> Any:
    import ray

    placement.set_up_worker()
    group, stop_signal = Group.current(placement.device), 0

    # A job that is stuck, as on a stale mount, uses no processor time.
    on_linux = hasattr(time, "pthread_getcpuclockid")
    job_seconds = (
        partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident())) if on_linux else time.monotonic
    )

    def send_heartbeats() -> None:
        nonlocal stop_signal
        used = 0.0
        while True:
            before, used = used, job_seconds()
            stop_signal = ray.get(coordinator.heartbeat.remote(used > before))
            time.sleep(HEARTBEAT_SECONDS)

    def post(event: Any) -> None:
        ray.get(coordinator.post.remote(event))

    threading.Thread(target=send_heartbeats, daemon=True).start()
    if group.is_leader:
        logging.getLogger("dist_iova").addHandler(QueueHandler(SimpleNamespace(put_nowait=post)))
        logging.getLogger("dist_iova").setLevel(logging.INFO)
    link = Link(stop_signal=lambda: stop_signal)
    connected = placement.device == "cpu"  # NCCL connects on first use, and a failure there would only repeat
    try:
        group.all_reduce(torch.zeros(1, device=group.device)).item()
        connected = True
        return pickle.loads(job)(group, link._replace(report=post) if group.is_leader else link)
    except Exception as error:
        if not (connected and is_lost_peer(error)):
            ray.get(coordinator.fail.remote(_for_the_driver(error, group.rank)))
        raise


def is_lost_peer(error: Exception) -> bool:
    """Return whether a peer has gone or is too late, for which gloo and NCCL may raise a plain RuntimeError."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_LOST_PEER.search(str(error))))


def _for_the_driver(error: Exception, rank: int) -> DistIovaError:
    if isinstance(error, DistIovaError):
        return error
    detail = str(error) if isinstance(error, OSError) else "\n" + "".join(traceback.format_exception(error)).rstrip()
    return DistIovaError(f"Worker {rank}, on {socket.gethostname()}, failed: {detail}")


def _torch_config(placement: Placement, timeout_seconds: int) -> Any:
    from ray.train.torch import TorchConfig

    if placement.rendezvous is None:
        return TorchConfig(timeout_s=timeout_seconds)
    backend, folder = "nccl" if placement.device == "cuda" else "gloo", placement.rendezvous

    class FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            import ray

            address, size = (folder / uuid.uuid4().hex).as_uri(), len(worker_group)
            arguments = dist.init_process_group, backend, address, timedelta(seconds=timeout_seconds), size
            ray.get([worker_group.execute_single_async(rank, *arguments, rank) for rank in range(size)])

    @dataclass
    class FileConfig(TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    return FileConfig()
