"""Alternating least squares, which WMF and MF share. Every history is scored from its own solve."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from dist_iova.data.rows import Rows
from dist_iova.models.base import Solved, TrainingRows
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker, Table, rows_at_once
from dist_iova.ops.least_squares import solve_rows
from dist_iova.ops.user_table import UserTable

SWEEP_STEPS, FOLD_IN_STEPS = 2, 8  # of conjugate gradients; a sweep starts from the last one's vectors


class Alternating(Solved):
    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.users = UserTable(catalogue, settings.factors, starts_at_zero=True)
        self.items, self.ranker = Table(catalogue, settings.factors), Ranker(catalogue)
        self._sides: tuple[Rows, Rows] | None = None

    def training_defaults(self) -> dict[str, Any]:
        return {"patience": 3, "epochs": 30}

    @abstractmethod
    def shared_term(self, others: Tensor) -> Tensor:
        """What every row's system has in common."""

    @abstractmethod
    def ridge(self, lengths: Tensor, others: int) -> Tensor: ...

    def targets(self, rows: Rows) -> Rows:
        """The entries to fit, with their values."""
        return rows

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        if self._sides is None:
            by_user = self.targets(data.rows)
            self._sides = by_user, by_user.transposed(self.catalogue.items)
        users, items = self.users.values, self.items.values
        before = items.clone()
        for rows, vectors, others in zip(self._sides, (users, items), (items, users), strict=True):
            vectors.copy_(self._sweep(data, rows, vectors, others))
        return {"change": float((items - before).norm() / items.norm())}

    def embed(self, history: Rows) -> Tensor:
        items = self.items.values
        return self._solve(self.targets(history), items, self.shared_term(items), FOLD_IN_STEPS, None)

    def lists(self, history: Rows, seen: Rows, k: int) -> Ranking:
        return self.ops.top_k(self.embed(history), self.items.padded, self.ranker.padded, seen, k)

    def _sweep(self, data: TrainingRows, rows: Rows, vectors: Tensor, others: Tensor) -> Tensor:
        shared, at_once = self.shared_term(others), rows_at_once(vectors.shape[1], vectors.device)
        return data.split(
            rows.size, lambda part: self._solve(rows.take(part), others, shared, SWEEP_STEPS, vectors[part]), at_once
        )

    def _solve(self, rows: Rows, others: Tensor, shared: Tensor, steps: int, start: Tensor | None) -> Tensor:
        ridge = self.ridge(rows.lengths.to(torch.float32), len(others))[:, None]
        return solve_rows(self.ops, rows, others, shared, ridge, steps, start)
