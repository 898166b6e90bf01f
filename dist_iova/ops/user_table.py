"""A learned vector for each of the run's users. Every worker holds them all; a step updates only its own rows."""

import math

import torch
from torch import Tensor, nn

from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import Sink
from dist_iova.ops.layers import Catalogue, fill_uniform, tapped
from dist_iova.store.rows import COLD_USER


class UserTable(nn.Module):
    values: Tensor

    def __init__(self, catalogue: Catalogue, width: int, *, starts_at_zero: bool = False) -> None:
        super().__init__()
        self.ops, self.starts_at_zero = catalogue.ops, starts_at_zero
        self.sink: Sink | None = None
        self.register_buffer("values", torch.zeros(catalogue.users, width, device=catalogue.device))

    def fill_glorot(self, seed: int, name: str) -> None:
        if not self.starts_at_zero:
            fill_uniform(self.values, 0, math.sqrt(6 / sum(self.values.shape)), self.ops, seed, name)

    def forward(self, batch: Batch) -> Tensor:
        users, sink = batch.rows.users, self.sink
        vectors = self.values.index_select(0, users)
        return vectors if sink is None else tapped(vectors, lambda gradient: sink(users, gradient))

    def of(self, users: Tensor) -> Tensor:
        """For scoring. A cold user's is zero."""
        return self.values[users] * (users != COLD_USER)[:, None]
