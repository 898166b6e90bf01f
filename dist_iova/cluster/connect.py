"""Starts a private Ray cluster, or joins a running one and has its autoscaler add the nodes that a job needs."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dist_iova.cluster.private import environment, private_cluster
from dist_iova.cluster.signals import handlers_kept
from dist_iova.cluster.workers import (
    Nodes,
    Placement,
    Workers,
    checked_device,
    count_gpus,
    cuda_problem,
    on_this_machine,
    place,
    room_on,
    threads,
)
from dist_iova.config import ParallelSettings
from dist_iova.errors import DistIovaError, InputError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_LEAST_START_SECONDS = 120
_AUTOSCALER_START_SECONDS = 60
_SETTINGS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # else `uv run` makes Ray upload the folder and build an environment


def longest_wait(limits: ParallelSettings) -> int:
    """Return the seconds for which a job waits for nodes, or for its workers to do anything."""
    return max(2 * limits.timeout_seconds, _LEAST_START_SECONDS)


@contextmanager
def cluster_for(
    workers: Workers, device: str, limits: ParallelSettings, stop_signal: Callable[[], int] = lambda: 0
) -> Iterator[Placement]:
    with environment(_SETTINGS | dict(os.environ)), ExitStack() as stack:
        if local := on_this_machine(workers, device):
            count, device = local
            cpus = max(1, threads() // count)
            with handlers_kept():  # ray.init takes SIGTERM for itself
                scratch = stack.enter_context(private_cluster(cpus * count, count if device == "cuda" else 0))
            yield Placement(Workers(count, count), device, cpus, scratch, Path.home())
            return
        with handlers_kept():
            _join(stack)
        grow = partial(_scale_up, workers.least, longest_wait(limits), stop_signal)
        if device != "cpu":
            grow("cuda")
            device = checked_device(device, count_gpus(_nodes()), _cuda_problem_on_a_node)
        if device == "cpu" or (device == "auto" and not count_gpus(_nodes())):
            grow("cpu")
        yield place(_nodes(), workers, device)


def _join(stack: ExitStack) -> None:
    import ray

    try:
        if not ray.is_initialized():
            stack.enter_context(ray.init(logging_level=logging.ERROR, log_to_driver=False))
    except (ValueError, ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"RAY_ADDRESS is {os.environ.get('RAY_ADDRESS')!r}, which cannot be joined. Give the HOST:PORT of a "
            f"cluster that this machine is a node of, or unset it. Ray says: {' '.join(str(error).split())}"
        ) from None


def _nodes() -> Nodes:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _scale_up(workers: int, seconds: float, stop_signal: Callable[[], int], device: str) -> None:
    """Ask the autoscaler for nodes, and return once the workers fit or it is known that no nodes will come."""
    import ray
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if room_on(_nodes(), device) >= workers or not is_autoscaler_v2(fetch_from_server=True):
        return
    log.info("Asking Ray's autoscaler for %d × %s, for up to %d s.", workers, device, seconds)
    # Unlike request_resources, a placement group leaves other jobs' requests alone, and ends if this process is killed.
    request = ray.util.placement_group([{"CPU": 1, "GPU": int(device == "cuda")}] * workers)
    start = time.monotonic()
    try:
        while room_on(_nodes(), device) < workers:
            waited, state = time.monotonic() - start, _autoscaler_state()
            absent = waited > _AUTOSCALER_START_SECONDS and not state.last_seen_cluster_resource_state_version
            if absent or any(request.id.hex() in group.details for group in state.infeasible_gang_resource_requests):
                log.info("The autoscaler cannot add them.")
                return
            if stop_signal():
                raise DistIovaError("Stopped while no worker was running.")
            if waited > seconds:
                raise DistIovaError(
                    f"Ray's autoscaler did not add nodes for {workers} × {device} in {seconds} s. "
                    "See `ray status`, or raise parallel.timeout_seconds."
                )
            time.sleep(POLL_SECONDS)
    finally:
        ray.util.remove_placement_group(request)


def _autoscaler_state() -> Any:
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state


def _cuda_problem_on_a_node() -> str:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def probe() -> str:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it reserves no GPU, so as not to wait for one
        return cuda_problem()

    node = next(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        return ray.get(ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(probe).remote())
    except ray.exceptions.RayError:  # a lost node says nothing of the others
        return ""
