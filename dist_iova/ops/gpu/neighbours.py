"""Rows of the weighted Gram matrix XᵀWX, a block at a time, so that the matrix itself never exists."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dist_iova.ops.interface import Ops
from dist_iova.ops.layers import aligned
from dist_iova.store.rows import Rows

_VALUES_AT_ONCE = 1 << 27


class GpuGram:
    """Of packed rows on the device. `weights` has a positive value for each."""

    def __init__(self, by_user: Rows, weights: Tensor, items: int, ops: Ops) -> None:
        by_item = by_user.transposed(items)
        self._by_user, self._by_item, self._ops = by_user, by_item._replace(values=weights[by_item.items]), ops
        self._width = aligned(items + 1)  # -1 reads the last column, a zero
        self._norms = by_user.items.bincount(weights.repeat_interleave(by_user.lengths), self._width).sqrt().float()

    def _blocks(self, items: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields places in `items`, with those items' dense rows."""
        height = max(_VALUES_AT_ONCE // self._width, 1)
        for start in range(0, len(items), height):
            rows = self._by_item._replace(spans=self._by_item.spans[items[start : start + height]])
            yield slice(start, start + rows.size), self._ops.sparse_product(rows, self._by_user, self._width)

    def nearest(self, items: Tensor, count: int, shrink: float) -> tuple[Tensor, Tensor]:
        found, shared = items.new_empty(len(items), count, dtype=torch.int32), self._norms.new_empty(len(items), count)
        for part, totals in self._blocks(items):
            cosines = totals / torch.outer(self._norms[items[part]], self._norms).add_(shrink)
            themselves = Rows.of_lengths(items[part].int(), torch.ones_like(items[part]))
            best = self._ops.best_of(cosines, torch.zeros_like(self._norms), themselves, count)
            found[part] = best.items.where(best.scores > 0, -1)
            shared[part] = totals.gather(1, found[part].long() % self._width)
        return found, shared

    def among(self, found: Tensor) -> Tensor:
        width = found.shape[1]
        wanted, places = found.flatten().sort()
        items, lines, counts = wanted.unique_consecutive(return_inverse=True, return_counts=True)
        edges, skipped = [0, *counts.cumsum(0).tolist()], int((items < 0).sum())
        out = self._norms.new_zeros(found.numel(), width)
        for part, totals in self._blocks(items[skipped:]):
            asked = slice(edges[skipped + part.start], edges[skipped + part.stop])
            line = lines[asked] - skipped - part.start
            out[places[asked]] = totals[line[:, None], found[places[asked] // width]]
        return out.view(*found.shape, width)
