"""EASE (Steck, 2019): each item regressed on all the others, in closed form."""

from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from dist_iova.config import Auto, ModelSettings, Statistics, TrainingDefaults
from dist_iova.errors import DistIovaError
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.base import Solved
from dist_iova.models.neighbourhood.knn import TIE_BREAK
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker, Table, aligned
from dist_iova.store.rows import Rows

_CANDIDATES = 10


class EaseSettings(ModelSettings):
    penalty: PositiveFloat | Auto = "auto"  # λ

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(patience=2)


class Ease(Solved):
    Settings = EaseSettings
    search_space: ClassVar[Space] = {"model.penalty": log_uniform(5, 5000)}
    settings: EaseSettings

    def __init__(self, settings: EaseSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.weight, self.ranker = Table(catalogue, aligned(catalogue.items)), Ranker(catalogue)
        self._gram: Tensor | None = None

    def scratch_values(self, rows: int) -> int:
        return 4 * self.catalogue.items**2  # the Gram matrix, its factor, and its inverse in parts and whole

    def rounds(self, validated: bool) -> int:
        return _CANDIDATES if validated and self.settings.penalty == "auto" else 1

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        self.ranker.fill(TIE_BREAK * frequencies)

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        items, penalty = self.catalogue.items, self._penalty(data.validated, round)
        if self._gram is None:
            by_item, at_once = data.rows.transposed(items), self.catalogue.rows_at_once(items)
            self._gram = data.split(
                items, lambda part: self.ops.sparse_product(by_item.take(part), data.rows, items), at_once
            )
        self._gram.diagonal().copy_(data.counts() + penalty)
        factor, failed = torch.linalg.cholesky_ex(self._gram)
        if failed:
            raise DistIovaError(f"EASE's matrix cannot be inverted at model.penalty={penalty:g}. Raise it.")

        def rows_of_inverse(part: slice) -> Tensor:
            if part.stop - part.start == items:
                return torch.cholesky_inverse(factor).T
            identity = factor.new_zeros(items, part.stop - part.start)
            identity[part].fill_diagonal_(1)
            return torch.cholesky_solve(identity, factor).T

        inverse = data.split(items, rows_of_inverse, items)
        self.weight.values[:, items:] = 0
        torch.div(inverse, -inverse.diagonal(), out=self.weight.values[:, :items]).fill_diagonal_(0)
        return {"penalty": penalty}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        return self.ranker.top_k(lambda rows: self.ops.row_sums(self.weight.values, history.take(rows)), constraints, k)

    def related(self, items: Rows, k: int) -> Ranking:
        weights = self.ops.row_sums(self.weight.values, items)
        return self.ops.best_of(weights, weights.new_zeros(weights.shape[1]), items, k)

    def _penalty(self, validated: bool, round: int) -> float:
        """Published choices lie within 0.3 to 5 times the items' mean count. Validation halves it from above those."""
        if self.settings.penalty != "auto":
            return self.settings.penalty
        count = self.catalogue.events / self.catalogue.items
        return min(max(16 * count, 100), 8000) / 2**round if validated else min(max(4 * count, 10), 500)
