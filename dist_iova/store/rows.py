"""Sparse rows as the operations read them: spans into one array of item indices."""

from typing import NamedTuple

import scipy.sparse as sp
import torch
from torch import Tensor

from dist_iova.store.matrix import Parts

COLD_USER = -1  # the user of a history that is not one of the run's own


class Rows(NamedTuple):
    """Row r is user `spans[r, 0]`, with the distinct items `items[spans[r, 1]:spans[r, 2]]`.

    Within one part of a store, a row's items rise. Transposed, the users are items and the items users.
    """

    items: Tensor  # int32
    spans: Tensor  # int64, rows × 3
    values: Tensor | None = None  # float32, beside `items`: ratings (NaN where there is none) or weights
    weights: Tensor | None = None  # float32, beside `items`: the log's weights, or its counts of repeats
    times: Tensor | None = None  # float64, beside the `items` of events
    events: "Rows | None" = None  # the same users' events, in time order, in which an item may repeat

    @classmethod
    def packed(cls, items: Tensor, offsets: Tensor, values: Tensor | None = None) -> "Rows":
        """From the arrays of a CSR matrix."""
        numbers = torch.arange(len(offsets) - 1, device=offsets.device)
        return cls(items, torch.stack([numbers, offsets[:-1], offsets[1:]], 1), values)

    @classmethod
    def of_lengths(cls, items: Tensor, lengths: Tensor, values: Tensor | None = None) -> "Rows":
        return cls.packed(items, _offsets(lengths), values)

    @classmethod
    def of_table(cls, items: Tensor, values: Tensor, present: Tensor) -> "Rows":
        """From arrays with the same number of places in every row, of which some are `present`."""
        return cls.of_lengths(items[present].int(), present.sum(1), values[present])

    @property
    def size(self) -> int:
        return self.spans.shape[0]

    @property
    def users(self) -> Tensor:
        return self.spans[:, 0]

    @property
    def lengths(self) -> Tensor:
        return self.spans[:, 2] - self.spans[:, 1]

    @property
    def offsets(self) -> Tensor:
        """As they would be if the rows were packed."""
        return _offsets(self.lengths)

    def places(self) -> tuple[Tensor, Tensor]:
        """The row of every entry and its place in `items`, row by row."""
        row = torch.repeat_interleave(self.lengths)
        return row, torch.arange(len(row), device=row.device) + (self.spans[:, 2] - self.offsets[1:])[row]

    def entries(self) -> tuple[Tensor, Tensor]:
        """The row and the item of every entry, row by row."""
        row, place = self.places()
        return row, self.items[place].long()

    def valued_entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """With each entry's value too, which is 1 where the rows have none."""
        row, place = self.places()
        values = torch.ones(len(row), device=row.device) if self.values is None else self.values[place]
        return row, self.items[place].long(), values

    def take(self, rows: slice) -> "Rows":
        return self._replace(spans=self.spans[rows], events=self.events and self.events.take(rows))

    def as_cold_users(self) -> "Rows":
        spans = self.spans.index_fill(1, self.spans.new_zeros(1), COLD_USER)
        return self._replace(spans=spans, events=self.events and self.events.as_cold_users())

    def transposed(self, columns: int) -> "Rows":
        """Of rows that are packed."""
        values = torch.ones_like(self.items, dtype=torch.bool) if self.values is None else self.values
        arrays = tuple(tensor.cpu().numpy() for tensor in (values, self.items, self.offsets))
        matrix = sp.csr_array(arrays, shape=(self.size, columns)).tocsc()
        values, items, offsets = (
            torch.from_numpy(array).to(self.items.device) for array in (matrix.data, matrix.indices, matrix.indptr)
        )
        return Rows.packed(items.int(), offsets.long(), None if self.values is None else values)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


class Block(NamedTuple):
    """Some users with all their parts."""

    items: Tensor  # int32
    users: Tensor  # int64
    bounds: Tensor  # int64, users × 4: where each part starts, and where the last one ends
    ratings: Tensor | None = None
    weights: Tensor | None = None
    times: Tensor | None = None
    events: "Block | None" = None

    def take(self, rows: slice) -> "Block":
        events = self.events and self.events.take(rows)
        return self._replace(users=self.users[rows], bounds=self.bounds[rows], events=events)

    def rows(self, parts: Parts) -> Rows:
        spans = torch.stack([self.users, self.bounds[:, parts.start], self.bounds[:, parts.stop]], 1)
        events = self.events and self.events.rows(parts)
        return Rows(self.items, spans, self.ratings, self.weights, self.times, events)
