"""Matrix factorisation of explicit ratings. It fits what is left of each rating after its item's mean."""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.factorisation.alternating import Alternating, AlternatingSettings
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.ops.layers import Catalogue
from dist_iova.store.rows import Rows


class MfSettings(AlternatingSettings):
    factors: PositiveInt = 32
    penalty: PositiveFloat = 4.0  # λ, in standard deviations of the ratings
    penalty_per_rating: NonNegativeFloat = 0.05  # added to it
    shrink: NonNegativeFloat = 10.0  # how many ratings at the overall mean each item's mean starts with

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return super().training_defaults(data)._replace(metric="rmse")


class Mf(Alternating):
    Settings = MfSettings
    search_space: ClassVar[Space] = {
        "model.factors": log_uniform(8, 128),
        "model.penalty": log_uniform(0.5, 30),
        "model.penalty_per_rating": log_uniform(5e-3, 0.3),
    }
    settings: MfSettings
    traceable = False
    scale: Tensor  # the ratings' least, greatest and standard deviation

    def __init__(self, settings: MfSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.register_buffer("scale", torch.zeros(3))

    @property
    def unobserved_weight(self) -> float:
        return 0.0

    def ridge(self, lengths: Tensor, others: int) -> Tensor:
        return (self.settings.penalty + self.settings.penalty_per_rating * lengths) * self.scale[2]

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        if round == 0:
            _, item, ratings = data.rows.valued_entries()
            item, ratings = item[ratings.isfinite()], ratings[ratings.isfinite()].double()
            mean, items = ratings.mean(), self.catalogue.items
            counts = item.bincount(minlength=items) + self.settings.shrink
            self.ranker.fill(mean + item.bincount(ratings - mean, items) / counts.clamp(min=1))
            self.scale.copy_(torch.stack([*ratings.aminmax(), ratings.std(correction=0).clamp(min=1e-6)]))
        return super().solve(data, round)

    def targets(self, rows: Rows) -> Rows:
        """Events with no rating are left out, but a history with no ratings at all is of items rated highest."""
        row, item, ratings = rows.valued_entries()
        unrated = row[ratings.isfinite()].bincount(minlength=rows.size) == 0
        ratings = torch.where(unrated[row] | (rows.values is None), self.scale[1], ratings)
        rated = ratings.isfinite()
        lengths = row[rated].bincount(minlength=rows.size)
        return Rows.of_lengths(item[rated].int(), lengths, (ratings - self.ranker.values[item])[rated])

    def predict_ratings(self, history: Rows, row: Tensor, item: Tensor) -> Tensor:
        ratings = self.ops.pair_scores(self.embed(history), self.items.values, row, item) + self.ranker.values[item]
        return ratings.clamp(self.scale[0], self.scale[1])
