"""Rows of the weighted Gram matrix XᵀWX, one at a time, so that the matrix itself never exists."""

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel
from dist_iova.ops.cpu.top_k import replace_least
from dist_iova.store.rows import Rows

Graph = tuple[Array, Array, Array, Array, Array]
"""The items and spans of the rows by user, those of the rows by item, and each user's weight."""


@helper
def _gram_row(graph: Graph, item: int, totals: Array, touched: Array) -> np.int64:
    """Add it to `totals`, which were zero, and list its entries in `touched`. Returns how many there are."""
    items, user_spans, users, item_spans, weights = graph
    count = np.uint64(0)
    for user in users[item_spans[item, 1] : item_spans[item, 2]]:
        weight = weights[user]
        for place in range(np.uint64(user_spans[user, 1]), np.uint64(user_spans[user, 2])):
            other = np.uint32(items[place])
            touched[count] = other
            count += np.uint64(totals[other] == 0)
            totals[other] += weight
    return np.int64(count)


@kernel
def _nearest(graph: Graph, items: Array, norms: Array, shrink: f32, lanes: int, found: Array, shared: Array) -> None:
    for lane in prange(lanes):
        totals, touched = np.zeros(len(norms), f32), np.empty(len(norms) + 1, np.uint32)
        for row in range(lane, len(found), lanes):
            item, heap = items[row], np.zeros(found.shape[1], np.int64)
            others = touched[: _gram_row(graph, item, totals, touched)]
            for other in others:
                cosine = f32(totals[other] / (norms[item] * norms[other] + shrink))
                key = np.int64(cosine.view(np.int32)) << 32 | ~np.int64(other) & 0xFFFFFFFF
                if key > heap[0] and other != item:
                    replace_least(heap, key)
            for slot, key in enumerate(np.sort(heap)[::-1]):
                found[row, slot] = ~key & 0xFFFFFFFF if key else -1
                shared[row, slot] = totals[found[row, slot]] if key else 0
            totals[others] = 0


@kernel
def _grams(graph: Graph, found: Array, asked: Array, starts: Array, lanes: int, out: Array) -> None:
    """`asked[starts[a] : starts[a + 1]]` are the flat places in `found` of the item a."""
    items, width = len(starts) - 1, found.shape[1]
    for lane in prange(lanes):
        totals, touched = np.zeros(items + 1, f32), np.empty(items + 1, np.uint32)  # -1 reads the last, a zero
        for item in range(lane, items, lanes):
            if starts[item] < starts[item + 1]:
                count = _gram_row(graph, item, totals, touched)
                for place in asked[starts[item] : starts[item + 1]]:
                    others, line = found[place // width], out[place]
                    for slot in range(np.uint64(place % width), np.uint64(width)):
                        line[slot] = totals[min(np.uint32(others[slot]), np.uint32(items))]
                totals[touched[:count]] = 0


class CpuGram:
    """Of packed rows on the host. `weights` has a positive value for each."""

    def __init__(self, by_user: Rows, weights: Tensor, items: int) -> None:
        by_item = by_user.transposed(items)
        self._graph = tuple(map(array, (by_user.items, by_user.spans, by_item.items, by_item.spans, weights)))
        self._norms = by_user.items.bincount(weights.repeat_interleave(by_user.lengths), items).sqrt().float()

    def nearest(self, items: Tensor, count: int, shrink: float) -> tuple[Tensor, Tensor]:
        shape = len(items), count
        found, shared = torch.empty(shape, dtype=torch.int32), torch.empty(shape)
        lanes = numba.get_num_threads()
        _nearest(self._graph, array(items), array(self._norms), f32(shrink), lanes, array(found), array(shared))
        return found, shared

    def among(self, found: Tensor) -> Tensor:
        wanted, asked = found.flatten().sort()
        starts = torch.searchsorted(wanted, torch.arange(len(self._norms) + 1, dtype=torch.int32))
        out = torch.from_numpy(np.zeros((found.numel(), found.shape[1]), f32))  # NumPy asks for huge pages
        _grams(self._graph, *map(array, (found, asked, starts)), numba.get_num_threads(), array(out))
        return out.view(*found.shape, found.shape[1])
