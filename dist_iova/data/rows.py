"""Sparse user rows as the operations read them: spans into one array of item indices."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.data.matrix import Parts


class Rows(NamedTuple):
    """Row r is user `spans[r, 0]`, with the distinct items `items[spans[r, 1]:spans[r, 2]]` in any order."""

    items: Tensor  # int32
    spans: Tensor  # int64, rows × 3

    @property
    def size(self) -> int:
        return self.spans.shape[0]

    @property
    def users(self) -> Tensor:
        return self.spans[:, 0]

    @property
    def lengths(self) -> Tensor:
        return self.spans[:, 2] - self.spans[:, 1]

    def entries(self) -> tuple[Tensor, Tensor]:
        """The row and the item of every entry, row by row."""
        lengths = self.lengths
        row = torch.repeat_interleave(lengths)
        shift = self.spans[:, 2] - lengths.cumsum(0)
        return row, self.items[torch.arange(len(row), device=row.device) + shift[row]].long()

    def take(self, rows: slice) -> "Rows":
        return Rows(self.items, self.spans[rows])


class Block(NamedTuple):
    """Some users with all their parts."""

    items: Tensor  # int32
    users: Tensor  # int64
    bounds: Tensor  # int64, users × 4: where each part starts, and where the last one ends

    def take(self, rows: slice) -> "Block":
        return Block(self.items, self.users[rows], self.bounds[rows])

    def rows(self, parts: Parts) -> Rows:
        return Rows(self.items, torch.stack([self.users, self.bounds[:, parts.start], self.bounds[:, parts.stop]], 1))
