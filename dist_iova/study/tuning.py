"""Searches a model's settings with Optuna. A trial trains in memory, and is scored on validation alone."""

import gc
import logging
import math
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from pydantic import BaseModel, PositiveFloat, PositiveInt, TypeAdapter

from dist_iova import models
from dist_iova.cluster.launch import local_device
from dist_iova.config import Section, Seed, flatten, nest
from dist_iova.errors import DistIovaError, InputError
from dist_iova.evaluation.metrics import higher_is_better
from dist_iova.models.search_space import Range, Space
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.storage.files import Location, reading, staged
from dist_iova.store.folder import Store
from dist_iova.store.views import until_validation
from dist_iova.training.events import EpochEnded
from dist_iova.training.loop import Trainer, explaining_out_of_memory
from dist_iova.training.planning.resolve import resolve_training

log = logging.getLogger(__name__)

JOURNAL, _NAME = "trials.log", "search"
_USUAL_TRIALS, _TRIALS_BEFORE_PRUNING, _TRIALS_AT_RANDOM, _FAILURES_BEFORE_GIVING_UP = 20, 3, 6, 10
_WORTH_COLLECTING_SECONDS = 2.0  # a quicker training held little, and a collection takes about a tenth of this

State = Literal["complete", "pruned", "failed"]


class Search(Section):
    """A search, which ends when either budget is spent."""

    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    seed: Seed = 0
    space: Space = {}  # noqa: RUF012  # added to the model's own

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


class Trial(BaseModel):
    settings: dict[str, Any]  # those that were searched
    state: State = "failed"
    scores: list[float] = []  # the best so far, at each epoch
    seconds: float = 0
    problem: str | None = None


class TuningSummary(TypedDict):
    metric: str
    best: float
    default: float | None
    trials: dict[State, int]
    settings: dict[str, Any]


