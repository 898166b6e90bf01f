"""The workers of one job. A group of one needs no process group, and its collectives do nothing."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from dist_iova.errors import DistIovaError, InputError

CollectiveHook = Callable[[Callable[[], object], float], None]
"""Carries out a collective in which this worker sends so many bytes. It may also time it, or keep it to repeat."""

ALIGNMENT = 64  # tables are padded to a multiple of this many items, which keeps matrix units on their fast path

# Renamed after torch 2.11.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _at_once(collective: Callable[[], object], sent: float) -> None:
    collective()


@dataclass
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1
    _hook: CollectiveHook = field(default=_at_once, repr=False)
    _under_way: deque[Any] = field(default_factory=deque, repr=False)

    @classmethod
    def current(cls, device_type: str) -> "Group":
        """The default process group, on this process's current device."""
        _stop_gloo_preempting()
        return cls(current_device(device_type), dist.get_rank(), dist.get_world_size())

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def owners(self, layout: str) -> "Group":
        """The workers among which this worker's catalogue is divided: all of them, or itself alone."""
        return self if layout == "items" else Group(self.device)

    def replicas(self, owners: "Group") -> "Group":
        """The workers that hold the same items as this one."""
        return self if owners.size == 1 else Group(self.device)

    def share(self, count: int) -> slice:
        """This worker's rows of a batch. Nothing is repeated, so the last shares may be short or empty."""
        each = self._longest_share(count)
        return slice(min(each * self.rank, count), min(each * (self.rank + 1), count))

    def slice_of(self, items: int) -> range:
        """This worker's items. Only the last slice has padding, which therefore stands for nobody's item."""
        blocks = -(-items // ALIGNMENT)
        start, stop = (blocks * rank // self.size * ALIGNMENT for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, items))

    def deal(self, users: NDArray[np.int64], block: int) -> list[NDArray[np.int64]]:
        """This worker's block in each round, empty where the users run out.

        The blocks are the same for any number of workers, so their scores are too.
        """
        return [users[start + self.rank * block :][:block] for start in range(0, len(users), block * self.size)]

    @contextmanager
    def intercepted(self, hook: CollectiveHook) -> Iterator[None]:
        self._hook = hook
        try:
            yield
        finally:
            self._hook = _at_once

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Add up over workers, in place."""
        if self.size > 1:
            self._hook(lambda: dist.all_reduce(tensor), 2 * self._others(tensor))
        return tensor

    def start_all_reduces(self, tensors: Sequence[Tensor]) -> None:
        """As `all_reduce`, in the background."""

        def start() -> None:
            self._under_way.extend(dist.all_reduce(tensor, async_op=True) for tensor in tensors)

        self._hook(start, 2 * sum(map(self._others, tensors)))

    def wait(self) -> None:
        """Wait for the oldest collective that runs in the background."""
        self._hook(lambda: self._under_way.popleft().wait(), 0)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every worker's `tensor`, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        mine, stacked = tensor.contiguous().view(-1), tensor.new_empty(self.size, *tensor.shape)
        self._hook(lambda: _all_gather(stacked.view(-1), mine), self._others(stacked))
        return stacked

    def all_to_all(self, whole: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """Return this worker's share of the rows of every worker's `whole`, along a new first dimension.

        `meanwhile` runs while they travel.
        """
        share, each = self.share(len(whole)), self._longest_share(len(whole))
        sent = _filled(whole, each * self.size).view(self.size, each, *whole.shape[1:])
        received = torch.empty_like(sent)
        exchange = partial(dist.all_to_all_single, received, sent)
        if meanwhile:
            self._hook(lambda: self._under_way.append(exchange(async_op=True)), self._others(sent))
            meanwhile()
            self.wait()
        else:
            self._hook(exchange, self._others(sent))
        return received[:, : share.stop - share.start]

    def reduce_scatter(self, whole: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """Return this worker's share of the summed rows, in float32. gloo's own would send twice as much."""
        if self.size > 1:
            return self.all_to_all(whole, meanwhile).sum(0, dtype=torch.float32)
        if meanwhile:
            meanwhile()
        return whole

    def all_gather_rows(self, mine: Tensor, count: int) -> Tensor:
        """All `count` rows, from each worker's share of them."""
        return (
            mine if self.size == 1 else self.all_gather(_filled(mine, self._longest_share(count))).flatten(0, 1)[:count]
        )

    def log_sum_exp(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self.all_gather(tensor).logsumexp(0)

    def gather(self, tensor: Tensor, rows: int) -> Tensor:
        """On the leader, every worker's `tensor` in rank order, each filled with -1 up to `rows` rows."""
        if self.size == 1:
            return tensor
        filled = _filled(tensor, rows, -1)
        chunks = [torch.empty_like(filled) for _ in range(self.size)] if self.is_leader else None
        dist.gather(filled, chunks)
        return torch.cat(chunks) if chunks else tensor

    def all_gather_object[T](self, value: T) -> list[T]:
        """A small Python value from each worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_all[T](self, work: Callable[[], T]) -> list[T]:
        """Each worker's result. A refusal on one is raised on all, so that none is left waiting for it."""
        return [_accepted(outcome) for outcome in self.all_gather_object(_outcome(work))]

    def run_on_leader[T](self, work: Callable[[], T]) -> T:
        """As `run_on_all`, for work that the leader does alone."""
        outcomes: list[Any] = [_outcome(work) if self.is_leader else None]
        if self.size > 1:
            dist.broadcast_object_list(outcomes)
            self.all_gather_object(None)  # or the leader could run ahead, and change what the others have yet to read
        return _accepted(outcomes[0])

    def _longest_share(self, count: int) -> int:
        return -(-count // self.size)

    def _others(self, tensor: Tensor) -> float:
        """The bytes of `tensor` that fall to other workers."""
        return tensor.nbytes * (self.size - 1) / self.size


def _outcome[T](work: Callable[[], T]) -> T | DistIovaError:
    try:
        return work()
    except DistIovaError as error:
        return error


def _accepted[T](outcome: T | DistIovaError) -> T:
    if isinstance(outcome, DistIovaError):
        raise outcome
    return outcome


def _stop_gloo_preempting() -> None:
    """gloo's socket thread spins on a lock. With every core busy it would wake in place of the lock's holder, and
    each collective would last a time slice. A batch thread has the same share of the processor, but waits its turn.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _filled(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])


def current_device(device_type: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")


def choose_device(wanted: str, gpus: int, needed: int) -> str:
    """Resolve `auto`, and refuse a GPU job with fewer GPUs than workers."""
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return "cpu"
    if gpus < needed:
        raise InputError(
            f"{needed} worker(s) on device cuda need {needed} GPU(s), but {gpus} can be seen. "
            "Lower --workers, or choose the cpu device (train.device=cpu, or --device cpu)."
        )
    return "cuda"
