"""The terms in which a model states what `tune` searches. Ranges should span dense data and sparse."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dist_iova.config import Section

LEARNING_RATE, WEIGHT_DECAY = "model.optimizer.learning_rate", "model.optimizer.weight_decay"


class Range(Section):
    """The values from `low` to `high`: whole numbers, if the setting is one."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high and, with log, above 0")
        return self


Space = dict[str, Range | Annotated[list[Any], Field(min_length=1)]]
"""A range or a list of choices for each dotted key."""


def uniform(low: float, high: float) -> Range:
    return Range(low=low, high=high)


def log_uniform(low: float, high: float) -> Range:
    return Range(low=low, high=high, log=True)
