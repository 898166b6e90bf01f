"""The starting process's side of a job on Ray: finds a cluster, relays events, and waits for nothing for ever."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from dist_iova.cluster.launch import Job, T, on_this_machine
from dist_iova.cluster.private import private_cluster
from dist_iova.cluster.ray_train import Coordinator
from dist_iova.cluster.signals import handlers_kept
from dist_iova.cluster.workers import Placement, Workers, place
from dist_iova.config import ParallelSettings
from dist_iova.errors import DistIovaError
from dist_iova.training.events import Link

_POLL_SECONDS = 0.5
_LEAST_START_SECONDS = 120
_SILENCE_BEFORE_STOPPING = 60  # a worker that is saving may be slow to answer
_SETTINGS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # else `uv run` makes Ray upload the folder and build an environment


def run_on_ray(job: Job[T], workers: Workers, device: str, link: Link, limits: ParallelSettings) -> T:
    with cluster_for(workers, device) as placement:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        coordinator = ray.remote(num_cpus=0, max_concurrency=8, scheduling_strategy=here)(Coordinator).remote()
        try:
            # As bytes, so that only the workers import what the job needs.
            outcome = coordinator.fit.remote(coordinator, ray.cloudpickle.dumps(job), placement, limits)
            result: T = _relay(coordinator, outcome, link, max(2 * limits.timeout_seconds, _LEAST_START_SECONDS))
        except ray.exceptions.RayActorError as error:
            raise DistIovaError(f"The Ray cluster was lost: {str(error).splitlines()[-1]}") from None
        finally:
            ray.kill(coordinator)  # and with it Ray Train's controller and workers, which it owns
    if isinstance(result, DistIovaError):
        raise result
    return result


def _relay(coordinator: Any, outcome: Any, link: Link, patience: float) -> Any:
    import ray

    last_heard, ever_heard, news, ended = time.monotonic(), False, None, False
    while True:
        if news is None:
            ended = bool(ray.wait([outcome], timeout=_POLL_SECONDS)[0])
            news = coordinator.collect.remote(link.stop_signal())
        if ray.wait([news], timeout=_POLL_SECONDS)[0]:
            (events, heard), news = ray.get(news), None
            for event in events:
                link.report(event)
            if ended:
                return ray.get(outcome)
            if heard:
                last_heard, ever_heard = time.monotonic(), True
        silence = time.monotonic() - last_heard
        if link.stop_signal() and (not ever_heard or silence > _SILENCE_BEFORE_STOPPING):
            raise DistIovaError("Stopped while no worker was running.")
        if silence > patience:
            raise DistIovaError(
                f"No worker has done anything for {patience:.0f} s: Ray has no room for them, or they are stuck. "
                "Add nodes, lower --workers, check the storage, or raise parallel.timeout_seconds."
            )


@contextmanager
def cluster_for(workers: Workers, device: str) -> Iterator[Placement]:
    with patch.dict(os.environ, _SETTINGS | dict(os.environ)), ExitStack() as stack:
        with handlers_kept():  # ray.init takes SIGTERM for itself
            if local := on_this_machine(workers, device):
                count, device = local
                cpus = max(1, torch.get_num_threads() // count)
                scratch = stack.enter_context(private_cluster(cpus * count, count if device == "cuda" else 0))
                placement = Placement(Workers(count, count), device, cpus, scratch, Path.home())
            else:
                import ray

                if not ray.is_initialized():
                    stack.enter_context(ray.init(logging_level=logging.ERROR, log_to_driver=False))
                placement = place([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, device)
        yield placement
