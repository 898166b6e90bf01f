"""The content of `store.json`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue


class Record(BaseModel):
    """A part of a stored manifest. Its field names are part of the format."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Continuation(Record):
    """How a store relates to the earlier one that it continues."""

    hash: str
    known_events: int
    new_events: int


class Times(Record):
    """The times of the first and the last training event."""

    first: float
    last: float
    dated: bool  # whether they are seconds since 1970, and not a bare counter


class Periods(Record):
    """Where the two held-out periods of a next-period split begin. An event at a cut is after it."""

    validation: float
    test: float
    end: float  # every event is before it
    window: str | None = None  # as it was given
    min_user: int = 1  # the k-core is found anew at each cut
    min_item: int = 1

    @property
    def ends(self) -> tuple[float, float, float]:
        return self.validation, self.test, self.end


class StoreSummary(Record):
    """The counts that `prepare` prints. The parts' sizes are in distinct pairs of a user and an item."""

    users: int
    items: int
    interactions: int
    train: int
    validation: int
    test: int
    training_users: int
    training_ratings: int
    split: str = "none"
    unknown_test_users: int = 0
    dropped: dict[str, int] = {}  # rows, by cause
    continues: Continuation | None = None
    events: int = 0  # repeats included, if the log has times
    times: Times | None = None
    periods: Periods | None = None
    reading: dict[str, JsonValue] = {}  # the options that decide what a history means

    @property
    def period(self) -> float:
        """The length of the validation period in seconds, or 0 for a split that is not by time."""
        return self.periods.test - self.periods.validation if self.periods else 0.0


StoredColumns = dict[str, dict[str, Any]]
"""By role, such as `user`: the position and the name of the log's column."""


class StoreManifest(Record):
    summary: StoreSummary
    columns: StoredColumns  # for later logs of the same layout
    fingerprints: dict[str, str]  # each file's SHA-256
    sha256: str | None = None  # of the fields above. Version 1 has none
