"""Alternating least squares, which WMF and MF share. Every history is scored from its own solve."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from dist_iova.config import ModelSettings, Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.base import Factors, Solved
from dist_iova.models.factorisation.least_squares import RowSolver
from dist_iova.ops.layers import Catalogue, Ranker, Table
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows

SWEEP_STEPS, FOLD_IN_STEPS = 2, 8  # of conjugate gradients; a sweep starts from the last one's vectors


class AlternatingSettings(ModelSettings):
    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(epochs=30, patience=3)


class Alternating(Solved):
    warm_starts = True

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.users = UserTable(catalogue, settings.factors, starts_at_zero=True)
        self.items, self.ranker = Table(catalogue, settings.factors), Ranker(catalogue)
        self._sides: tuple[Rows, Rows] | None = None
        self._fold_in: RowSolver | None = None  # for the items as they are

    @property
    @abstractmethod
    def unobserved_weight(self) -> float: ...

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
        before, self._fold_in = items.clone(), None
        users.copy_(self._sweep(data, self._sides[0], users, items, self.catalogue.items))
        items.copy_(self._sweep(data, self._sides[1], items, users, self.catalogue.training_users))
        return {"change": float((items - before).norm() / items.norm().clamp(min=1e-30))}

    @property
    def item_side(self) -> Factors:
        return Factors(self.items, self.ranker)

    def embed(self, history: Rows) -> Tensor:
        items, rows = self.items.values, self.targets(history)
        self._fold_in = self._fold_in or RowSolver(
            self.ops, items, self.ops.product(items.T, items.T), self.unobserved_weight
        )
        return self._fold_in.solve(rows, self.ridge(rows.lengths[:, None], len(items)), FOLD_IN_STEPS)

    def _sweep(self, data: TrainingRows, rows: Rows, vectors: Tensor, others: Tensor, count: int) -> Tensor:
        width = vectors.shape[1]
        gram = data.split(width, lambda part: self.ops.product(others.T[part], others.T), width)
        solver, ridge = (
            RowSolver(self.ops, others, gram, self.unobserved_weight),
            self.ridge(rows.lengths[:, None], count),
        )
        return data.split(
            rows.size,
            lambda part: solver.solve(rows.take(part), ridge[part], SWEEP_STEPS, vectors[part]),
            self.catalogue.rows_at_once(width),
        )
