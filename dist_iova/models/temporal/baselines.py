"""Two rules that a recommender has to beat on what users do next: what is popular now, and buying again."""

import math
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

from dist_iova.config import Auto, ModelSettings, Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.neighbourhood.pop import Pop
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue
from dist_iova.store.rows import Rows

_HALF_LIVES = 1, 1 / 4, 4, 1 / 16, 16, 1 / 64, 256, 1 / 2, 2, 8
_TIE_BREAK = 1e-4


class RecentSettings(ModelSettings):
    half_life: PositiveFloat | Auto = "auto"  # of an event's weight, in validation periods

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(patience=len(_HALF_LIVES))


class RecentPop(Pop):
    """An item's score is its number of events, of which the older count less. With no periods it is `pop`."""

    Settings = RecentSettings
    search_space: ClassVar[Space] = {"model.half_life": log_uniform(min(_HALF_LIVES), max(_HALF_LIVES))}

    def rounds(self, validated: bool) -> int:
        return len(_HALF_LIVES) if validated and self.catalogue.period and self.settings.half_life == "auto" else 1

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        if not self.catalogue.period:
            return super().solve(data, round)
        self.counts.fill(data.recent_counts(self._half_life(round) * self.catalogue.period))
        return {"half_life": self._half_life(round)}

    def _half_life(self, round: int) -> float:
        return float(self.settings.filled(half_life=_HALF_LIVES[round]).half_life)


class BuyAgain(RecentPop):
    """Lists a user's own items by their number of events, of which the older count less, and then popular items."""

    validates_with_repeats = True
    half_life: Tensor  # in seconds

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.register_buffer("half_life", torch.ones((), dtype=torch.float64))

    @property
    def reads_events(self) -> bool:
        return bool(self.catalogue.period)

    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        period = self.catalogue.period
        counts = data.recent_counts(period) if period else data.counts()
        self.counts.fill(counts / counts.max() * _TIE_BREAK)
        self.half_life.fill_(self._half_life(round) * period)
        return {"half_life": self._half_life(round)}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        width, timed = len(self.counts.padded), history.events if self.reads_events else None

        def scores(rows: slice) -> Tensor:
            events = (history if timed is None else timed).take(rows)
            row, place = events.places()
            weights = torch.ones_like(row, dtype=torch.float32)
            if events.times is not None:
                ages = events.times[events.spans[:, 2][row] - 1] - events.times[place]
                weights = (
                    (torch.where(ages.isnan(), 0, ages) / self.half_life)
                    .float()
                    .clamp(max=60)
                    .neg()
                    .mul(math.log(2))
                    .exp()
                )
            counts = weights.new_zeros(events.size * width).scatter_add_(0, row * width + events.items[place], weights)
            return (counts + counts.sign()).view(events.size, width)

        return self.counts.top_k(scores, constraints, k)
