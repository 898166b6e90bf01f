"""What the leading worker tells the process that started the run."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Started(NamedTuple):
    config: dict[str, Any]
    execution: dict[str, Any]
    users: int


class Advanced(NamedTuple):
    epoch: int
    users_done: int


class EpochEnded(NamedTuple):
    record: dict[str, float]
    best_epoch: int


Event = Started | Advanced | EpochEnded
Report = Callable[[Event], None]
