"""What a snapshot's manifest holds beside its files. An alias is the key that the format has."""

from pydantic import BaseModel, ConfigDict, Field

from dist_iova.store.manifest import Record

_ALIASED = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class WeightsNotes(Record):
    epoch: int


class TrainState(BaseModel):
    """How far a run has come."""

    epochs: int = 0
    batches: int = 0  # of the next epoch
    best_epoch: int = 0
    best_score: float = 0.0
    elapsed_seconds: float = 0.0
    unvalidated: dict[str, int | float] | None = None  # the next epoch's record, once only its validation remains


class Counters(Record):
    """The state of a way of fitting, beside its tensors."""

    model_config = _ALIASED

    steps: int
    epochs: float = 0.0  # with its fraction: what schedules count
    # By phase, since the epoch began.
    metric_totals: dict[str, dict[str, float]] = Field(
        default={}, validation_alias="figures", serialization_alias="figures"
    )
    users: dict[str, int] = {}  # noqa: RUF012


class CheckpointNotes(Record):
    model_config = _ALIASED

    state: TrainState = Field(validation_alias="standing", serialization_alias="standing")
    counters: Counters
