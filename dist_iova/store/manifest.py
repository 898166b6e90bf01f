"""The content of `store.json`."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A part of a stored manifest. Its field names are part of the format."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Continuation(Record):
    """How a store relates to the earlier one that it continues."""

    hash: str
    known_events: int
    new_events: int


class StoreSummary(Record):
    """The counts that `prepare` prints. The parts' sizes are in events."""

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


StoredColumns = dict[str, dict[str, Any]]
"""By role, such as `user`: the position and the name of the log's column."""


class StoreManifest(Record):
    summary: StoreSummary
    columns: StoredColumns  # for later logs of the same layout
    fingerprints: dict[str, str]  # each file's SHA-256
