"""Counts of what follows what, one item at a time, so that no list of pairs of events ever exists.

Events with one time are a basket. A pair weighs less the more events lie between the middles of its two baskets.
"""

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel
from dist_iova.ops.cpu.top_k import replace_least
from dist_iova.store.rows import Rows

_REACH = 24  # events between two baskets
_LARGEST_BASKET = 256  # a larger one says little of any pair, and would cost its size squared
_BACKWARDS = 0.5  # the weight of a pair that came in the other order
_OLDEST = 0.02  # the weight that an event never falls below
_SHRINK = 2.0  # added to an item's count, so that one event does not make a rule


@helper
def _basket(times: Array, place: int) -> tuple[int, int]:
    """The span of the basket at `place` in a row, which is cut short once it is too large."""
    start, stop = place, place + 1
    while start > 0 and times[start - 1] == times[place] and stop - start <= _LARGEST_BASKET:
        start -= 1
    while stop < len(times) and times[stop] == times[place] and stop - start <= _LARGEST_BASKET:
        stop += 1
    return start, stop


@helper
def _add_near(items: Array, times: Array, place: int, weight: f32, totals: Array, touched: Array, count: int) -> int:
    """Add one event's pairs in its row to `totals`, and list the entries that were zero from `touched[count]` on."""
    start, stop = _basket(times, place)
    for direction in (0, -1, 1):
        at = place if direction == 0 else start - 1 if direction < 0 else stop
        while 0 <= at < len(times) and start - _REACH <= at < stop + _REACH:
            first, last = _basket(times, at)
            if max(last - first, stop - start) > _LARGEST_BASKET:
                break
            distance = abs(first + last - start - stop) / 2 if direction else (stop - start) / 2
            share = f32(weight * (_BACKWARDS if direction > 0 else 1) * 3 / (2 + distance))
            for other in items[first:last]:
                touched[count] = other
                count += totals[other] == 0
                totals[other] += share
            at = -1 if direction == 0 else first - 1 if direction < 0 else last
    return count


@kernel
def _leading_to(
    events: tuple[Array, ...], by_item: tuple[Array, ...], first: int, lanes: int, found: Array, shares: Array
) -> None:
    (items, times, weights, offsets), (places, starts, counts) = events, by_item
    for lane in prange(lanes):
        totals, touched = np.zeros(len(counts), f32), np.empty(len(counts) + 1, np.int32)
        for row in range(lane, len(found), lanes):
            item, heap, count = first + row, np.zeros(found.shape[1], np.int64), 0
            for place in places[starts[item] : starts[item + 1]]:
                user = np.searchsorted(offsets, place, side="right")
                start, stop = offsets[user - 1], offsets[user]
                own_items, own_times = items[start:stop], times[start:stop]
                count = _add_near(own_items, own_times, place - start, weights[place], totals, touched, count)
            for other in touched[:count]:
                key = np.int64(f32(totals[other] / counts[other]).view(np.int32)) << 32 | ~np.int64(other) & 0xFFFFFFFF
                if key > heap[0] and other != item:
                    replace_least(heap, key)
                totals[other] = 0
            for slot, key in enumerate(np.sort(heap)[::-1]):
                found[row, slot], shares[row, slot] = ~key & 0xFFFFFFFF if key else -1, key >> 32


class Sequences:
    """Of packed rows of events on the host. An event's weight halves with every `half_life` of its age."""

    def __init__(self, events: Rows, items: int, half_life: float) -> None:
        assert events.times is not None
        weights = torch.exp2((events.times - events.times.max()).float() / half_life) + _OLDEST
        self._events = tuple(map(array, (events.items, events.times, weights, events.offsets)))
        starts = Rows.of_lengths(events.items, events.items.bincount(minlength=items)).offsets
        counts = 3 * (events.items.bincount(weights.double(), items) + _SHRINK).float()
        self._by_item = tuple(map(array, (events.items.argsort(stable=True), starts, counts)))

    def leading_to(self, items: slice, count: int) -> Tensor:
        """For each item, the others that it most often follows, or -1, above the bits of those shares."""
        found, shares = torch.empty(2, items.stop - items.start, count, dtype=torch.int32)
        _leading_to(self._events, self._by_item, items.start, numba.get_num_threads(), array(found), array(shares))
        return torch.stack([found, shares], 1)
