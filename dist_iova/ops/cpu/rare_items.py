"""Ranks a mixture without a product for the items whose vectors are zero, which most of a long tail's are.

Such an item's score is a constant plus its sparse term. So the only ones that can enter a list are those that the
history links to, and the first few in order of that constant.
"""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel
from dist_iova.ops.cpu.sparse import value_at
from dist_iova.ops.cpu.top_k import key_of, replace_least
from dist_iova.ops.interface import LOW_WORD, NO_ITEM, Mixture
from dist_iova.parallel.group import ALIGNMENT
from dist_iova.store.rows import Rows


class RareItems:
    """Divides the items held, from `first`, into those with a vector and the rest."""

    def __init__(self, mixture: Mixture, has_vector: Tensor, first: int) -> None:
        self._first, self._embedded = first, has_vector.nonzero()[:, 0]
        self._padding = 0, -len(self._embedded) % ALIGNMENT
        self._places = torch.where(has_vector, has_vector.cumsum(0) - 1, -1).int()
        self._weights = F.pad(mixture.weights[self._embedded], (0, 0, *self._padding))
        self._bias = F.pad(mixture.bias[self._embedded], self._padding)
        places = self._places[mixture.by_source.items]
        self._to_embedded = _kept(mixture.by_source._replace(items=places), places >= 0)
        self._to_rare = _kept(mixture.by_source, places < 0)
        self._constants = mixture.bias.sigmoid() ** mixture.power
        order = self._constants.argsort(descending=True, stable=True)
        self._order = order[~has_vector[order]].int()

    def embedded(self, mixture: Mixture, bias: Tensor, seen: Rows) -> tuple[Mixture, Tensor, Rows]:
        """Return the same ranking task for the items with a vector alone, numbered from `first`."""
        column = seen.entries()[1] - self._first
        held = (column >= 0) & (column < len(self._places))
        places = self._places[column * held].where(held, -1)
        return (
            mixture._replace(weights=self._weights, bias=self._bias, by_source=self._to_embedded),
            F.pad(bias[self._embedded], self._padding, value=-torch.inf),
            Rows.of_lengths(places + self._first, seen.lengths),
        )

    def keep_best(self, mixture: Mixture, bias: Tensor, seen: Rows, best: Tensor) -> Tensor:
        """Give the keys that `embedded` led to their own item numbers, and let the rare items in."""
        places = (~best & LOW_WORD) - self._first
        known = best > NO_ITEM
        best[known] += places[known] - self._embedded[places[known]]
        scores = array(self._constants), f32(mixture.share), array(bias), f32(bias.max())
        history, layer = (tuple(map(array, rows[:2])) for rows in (mixture.history, self._to_rare))
        sparse = history, array(mixture.history.values), (*layer, array(self._to_rare.values))
        hidden, lanes = tuple(map(array, seen[:2])), min(numba.get_num_threads(), seen.size)
        _keep_best(scores, array(self._order), *sparse, hidden, self._first, lanes, array(best))
        return best


def _kept(rows: Rows, kept: Tensor) -> Rows:
    assert rows.values is not None
    return Rows.packed(rows.items[kept], F.pad(kept.cumsum(0), (1, 0))[rows.offsets], rows.values[kept])


@helper
def _offer(heap: Array, score: f32, item: int) -> None:
    key = key_of(score, item)
    if key > heap[0]:
        replace_least(heap, key)


@kernel
def _keep_best(
    scores: tuple[Array, f32, Array, f32],
    order: Array,
    history: tuple[Array, Array],
    values: Array | None,
    layer: tuple[Array, Array, Array],
    seen: tuple[Array, Array],
    first: int,
    lanes: int,
    best: Array,
) -> None:
    (constants, share, bias, greatest_bias), (items, spans), (targets, by_source, weights) = scores, history, layer
    for lane in prange(lanes):
        # An item's total and its place in `linked` count only while its mark is the row's number.
        marks, totals = np.full(len(bias), -1, np.int32), np.empty(len(bias), f32)
        linked = np.empty(len(bias), np.int32)
        for row in range(lane, len(best), lanes):
            heap, count = best[row], 0
            for item in seen[0][seen[1][row, 1] : seen[1][row, 2]]:
                if np.uint64(item - first) < np.uint64(len(bias)):
                    marks[item - first], totals[item - first] = row, -np.inf
            for place in range(spans[row, 1], spans[row, 2]):
                factor = (f32(1) - share) * value_at(values, place)
                for at in range(by_source[items[place], 1], by_source[items[place], 2]):
                    item = targets[at]
                    if marks[item] != row:
                        marks[item], totals[item], linked[count] = row, 0, item
                        count += 1
                    totals[item] += factor * weights[at]
            for item in linked[:count]:
                _offer(heap, share * constants[item] + totals[item] + bias[item], first + item)
            for item in order:
                if key_of(share * constants[item] + greatest_bias, 0) < heap[0]:
                    break
                if marks[item] != row:
                    _offer(heap, share * constants[item] + bias[item], first + item)
