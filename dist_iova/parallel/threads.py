"""Spreads work that releases the GIL, as NumPy's and Arrow's does, over a few threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from dist_iova.parallel.resources import cpus

_MOST_THREADS = 4  # each holds a task's temporary arrays


def map_threaded[T, R](work: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, taking few tasks ahead of them. A lone task starts no thread."""
    tasks = iter(tasks)
    first = list(islice(tasks, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    threads = min(cpus(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending = deque[Future[R]]()
        for task in chain(first, tasks):
            pending.append(pool.submit(work, task))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def run_threaded[T](work: Callable[[T], None], tasks: Iterable[T]) -> None:
    """Do tasks that each write to a place of their own."""
    for _ in map_threaded(work, tasks):
        pass
