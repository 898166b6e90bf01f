"""The starting process's side of a job on Ray: relays events and signals, and waits for nothing for ever."""

import logging
import time
from collections.abc import Callable
from typing import Any

from dist_iova.cluster.connect import POLL_SECONDS, cluster_for, longest_wait
from dist_iova.cluster.ray_train import Coordinator
from dist_iova.cluster.workers import Workers
from dist_iova.config import ParallelSettings
from dist_iova.errors import DistIovaError
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link

type Job[T] = Callable[[Group, Link], T]

_LOST_SECONDS = 60  # without a heartbeat


def run_on_ray[T](job: Job[T], workers: Workers, device: str, link: Link, limits: ParallelSettings) -> T:
    with cluster_for(workers, device, limits, link.stop_signal) as placement:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        coordinator = ray.remote(num_cpus=0, max_concurrency=8, scheduling_strategy=here)(Coordinator).remote()
        try:
            # As bytes, so that only the workers import what the job needs.
            outcome = coordinator.fit.remote(coordinator, ray.cloudpickle.dumps(job), placement, limits)
            result: T = _relay(coordinator, outcome, link, Watchdog(longest_wait(limits)))
        except ray.exceptions.RayActorError as error:
            raise DistIovaError(f"The Ray cluster was lost: {str(error).splitlines()[-1]}") from None
        finally:
            ray.kill(coordinator)  # and with it Ray Train's controller and workers, which it owns
    if isinstance(result, DistIovaError):
        raise result
    return result


class Watchdog:
    """Ends a job whose workers are stuck, or one that is asked to stop while it has none to save a checkpoint."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._last_alive, self._last_busy = seconds, -float("inf"), time.monotonic()

    def note(self, heartbeats: set[bool]) -> None:
        """Record the workers' heartbeats, each of which says whether its worker was busy.

        A worker that waits for an upload is alive but not busy.
        """
        if heartbeats:
            self._last_alive = time.monotonic()
        if any(heartbeats):
            self._last_busy = time.monotonic()

    def check(self, stop_signal: int) -> None:
        if stop_signal and time.monotonic() - self._last_alive > _LOST_SECONDS:
            raise DistIovaError("Stopped while no worker was running.")
        if time.monotonic() - self._last_busy > self._seconds:
            raise DistIovaError(
                f"No worker has done anything for {self._seconds:.0f} s: Ray has no room for them, or they are stuck. "
                "Add nodes, lower --workers, check the storage, or raise parallel.timeout_seconds."
            )


def _relay(coordinator: Any, outcome: Any, link: Link, watchdog: Watchdog) -> Any:
    import ray

    poll, ended = None, False
    while True:
        if poll is None:
            ended = bool(ray.wait([outcome], timeout=POLL_SECONDS)[0])
            poll = coordinator.collect.remote(link.stop_signal())
        if ray.wait([poll], timeout=POLL_SECONDS)[0]:
            (events, heartbeats), poll = ray.get(poll), None
            for event in events:
                if not isinstance(event, logging.LogRecord):
                    link.report(event)
                elif logging.getLogger(event.name).isEnabledFor(event.levelno):
                    logging.getLogger(event.name).handle(event)
            if ended:
                return ray.get(outcome)
            watchdog.note(heartbeats)
        watchdog.check(link.stop_signal())
