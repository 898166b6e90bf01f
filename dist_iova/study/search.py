"""The budget and the space of a search."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from dist_iova import models
from dist_iova.config import Section, Seed
from dist_iova.errors import InputError
from dist_iova.models.search_space import Range, Space

USUAL_TRIALS = 20


class Search(Section):
    """A search, which ends when either budget is spent."""

    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    seed: Seed = 0
    space: Space = {}  # noqa: RUF012  # added to the model's own

    @property
    def most_trials(self) -> float:
        return self.trials or (math.inf if self.minutes else USUAL_TRIALS)

    def space_for(self, start: Mapping[str, Any], fixed: Collection[str]) -> Space:
        """Return what is searched, checked against the settings of the model that `start` names."""
        name = models.configure(start).model.name
        own = models.default_space(name)
        if own is None and not self.space:
            raise InputError(f"The model {name} has no search space of its own. Give one with --space.")
        for key in self.space:
            if key in ("model.name", "train.metric", "train.seed", "train.validation_users"):
                raise InputError(f"The search space has {key}, which all trials must share. Take it out.")
        space = {key: among for key, among in ((own or {}) | self.space).items() if key not in fixed}
        for key, among in space.items():
            for value in (among.low, among.high) if isinstance(among, Range) else among:
                models.configure({**start, key: value})
        return space
