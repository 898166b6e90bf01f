"""The content of `run.json`."""

from pydantic import ConfigDict

from dist_iova.config import Config, ModelSettings
from dist_iova.store.manifest import Record, StoredColumns, StoreSummary


class StoredModelSettings(ModelSettings):
    """Any model's settings, which can be read without importing the model."""

    model_config = ConfigDict(extra="allow")


class StoredConfig(Config[StoredModelSettings]):
    @classmethod
    def of(cls, config: Config) -> "StoredConfig":
        return cls.model_validate(config.model_dump(mode="json"))


class WarmStart(Record):
    """The run whose weights this one started from."""

    path: str
    id: str
    moved_events: int  # held out by today's store, but trained on by that run


class Lineage(Record):
    """How a run comes to be, beyond its store and its settings."""

    refit: bool = False  # whether a refit follows it
    refit_of: int | None = None  # in a refit, the best epoch of the run that holds it
    refit_after: int | None = None  # and how many epochs that run had taken
    warm_start: WarmStart | None = None
    unchecked_start: bool | None = None  # whether it began from weights whose training events are not known


class TrainingData(Lineage):
    """The store that a run was trained on. The format keeps the lineage in the same object."""

    path: str
    hash: str
    summary: StoreSummary
    columns: StoredColumns


class Execution(Record):
    """The workers, device and code path that last trained a run."""

    workers: int
    device: str
    cuda_graphs: bool
    streamed: bool


class RunManifest(Record):
    id: str  # the same across restarts
    config: StoredConfig
    data: TrainingData
    execution: Execution
    finished: bool = False
    checksums: dict[str, str] = {}  # noqa: RUF012  # SHA-256 by file; releases 0.1 and 0.2 wrote none
