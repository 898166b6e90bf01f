"""Runs tasks that have nothing to do with each other, each on one worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from dist_iova.cluster.connect import cluster_for
from dist_iova.cluster.workers import Placement, Workers, in_this_process
from dist_iova.config import ParallelSettings
from dist_iova.errors import DistIovaError

Tasks = Sequence[Callable[[], Any]]
Outcomes = Iterator[tuple[int, Any]]

_RETRIES = 2


@contextmanager
def task_pool(workers: Workers, device: str) -> Iterator[Callable[[Tasks], Outcomes]]:
    """Yields a function that runs tasks, and gives each one's index and result as it ends.

    A task that keeps losing its worker has a DistIovaError as its result.
    """
    if in_this_process(workers):
        yield lambda tasks: enumerate(task() for task in tasks)
        return
    with cluster_for(workers, device, ParallelSettings()) as placement:
        yield lambda tasks: _on_ray(tasks, placement)


def _on_ray(tasks: Tasks, placement: Placement) -> Outcomes:
    import ray

    gpus = int(placement.device == "cuda")
    # max_calls=0 keeps a worker, with its imports and compiled kernels, for the next task.
    remote = ray.remote(num_cpus=placement.cpus, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(_work)
    waiting, running = enumerate(tasks), dict[Any, int]()
    try:
        while True:
            for index, task in islice(waiting, placement.workers.most - len(running)):
                running[remote.remote(task, placement)] = index
            if not running:
                return
            for ended in ray.wait(list(running), timeout=1)[0]:  # a wait with no end would not see a signal
                try:
                    outcome = ray.get(ended)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    outcome = DistIovaError(f"Its worker was lost: {str(error).strip().splitlines()[0]}")
                yield running.pop(ended), outcome
    finally:
        for unfinished in running if ray.is_initialized() else ():
            ray.cancel(unfinished, force=True)


def _work(task: Callable[[], Any], placement: Placement) -> Any:
    placement.set_up_worker()
    return task()
