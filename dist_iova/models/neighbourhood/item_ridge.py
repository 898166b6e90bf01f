"""The default model's item-item regression alone: a sparse linear baseline for catalogues of any size."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from dist_iova.config import Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.base import Solved
from dist_iova.models.neighbourhood.knn import TIE_BREAK
from dist_iova.models.neighbourhood.regression import EASE_SHARES, Regression, RegressionSettings
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker
from dist_iova.store.rows import Rows

_CANDIDATES = sorted(EASE_SHARES, key=lambda share: abs(share - 0.5))


class ItemRidgeSettings(RegressionSettings):
    def resolved(self, data: Statistics) -> Self:
        return self.filled(**self.regression_defaults(data))

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(patience=len(_CANDIDATES))


class ItemRidge(Solved):
    Settings = ItemRidgeSettings
    search_space: ClassVar[Space] = {"model.penalty": log_uniform(10, 1000), "model.ease_penalty": log_uniform(3, 100)}

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.item_item, self.ranker = Regression(settings, catalogue), Ranker(catalogue)
        self.register_buffer("ease_share", self.item_item.ease_share)
        self._chooses = self.item_item.ease is not None and settings.ease_share == "auto"

    def scratch_values(self, rows: int) -> int:
        return self.item_item.scratch_values()

    def rounds(self, validated: bool) -> int:
        return len(_CANDIDATES) if validated and self._chooses else 1

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        self.ranker.fill(TIE_BREAK * frequencies)

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        if round == 0:
            self.item_item.solve(data)
        return {"ease_share": self.item_item.ease_share.fill_(_CANDIDATES[round]).item()} if self._chooses else {}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        return self.ranker.top_k(lambda rows: self.item_item(history.take(rows)), constraints, k)

    def related(self, items: Rows, k: int) -> Ranking:
        weights = self.item_item(items)
        return self.ops.best_of(weights, weights.new_zeros(weights.shape[1]), items, k)
