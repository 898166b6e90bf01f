"""Brings batches of users to the device: in place on a CPU, resident on a GPU, or streamed when they do not fit."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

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
        self, matrix: Matrix, device: torch.device, stream: bool | str = "auto", *, ratings: bool = False
    ) -> None:
        self.matrix, self.device = matrix if ratings else replace(matrix, ratings=None), device
        if stream == "auto":
            on_gpu = device.type == "cuda"
            stream = on_gpu and matrix.indices.nbytes > RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        self.streaming = bool(stream)
        # On a CPU, `to` returns the mapped array itself.
        self._items = torch.from_numpy(matrix.indices[:0] if stream else matrix.indices).to(device)
        given = self.matrix.ratings
        self._ratings = None if given is None else torch.from_numpy(given[:0] if stream else given).to(device)

    def blocks(self, batches: Sequence[Users]) -> Iterator[Block]:
        """A block for each batch. Its items are valid until the next block is asked for."""
        if not batches:
            return
        if self.streaming:
            yield from self._stream(batches)
        else:
            users = np.concatenate(batches)
            yield from self._split(torch.from_numpy(users), torch.from_numpy(self.matrix.bounds(users)), batches)

    def _split(self, users: Tensor, bounds: Tensor, batches: Sequence[Users]) -> Iterator[Block]:
        users, bounds = users.to(self.device, non_blocking=True), bounds.to(self.device, non_blocking=True)
        for start, stop in pairwise(np.cumsum([0, *map(len, batches)]).tolist()):
            yield Block(self._items, users[start:stop], bounds[start:stop], self._ratings)

    def _stream(self, batches: Sequence[Users]) -> Iterator[Block]:
        lengths = self.matrix.lengths(EVERYTHING)
        sizes = np.array([lengths[batch].sum() for batch in batches])
        window_of = (sizes.cumsum() - sizes) // WINDOW_ENTRIES
        edges = [0, *(np.flatnonzero(np.diff(window_of)) + 1).tolist(), len(batches)]
        windows = [batches[start:stop] for start, stop in pairwise(edges)]
        # Captured graphs hold this buffer's address, so it is given room to spare and seldom moves.
        if len(self._items) < WINDOW_ENTRIES + sizes.max():
            self._items = torch.empty(2 * (WINDOW_ENTRIES + int(sizes.max())), dtype=torch.int32, device=self.device)
            if self._ratings is not None:
                self._ratings = self._ratings.new_empty(len(self._items))
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self._gather, windows[0])
            for number, window in enumerate(windows, 1):
                users, bounds, *entries = ahead.result()
                if number < len(windows):
                    ahead = pool.submit(self._gather, windows[number])
                for buffer, values in zip((self._items, self._ratings), entries, strict=False):
                    assert buffer is not None
                    buffer[: len(values)].copy_(values, non_blocking=True)
                yield from self._split(users, bounds, window)

    def _gather(self, window: Sequence[Users]) -> list[Tensor]:
        users = np.concatenate(window)
        rows = self.matrix.take(users)
        arrays = users, rows.bounds(np.arange(len(users))), rows.indices, rows.ratings
        tensors = [torch.from_numpy(array) for array in arrays if array is not None]
        if self.device.type != "cuda":
            return tensors
        with torch.cuda.device(self.device):
            return [tensor.pin_memory() for tensor in tensors]
