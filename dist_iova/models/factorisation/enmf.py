"""ENMF (Chen, Zhang, Zhang, Liu and Ma, 2020): squared error over every item, at the cost of the touched ones."""

from typing import ClassVar, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from dist_iova.config import Auto, Fraction, ModelSettings, OptimizerSettings, Statistics
from dist_iova.models.base import Activations, Factors, Metrics, Phase, Trained
from dist_iova.models.factorisation.least_squares import RowSolver
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue, Ranker, Table
from dist_iova.ops.pairs import pair_products
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows

FOLD_IN_STEPS = 5


class EnmfSettings(ModelSettings):
    factors: PositiveInt = 64
    dropout: Fraction = 0.3
    negative_weight: Fraction | Auto = "auto"
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=1e-2)

    def resolved(self, data: Statistics) -> Self:
        """Join the authors' 0.5 on MovieLens-1M and 0.05 on Yelp by a power of the density."""
        return self.filled(negative_weight=min(5 * data.density**0.7, 0.5))


class Enmf(Trained):
    Settings = EnmfSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(2e-3, 3e-2),
        "model.factors": log_uniform(32, 256),
        "model.dropout": uniform(0, 0.7),
        "model.negative_weight": log_uniform(5e-3, 0.7),
    }
    settings: EnmfSettings

    def __init__(self, settings: EnmfSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.users, self.items = UserTable(catalogue, settings.factors), Table(catalogue, settings.factors)
        self.importance = nn.Parameter(torch.full((settings.factors,), 0.1))
        self.ranker = Ranker(catalogue)
        self.negative_weight = float(settings.negative_weight)
        self._fold_in: tuple[RowSolver, Tensor] | None = None  # for the items as they are

    def phases(self) -> list[Phase]:
        return [Phase("factors", self, self.squared_error, self.settings.optimizer)]

    def squared_error(self, batch: Batch, activations: Activations) -> Metrics:
        self._fold_in = None
        settings, items, weight = self.settings, self.items.differentiable(), self.negative_weight
        users = self.users(batch) * batch.dropout("dropout", batch.rows.users, settings.factors, settings.dropout)
        users, nothing = users * self.importance, items.new_zeros(())
        own = pair_products(self.ops, users, items, *batch.rows.entries())
        everything = self.ops.linear(users, self.ops.linear(items.T, items.T, nothing), nothing) * users
        return {"loss": batch.mean(((1 - weight) * own - 2) * own + 1) + weight * batch.mean(everything)}

    @property
    def item_side(self) -> Factors:
        return Factors(self.items, self.ranker)

    def embed(self, history: Rows) -> Tensor:
        """The vector that minimises a history's expected loss under dropout, so that anyone can be served."""
        items, weight, rate = self.items.padded, self.negative_weight, self.settings.dropout
        if self._fold_in is None:
            self._fold_in = (
                RowSolver(self.ops, items, self.ops.product(items.T, items.T), weight, 1 - weight),
                items.square(),
            )
        solver, squares = self._fold_in
        diagonal = solver.shared.diagonal() + (1 - weight) * self.ops.row_sums(squares, history)
        return solver.solve(history, diagonal * rate / (1 - rate), FOLD_IN_STEPS)