class Tuner:
    """Searches from the settings `start`, leaving the keys in `fixed` alone. A search in a `folder` can be resumed."""

    def __init__(
        self, store: Store, start: Mapping[str, Any], fixed: Collection[str], search: Search, folder: Path | None = None
    ) -> None:
        store = until_validation(store)
        store.require("validation")
        config = models.configure(start)
        self._store, self._start, self._search, self._folder = store, dict(start), search, folder
        self._name, self._space = config.model.name, search.space_for(start, fixed)
        self._group = Group(local_device(config.train.device))
        self.metric = resolve_training(config, store.summary, self._group.device).train.metric
        self._best = max if higher_is_better(self.metric) else min
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        storage, direction = _storage(folder) if folder else None, "maximize" if self._best is max else "minimize"
        self._study = optuna.create_study(storage=storage, study_name=_NAME, direction=direction, load_if_exists=True)
        for killed in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.tell(killed.number, state=TrialState.FAIL)
        self.trials = _finished(self._study)

    def run(self) -> TuningSummary:
        """Spend what earlier trials have left of the budget, and return the best settings."""
        most = (self._search.trials or (math.inf if self._search.minutes else _USUAL_TRIALS)) if self._space else 1
        while len(self.trials) < most and self._seconds_left() > 0 and not self._is_hopeless():
            with freed_afterwards():
                self.trials.append(trial := self._try())
            outcome = trial.problem or f"{self.metric} {trial.scores[-1]:.4f} in {len(trial.scores)} epoch(s)"
            tried = " ".join(f"{key}={value}" for key, value in trial.settings.items()) or "the defaults"
            log.info("%s, trial %d %s: %s (%s)", self._name, len(self.trials), trial.state, outcome, tried)
        if not (complete := [trial for trial in self.trials if trial.state == "complete"]):
            if self._folder:  # so that the search is tried again, as on a larger machine
                (self._folder / JOURNAL).unlink()
            raise DistIovaError(f"No trial of {self._name} finished. {self.trials[0].problem}")
        first, best = self.trials[0], self._best(complete, key=lambda trial: trial.scores[-1])
        values = self._values(best.settings)
        return TuningSummary(
            metric=self.metric,
            best=best.scores[-1],
            default=first.scores[-1] if first.state == "complete" else None,
            trials={state: sum(trial.state == state for trial in self.trials) for state in get_args(State)},
            settings={key: values[key] for key in ("model.name", *self._start, *best.settings)},
        )

    def _is_hopeless(self) -> bool:
        return len(self.trials) >= _FAILURES_BEFORE_GIVING_UP and all(each.state != "complete" for each in self.trials)

    def _seconds_left(self) -> float:
        return 60 * (self._search.minutes or math.inf) - sum(trial.seconds for trial in self.trials)

    def _try(self) -> Trial:
        started, asked = time.monotonic(), self._ask()
        params = asked.params if self.trials else {}
        trial = Trial(settings={key: self._setting(key, value) for key, value in params.items()})
        deadline = started + self._seconds_left() if self.trials else math.inf

        def should_stop(epoch: EpochEnded) -> bool:
            latest = [epoch.record[key]] if (key := f"validation/{self.metric}") in epoch.record else []
            trial.scores.append(self._best([*trial.scores[-1:], *latest]))
            asked.report(trial.scores[-1], len(trial.scores))
            return asked.should_prune() or time.monotonic() > deadline

        try:
            with explaining_out_of_memory():
                trainer = Trainer(models.configure(self._start | trial.settings), self._store, self._group, Link())
                trial.state = "complete" if trainer.fit_in_memory(should_stop) else "pruned"
        except DistIovaError as error:
            trial.problem = str(error)
        trial.seconds = time.monotonic() - started
        asked.set_user_attr("trial", trial.model_dump())
        if trial.state == "complete":
            self._study.tell(asked, trial.scores[-1])
        else:  # TPE forgets a failed trial, and would keep returning to its place
            self._study.tell(asked, state=TrialState.PRUNED)
        return trial

    def _ask(self) -> optuna.Trial:
        """Begin a trial. Each has its own seed, so that a resumed search draws what an unbroken one would."""
        seed = hash((self._search.seed, len(self.trials))) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_TRIALS_AT_RANDOM, seed=seed)
        # Slow starters often end best, so none is judged before half of the first trial's epochs.
        grace = len(self.trials[0].scores) // 2 if self.trials else 0
        self._study.pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=max(grace, 2))
        keys: Collection[str] = self._space
        if not self.trials:
            values = self._values({})
            keys = {key: param for key in keys if (param := self._param(key, values[key])) is not None}
            self._study.enqueue_trial(keys)
        return self._study.ask({key: self._distribution(key) for key in keys})

    def _values(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return dict(flatten(models.configure(self._start | dict(changes)).model_dump(mode="json")))

    def _distribution(self, key: str) -> BaseDistribution:
        among = self._space[key]
        if not isinstance(among, Range):  # Optuna chooses among plain values only, so choices go by their indices
            return CategoricalDistribution(range(len(among)))
        if isinstance(self._values({key: among.low})[key], int):
            return IntDistribution(int(among.low), int(among.high), log=among.log)
        return FloatDistribution(among.low, among.high, log=among.log)

    def _setting(self, key: str, param: Any) -> Any:
        among = self._space[key]
        if not isinstance(among, Range):
            return among[param]
        return param if isinstance(param, int) else min(max(float(f"{param:.3g}"), among.low), among.high)

    def _param(self, key: str, value: Any) -> Any:
        """Return a setting as Optuna sees it, or None if it is outside the space, as `auto` is."""
        among = self._space[key]
        if not isinstance(among, Range):
            return among.index(value) if value in among else None
        return value if isinstance(value, int | float) and among.low <= value <= among.high else None


def _storage(folder: Path) -> JournalStorage:
    with reading(folder / JOURNAL):
        return JournalStorage(JournalFileBackend(str(folder / JOURNAL)))


def _finished(study: optuna.Study) -> list[Trial]:
    ended = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    return [Trial.model_validate(each.user_attrs["trial"]) for each in ended]


def read_trials(folder: Path) -> list[Trial]:
    """Return the trials of an experiment's search. Release 0.2 kept them as a JSON list."""
    if (folder / JOURNAL).is_file():
        return _finished(optuna.load_study(study_name=_NAME, storage=_storage(folder)))
    with reading(path := folder / "trials.json"):
        return TypeAdapter(list[Trial]).validate_json(path.read_bytes())


def write_recipe(path: Location, summary: TuningSummary, *, overwrite: bool) -> None:
    count, score = sum(summary["trials"].values()), f"{summary['metric']} {summary['best']:.4f}"
    heading = f"# The best of {count} trial(s) of `dist-iova tune`: validation {score}.\n"
    with staged(path, overwrite=overwrite) as draft:
        draft.write_text(heading + yaml.safe_dump(nest(summary["settings"]), sort_keys=False), encoding="utf-8")


@contextmanager
def freed_afterwards() -> Iterator[None]:
    """Free a training's memory. A model and its phases refer to each other, and gc does not see tensors' sizes."""
    started = time.monotonic()
    try:
        yield
    finally:
        if time.monotonic() - started > _WORTH_COLLECTING_SECONDS:
            gc.collect()
