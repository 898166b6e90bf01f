"""One night: prepare, train, pass the gate, recommend and publish. A night that fails changes nothing published."""

import hashlib
import inspect
import logging
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from dist_iova import api, models
from dist_iova.config import Section, TrackingSettings, flatten, gather_changes
from dist_iova.errors import InputError
from dist_iova.publishing.feedback import count_later_events, new_pairs, score_lists
from dist_iova.publishing.gate import Gate, GateError
from dist_iova.publishing.root import DATA, LISTS, RUN, Night, Root
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.service import ALLOWED_FILE
from dist_iova.storage.files import DamagedError, Location, locate, remove, staged
from dist_iova.store.folder import Store
from dist_iova.store.ids import write_ids
from dist_iova.training.monitoring.tracking import start_wandb

log = logging.getLogger(__name__)

_NOT_FOR_A_JOB = {"run", "out", "data", "history", "overwrite", "unfinished", "options"}


class Job(Section):
    """A job file. `prepare`, `train` and `recommend` are keywords of those functions."""

    log: str | list[str]
    root: str
    prepare: dict[str, Any] = Field(default_factory=dict)
    train: dict[Literal["model", "config", "settings", "workers", "refit", "quiet"], Any] = Field(default_factory=dict)
    recommend: dict[str, Any] = Field(default_factory=dict)
    gate: Gate = Gate()
    keep: PositiveInt = 7
    fresh_every: PositiveInt = 7  # nights

    @field_validator("prepare")
    @classmethod
    def _no_places(cls, given: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(given.keys() & {"source", "out", "continues"}):
            raise ValueError(f"The job sets {taken[0]} itself, so leave it out")
        return given

    @field_validator("train")
    @classmethod
    def _mapped_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given.get("settings") or {}, dict):
            raise ValueError("Its settings must be a mapping, such as {train.epochs: 50}")
        return given

    @field_validator("recommend")
    @classmethod
    def _known_keywords(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Refuse a wrong keyword before the night's training, not after it."""
        known = inspect.signature(api.recommend).parameters.keys() - _NOT_FOR_A_JOB
        if unknown := sorted(given.keys() - known):
            raise ValueError(f"The key {unknown[0]} is not one of {', '.join(sorted(known))}")
        return given


def run_night(job: Job, *, fresh: bool) -> Night:
    with Root.locked(job.root) as root:
        root.prune(job.keep)  # so that failed nights cannot fill the disk
        last, folder = root.current(), root.new_folder()
        earlier = _intact_store(last) if last else None
        if last and earlier:
            last.split = earlier.summary.split
        recent, notes = job.gate.recent(last), {}

        store = api.prepare(job.log, folder / DATA, continues=earlier and earlier.path, **job.prepare)
        job.gate.check_events(store.summary.interactions, recent)
        if last and earlier:
            notes = _compare(job, store, earlier, last, fresh)
        store.require("validation")

        def trained(start: Night | None) -> Night:
            options = job.model_dump()["train"]
            run = api.train(store, folder / RUN, warm_start=start.run if start else None, **options)
            night = root.describe(folder.name, store, run)
            if store.summary.periods:  # the newest events reach the validation period only a window later
                scores = api.evaluate(run, workers=options.get("workers", 1), device=run.config.train.device)
                night.score = scores[night.metric]
                if run.config.model.name == models.DEFAULT_MODEL:
                    job.gate.check_baselines(scores)
            job.gate.check_score(night, recent)
            return night.model_copy(update={"warm_starts": start.warm_starts + 1 if start else 0})

        start = last if last and earlier and not fresh and _can_continue(job, last, store) else None
        try:
            night = trained(start)
        except (GateError, DamagedError) as error:
            if start is None:
                raise
            log.warning("Training afresh, because the warm start failed: %s", error.args[0])
            remove(folder / RUN)
            night = trained(None)

        api.recommend(folder / RUN, folder / LISTS, **job.model_dump()["recommend"])
        _note_filters(job, folder)
        night = night.model_copy(update=notes | {"previous": last and last.night, "recent": recent})
        root.publish(night)
        root.prune(job.keep)
        _chart(night, root.path, RunFolder.open(night.run).config.tracking)
        return night


def _note_filters(job: Job, folder: Location) -> None:
    """Write the items that the job's filters allow, to which a server of the root keeps too."""
    filters = {name: job.recommend[name] for name in job.recommend.keys() & {"allow", "deny", "where"}}
    loaded = api.load(folder / RUN, device="cpu", **filters) if filters else None
    if loaded and (denied := loaded.filters.denied) is not None:
        with staged(folder / ALLOWED_FILE) as draft:
            write_ids(draft, loaded.items.ids.filter(~denied))


def _chart(night: Night, root: Location, settings: TrackingSettings) -> None:
    """Add the night to the root's one W&B run. It is published already, so nothing here may fail it."""
    if settings.wandb == "disabled":
        return
    numbers = flatten(night.model_dump(include={"events", "new_events", "score", "previous_lists", "warm_starts"}))
    try:
        with start_wandb(settings, root, hashlib.sha256(str(root).encode()).hexdigest()[:32], {}) as run:
            run.log({f"nightly/{key.replace('.', '/')}": value for key, value in numbers if value is not None})
    except Exception as error:
        log.warning("W&B failed (%s). The night is published, and current.json has its numbers.", error)


def _intact_store(last: Night) -> Store | None:
    try:
        return Store.open(last.data).verified()
    except InputError as error:
        log.warning("Starting afresh, because the published night's store does not open: %s", error)
        return None


def _compare(job: Job, store: Store, earlier: Store, last: Night, fresh: bool) -> dict[str, Any]:
    """Refuse a stale log, and return what tonight's record says of the new events."""
    new = new_pairs(store, earlier)
    count = max(len(new), count_later_events(store, earlier))
    if not fresh:
        job.gate.check_new_events(count)
    try:
        hits = score_lists(locate(last.lists), store, new)
    except DamagedError as error:  # all the more reason to publish new ones
        log.warning("Last night's lists are not scored: %s", error)
        hits = None
    return {"new_events": count, "previous_lists": hits}


def _can_continue(job: Job, last: Night, store: Store) -> bool:
    """Return whether tonight should start from the published run, and log the reason if not."""
    changes = gather_changes(job.train.get("config"), job.train.get("model"), job.train.get("settings"))
    try:
        run = RunFolder.open(last.run)
        run.training_store()
    except InputError as error:
        log.warning("Training afresh, because the published run cannot be continued: %s", error)
        return False
    wanted = dict(flatten(models.configure({"model.name": run.config.model.name} | changes).model_dump(mode="json")))
    given = (key for key in changes if key.startswith("model.") and wanted.get(key) != "auto")
    reasons = {
        "the job's model has changed": any(wanted.get(key) != run.settings.get(key) for key in given),
        "the split has changed": store.summary.split != last.split,
        "the published run may have seen held-out events": not run.clean,
        f"fresh_every is {job.fresh_every}": last.warm_starts + 1 >= job.fresh_every,
    }
    if reason := next(filter(reasons.get, reasons), None):
        log.info("Training afresh, because %s.", reason)
    return reason is None
