"""The default model's item-item part: the weighted mean of a regression on near neighbours and of EASE.

Near neighbours do best where a few items foretell each item, and EASE where thousands each say a little.
Their mean is usually better than either.
"""

import math
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dist_iova.config import Auto, ModelSettings, Statistics
from dist_iova.models.abilities import TrainingRows
from dist_iova.models.neighbourhood.sparse_ease import MOST_ITEMS, SparseEase
from dist_iova.ops.item_item import GRAM_VALUES_AT_ONCE, ItemItem
from dist_iova.ops.layers import Catalogue
from dist_iova.store.rows import Rows

EASE_SHARES = 0.0, 0.25, 0.5, 0.75, 1.0
_SHORT_HISTORY = 32  # events a user; twice as many are a long one
_EASE_WEIGHTS = 1 << 22  # in all


def by_history_length(data: Statistics, short: float, long: float) -> float:
    """Return a setting that moves smoothly from its value for short histories to that for long ones."""
    part = min(max(math.log2(data.events / data.training_users / _SHORT_HISTORY), 0), 1)
    return (1 - part) * short + part * long


class RegressionSettings(ModelSettings):
    neighbours: PositiveInt | Auto = "auto"
    penalty: PositiveFloat | Auto = "auto"
    penalty_power: NonNegativeFloat | Auto = "auto"  # of a neighbour's popularity in its penalty
    ease_weights: NonNegativeInt | Auto = "auto"  # kept for each item; 0 leaves EASE out
    ease_penalty: PositiveFloat = 20.0  # times the root of an item's count
    ease_share: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"  # in the mean of the two regressions

    def regression_defaults(self, data: Statistics) -> dict[str, float]:
        """Return the values for `auto`."""
        between = partial(by_history_length, data)
        # Each GRAM_VALUES_AT_ONCE of items × neighbours² costs a pass over all pairs of events: one, rising to four.
        affordable = max((4 ** between(0, 1) * GRAM_VALUES_AT_ONCE / data.items) ** 0.5, 32)
        # A run of release 0.2 has these three settings, and no EASE.
        without_ease = "auto" not in (self.neighbours, self.penalty, self.penalty_power) and self.ease_share == "auto"
        return {
            "neighbours": 8 * int(min(2 ** between(6, 8), affordable) / 8),
            "penalty": between(9, 4) * (data.events / data.items) ** 0.5,
            "penalty_power": between(0, 0.5),
            "ease_weights": 0 if without_ease else min(_EASE_WEIGHTS // min(data.items, MOST_ITEMS), 512),
        }


class Regression(ItemItem):
    """An item that EASE does not cover keeps the whole of its neighbours' weights, as a source and as a target."""

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__(catalogue, min(settings.neighbours, catalogue.items))
        self.settings, chosen = settings, settings.ease_share == "auto"
        # Validation cannot choose the share on a next-period split, whose blend is fitted last.
        wanted = settings.ease_weights and catalogue.items > 1 and not (chosen and catalogue.period)
        self.ease = SparseEase(catalogue, settings.ease_weights) if wanted else None
        self.ease_share = torch.tensor(0.5 if chosen else settings.ease_share, device=catalogue.device)
        self._means: dict[float, Rows] = {}  # at the latest share

    def scratch_values(self) -> int:
        near = min(self.catalogue.items * self.width**2, GRAM_VALUES_AT_ONCE) + 8 * self.catalogue.events
        return max(near, self.ease.scratch_values() if self.ease else 0)

    def solve(self, data: TrainingRows) -> None:
        settings, self._means = self.settings, {}
        self.fit(data.rows, settings.penalty, settings.penalty_power, data.split)
        if self.ease:
            self.ease.fit(data.rows, settings.ease_penalty, data.split)
        if settings.ease_share != "auto":  # a warm start has brought a share of its own
            self.ease_share.fill_(settings.ease_share)

    @property
    def by_source(self) -> Rows:
        near = super().by_source
        if self.ease is None or not (share := float(self.ease_share)):
            return near
        if share not in self._means:
            self._means = {share: self.ease.mixed_with(near, share)}
        return self._means[share]
