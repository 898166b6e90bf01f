"""Each row's best keys are a min-heap; a block of scores that cannot enter it is passed over with vector compares."""

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel
from dist_iova.store.rows import Rows

_BLOCK, _GROUPS = 32, 512


@helper
def _sortable(score: f32) -> np.int32:
    bits = f32(score + f32(0)).view(np.int32)  # adding zero turns -0 into +0
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@helper
def key_of(score: f32, item: int) -> np.int64:
    return np.int64(_sortable(score)) << 32 | ~np.int64(item) & 0xFFFFFFFF


@helper
def replace_least(heap: Array, key: int) -> None:
    at, child = 0, 1
    while child < len(heap):
        child += heap[min(child + 1, len(heap) - 1)] < heap[child]
        if heap[child] >= key:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = key


@helper
def _below_kth(values: Array, bias: Array, k: int) -> np.int32:
    """A score that at least k exceed, and not many more: the k-th greatest maximum of some groups is such a bound."""
    maxima = np.full(_GROUPS, np.int32(-(2**31)))
    for start in range(0, len(values) - _GROUPS + 1, _GROUPS):
        for group in range(_GROUPS):
            at = np.uint64(start + group)
            maxima[group] = max(maxima[group], _sortable(values[at] + bias[at]))
    low, high = np.int64(-(2**31)), np.int64(maxima.max())
    while high - low > 1:
        middle, above = np.int32((low + high) >> 1), np.int32(0)
        for group in range(_GROUPS):
            above = np.int32(above + np.int32(maxima[group] > middle))
        low, high = (np.int64(middle), high) if above >= k else (low, np.int64(middle))
        if above == k:
            break
    return np.int32(low)


@kernel
def _keep_best(scores: Array, bias: Array, first: int, items: Array, spans: Array, best: Array) -> None:
    for row in prange(len(scores)):
        values, heap = scores[row], best[row]
        for item in items[spans[row, 1] : spans[row, 2]]:
            if np.uint64(item - first) < np.uint64(len(values)):
                values[item - first] = -np.inf
        # Items come in rising order, so one that only ties with the least key never enters.
        least = np.int32(heap[0] >> 32)
        if least == _sortable(f32(-np.inf)) and 2 * len(heap) <= _GROUPS <= len(values):
            least = max(least, _below_kth(values, bias, len(heap)))
        for block in range(len(values) // _BLOCK):
            hits = np.uint32(0)
            for offset in range(_BLOCK):
                at = np.uint64(block * _BLOCK + offset)
                hits = np.uint32(hits | np.uint32(_sortable(values[at] + bias[at]) > least) << np.uint32(offset))
            while hits:
                column = block * _BLOCK + np.int64(trailing_zeros(hits))
                hits = np.uint32(hits & hits - np.uint32(1))
                score = values[column] + bias[column]
                if _sortable(score) > least:
                    replace_least(heap, key_of(score, first + column))
                    least = max(least, np.int32(heap[0] >> 32))


def keep_best(scores: Tensor, bias: Tensor, first: int, seen: Rows, best: Tensor) -> Tensor:
    _keep_best(array(scores), array(bias), first, array(seen.items), array(seen.spans), array(best))
    return best


def best_first(best: Tensor) -> Tensor:
    best.numpy().sort()  # NumPy's vectorised sort is several times as fast as torch's on short rows
    return best.flip(1)
