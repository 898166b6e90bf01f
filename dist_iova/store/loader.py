"""Brings batches of users to the device: in place on a CPU, resident on a GPU, or streamed when they do not fit."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dist_iova.store.matrix import EVERYTHING, Matrix
from dist_iova.store.rows import Block

Users = NDArray[np.int64]

RESIDENT_SHARE = 0.25  # of the GPU's free memory
WINDOW_ENTRIES = 1 << 22


class BatchLoader:
    def __init__(
        self,
        matrix: Matrix,
        device: torch.device,
        stream: bool | str = "auto",
        *,
        ratings: bool = False,
        events: bool = False,
    ) -> None:
        """Blocks carry `ratings`, and `events` with their times and weights, only if they are asked for."""
        self.matrix, self.device = matrix, device
        unread: dict[str, Any] = {"returned": None, "events": None}
        unread |= ({} if ratings else {"ratings": None}) | ({} if events else {"weights": None})
        self._tables = [replace(table, **unread) for table in (matrix, matrix.events if events else None) if table]
        if stream == "auto":
            size = sum(array.nbytes for table in self._tables for array in table.columns.values())
            stream = device.type == "cuda" and size > RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        self.streaming = bool(stream)
        # On a CPU, `to` returns the mapped array itself.
        self._columns = [
            {name: torch.from_numpy(array[:0] if stream else array).to(device) for name, array in table.columns.items()}
            for table in self._tables
        ]

    def blocks(self, batches: Sequence[Users]) -> Iterator[Block]:
        """Yields a block for each batch. Its items are valid until the next block is asked for."""
        if not batches:
            return
        if self.streaming:
            yield from self._stream(batches)
        else:
            bounds = [torch.from_numpy(table.bounds(np.concatenate(batches))) for table in self._tables]
            yield from self._split(bounds, batches)

    def _split(self, bounds: list[Tensor], batches: Sequence[Users]) -> Iterator[Block]:
        users, whole = self._pinned(np.concatenate(batches)).to(self.device, non_blocking=True), None
        for columns, own in zip(self._columns[::-1], bounds[::-1], strict=True):  # the events first
            values = {name: column for name, column in columns.items() if name != "indices"}
            whole = Block(columns["indices"], users, own.to(self.device, non_blocking=True), events=whole, **values)
        assert whole is not None
        for start, stop in pairwise(np.cumsum([0, *map(len, batches)]).tolist()):
            yield whole.take(slice(start, stop))

    def _stream(self, batches: Sequence[Users]) -> Iterator[Block]:
        lengths = np.max([table.lengths(EVERYTHING) for table in self._tables], axis=0)
        sizes = np.array([lengths[batch].sum() for batch in batches])
        window_of = (sizes.cumsum() - sizes) // WINDOW_ENTRIES
        edges = [0, *(np.flatnonzero(np.diff(window_of)) + 1).tolist(), len(batches)]
        windows = [batches[start:stop] for start, stop in pairwise(edges)]
        # Captured graphs hold these buffers' addresses, so they are given room to spare and seldom move.
        if len(self._columns[0]["indices"]) < (room := WINDOW_ENTRIES + int(sizes.max())):
            self._columns = [{name: old.new_empty(2 * room) for name, old in each.items()} for each in self._columns]
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self._gather, windows[0])
            for number, window in enumerate(windows, 1):
                bounds, gathered = ahead.result()
                if number < len(windows):
                    ahead = pool.submit(self._gather, windows[number])
                for buffers, columns in zip(self._columns, gathered, strict=True):
                    for name, values in columns.items():
                        buffers[name][: len(values)].copy_(values, non_blocking=True)
                yield from self._split(bounds, window)

    def _gather(self, window: Sequence[Users]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        tables = [table.take(np.concatenate(window)) for table in self._tables]
        return (
            [self._pinned(table.bounds(np.arange(table.users))) for table in tables],
            [{name: self._pinned(array) for name, array in table.columns.items()} for table in tables],
        )

    def _pinned(self, array: NDArray[Any]) -> Tensor:
        if self.device.type != "cuda":
            return torch.from_numpy(array)
        with torch.cuda.device(self.device):
            return torch.from_numpy(array).pin_memory()
