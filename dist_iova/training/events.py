"""What training reports to the process that started it."""

from typing import Literal, NamedTuple

from dist_iova.parallel.link import Notice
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
    part: float  # of the stage
    stage: Literal["solving", "training", "validating"] = "training"


class EpochEnded(NamedTuple):
    record: dict[str, float]
    best_epoch: int


Event = Started | Advanced | EpochEnded | Notice
