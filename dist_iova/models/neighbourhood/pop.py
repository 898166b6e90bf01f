"""Popularity: an item's score is the number of training users who touched it."""

from typing import Any, ClassVar

from dist_iova.models.abilities import TrainingRows
from dist_iova.models.base import Solved
from dist_iova.models.search_space import Space
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker
from dist_iova.store.rows import Rows


class Pop(Solved):
    search_space: ClassVar[Space] = {}

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.counts = Ranker(catalogue)

    def rounds(self, validated: bool) -> int:
        return 1

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        self.counts.fill(data.counts())
        return {}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        counts = self.counts.padded
        return self.counts.top_k(
            lambda rows: counts.new_zeros(constraints.take(rows).size, len(counts)), constraints, k
        )
