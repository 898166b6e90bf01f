"""What passes between the workers and the process that started them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dist_iova.runs.manifest import Execution, Lineage, StoredConfig


class Started(NamedTuple):
    """Sent again each time that the workers are."""

    run_id: str
    config: StoredConfig
    execution: Execution
    users: int
    epochs_done: int
    batches_done: int  # of the next epoch
    best_epoch: int
    lineage: Lineage


class Advanced(NamedTuple):
    epoch: int
    part: float  # of its steps, or of its validation
    validating: bool = False


class EpochEnded(NamedTuple):
    record: dict[str, float]
    best_epoch: int


class Notice(NamedTuple):
    text: str


Event = Started | Advanced | EpochEnded | Notice


class Link(NamedTuple):
    report: Callable[[Any], None] = lambda event: None  # reaches the starter from the leader only
    stop_signal: Callable[[], int] = lambda: 0  # the signal that has asked the job to save and stop, or 0
