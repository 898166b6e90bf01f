"""A model's own `lists`, made traceable: a function from a batch of histories to every item's score."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_iova import models
from dist_iova.models.temporal.history import sums
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker
from dist_iova.ops.noise import Dropout
from dist_iova.ops.plain import PlainOps
from dist_iova.ops.user_table import UserTable
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.runs.snapshot import Tensors
from dist_iova.store.rows import COLD_USER, Rows


class Scorer(nn.Module):
    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        catalogue = Catalogue.of(run.data.summary, TracedOps(), Group(torch.device("cpu")), "fp32")
        model = models.build(models.configure(run.settings), catalogue).requires_grad_(False)
        run.weights.read_into(Tensors.of(model))
        for part in model.modules():
            if isinstance(part, Ranker):
                part.top_k = partial(_all_at_once, part)  # type: ignore[method-assign]
            elif isinstance(part, UserTable):
                part.values = part.values.new_zeros(1, part.values.shape[1])  # a cold user's: no user's is shipped
        # Not a submodule, so that only the tensors which scoring reads enter the graph.
        self._lists, self._items, self.reads_events = model.lists, catalogue.items, model.reads_events

    def forward(self, history: Tensor, times: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        rows = _TracedRows.of(history, self._items)
        if times is not None and weights is not None:
            rows = _TracedRows(*rows[:2], events=_TracedRows.of_events(history, times, weights, self._items))
        return self._lists(rows, Constraints(rows), self._items).scores[:, : self._items]


class _TracedRows(Rows):
    """With neither `repeat_interleave`, for which ONNX has no operator, nor `len`, which would fix a size."""

    @classmethod
    def of(cls, history: Tensor, items: int) -> Rows:
        """From a row of item indices for each cold user. Repeats count once, and what is no item is passed over."""
        size = history.shape[0]
        keys = torch.arange(size)[:, None] * items + history
        keys = torch.unique(torch.where((history >= 0) & (history < items), keys, -1).flatten())
        keys = keys[keys >= 0]
        row = keys // items
        return cls(keys - row * items, _spans(sums(size, row, torch.ones_like(row))))

    @classmethod
    def of_events(cls, history: Tensor, times: Tensor, weights: Tensor, items: int) -> Rows:
        """The same with repeats kept, in order of time. `times` and `weights` are broadcast to the history's shape."""
        zeros = torch.zeros_like(history)
        times, weights = times + zeros, weights + zeros
        order = torch.where(times.isnan(), zeros.add(1).cumsum(1), times).argsort(1)
        history, times, weights = (tensor.gather(1, order) for tensor in (history, times, weights))
        known = (history >= 0) & (history < items)
        places = known.flatten().nonzero()[:, 0]
        history, times, weights = (tensor.flatten()[places] for tensor in (history, times, weights))
        return cls(history, _spans(known.sum(1)), weights=weights, times=times)

    def take(self, rows: slice) -> Rows:
        return self  # a trace has one chunk

    def places(self) -> tuple[Tensor, Tensor]:
        stops, total = self.lengths.cumsum(0), cast(int, self.lengths.sum().item())
        torch._check(total >= 0)
        row = sums(total + 1, stops, torch.ones_like(stops)).cumsum(0)[:total]  # the rows that end before an entry
        return row, torch.arange(total) + (self.spans[:, 2] - stops)[row]

    def valued_entries(self) -> tuple[Tensor, Tensor, Tensor]:
        row, place = self.places()
        values = torch.ones_like(row, dtype=torch.float32) if self.values is None else self.values[place]
        return row, self.items[place].long(), values


def _spans(lengths: Tensor) -> Tensor:
    stops = lengths.cumsum(0)
    return torch.stack([torch.full_like(stops, COLD_USER), stops - lengths, stops], 1)


def _all_at_once(ranker: Ranker, scores: Callable[[slice], Tensor], seen: Rows, k: int, *_: int, **__: int) -> Ranking:
    """A loop over chunks of the batch would fix its size."""
    return ranker.catalogue.ops.best_of(scores(slice(None)), ranker.padded, seen, k)


class TracedOps(PlainOps):
    """Dense only over the items that a batch holds. A ranking is left unranked: every score, in order of item."""

    def __init__(self) -> None:
        self._last: tuple[Rows, Tensor, Tensor] | None = None

    def _compact(self, factors: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The rows over their distinct items, and those items' factors."""
        if self._last is None or self._last[0] is not rows:  # a solver asks about the same rows at each step
            row, item, values = rows.valued_entries()
            held, column = torch.unique(item, return_inverse=True)
            width = held.shape[0]
            self._last = rows, held, sums(rows.size * width, row * width + column, values).view(rows.size, width)
        _, held, dense = self._last
        return dense, factors.index_select(0, held)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return F.linear(left, right)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(inputs, weight) + bias

    def bag(self, weights: Tensor, rows: Rows, dropout: Dropout) -> Tensor:
        return self.row_sums(weights, rows) / rows.lengths.clamp(min=1).float().sqrt()[:, None]

    def row_sums(self, factors: Tensor, rows: Rows) -> Tensor:
        dense, own = self._compact(factors, rows)
        return dense @ own

    def row_grams(self, factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
        dense, own = self._compact(factors, rows)
        return (self.product(vectors, own) * dense) @ own

    def sparse_product(self, left: Rows, right: Rows, width: int) -> Tensor:
        row, line, values = left.valued_entries()
        entry, column, weights = _TracedRows(right.items, right.spans[line], right.values).valued_entries()
        return sums(left.size * width, row[entry] * width + column, values[entry] * weights).view(left.size, width)

    def top_k(self, hidden: Tensor, weights: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        return self.best_of(self.product(hidden, weights), bias, seen, k)

    def best_of(self, scores: Tensor, bias: Tensor, seen: Rows, k: int) -> Ranking:
        return Ranking(torch.arange(len(bias)).expand_as(scores), scores + bias)
