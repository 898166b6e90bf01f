"""Searches a model's settings with Optuna. A trial trains in memory, and is scored on validation alone."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import optuna
import torch
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from pydantic import TypeAdapter

from dist_iova import models
from dist_iova.cluster.launch import local_device
from dist_iova.config import Config, Section, flatten
from dist_iova.errors import DistIovaError
from dist_iova.ops.precision import tensor_cores
from dist_iova.parallel.group import Group
from dist_iova.storage.files import Location, reading, staged
from dist_iova.store.folder import Store
from dist_iova.study.memory import freed_afterwards
from dist_iova.study.search import Search
from dist_iova.study.spaces import Range
from dist_iova.training.events import Link
from dist_iova.training.loop import Trainer, explaining_out_of_memory
from dist_iova.training.planning.resolve import resolve_training

log = logging.getLogger(__name__)

_TRIALS_BEFORE_PRUNING, _TRIALS_AT_RANDOM, _FAILURES_BEFORE_GIVING_UP = 3, 6, 10


class Trial(Section):
    settings: dict[str, Any]  # those that were searched
    state: Literal["complete", "pruned", "failed"]
    scores: list[float]  # the best so far, at each epoch
    seconds: float
    problem: str | None = None


_TRIALS = TypeAdapter(list[Trial])
# TPE forgets a failed trial, and would keep returning to its place. One pruned before any score counts as the worst.
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.PRUNED}


class Tuner:
    """`start` is the first trial's settings, as dotted keys. Those in `fixed` are not searched."""

    def __init__(self, store: Store, start: Mapping[str, Any], fixed: Collection[str], search: Search) -> None:
        store.require("validation")
        self._store, self._start, self._search = store, dict(start), search
        config = models.configure(start)
        self._name, self._values = config.model.name, dict(flatten(config.model_dump(mode="json")))
        self._space = search.space_for(start, fixed)
        self._group = Group(local_device(config.train.device))
        self.metric = resolve_training(config, store.summary, self._group.device).train.metric
        self._better: Callable[..., Any] = min if self.metric == "rmse" else max
        self.trials: list[Trial] = []

    def run(self, journal: Path | None = None) -> dict[str, Any]:
        """Spend what the trials in `journal` have left of the budget, and add the new ones to it."""
        if journal and journal.is_file():
            self.trials = read_trials(journal)
        most = self._search.most_trials if self._space else 1
        while len(self.trials) < most and self._seconds_left() > 0 and not self._is_hopeless():
            with freed_afterwards():
                self.trials.append(trial := self._try())
            outcome = trial.problem or f"{self.metric} {trial.scores[-1]:.4f} in {len(trial.scores)} epoch(s)"
            tried = " ".join(f"{key}={value}" for key, value in trial.settings.items()) or "the defaults"
            log.info("%s, trial %d %s: %s (%s)", self._name, len(self.trials), trial.state, outcome, tried)
            if journal and self._complete():  # failures alone are tried again, as on a larger machine
                with staged(journal) as draft:
                    draft.write_bytes(_TRIALS.dump_json(self.trials))
        return self._summary()

    def _complete(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "complete"]

    def _is_hopeless(self) -> bool:
        return len(self.trials) >= _FAILURES_BEFORE_GIVING_UP and not self._complete()

    def _summary(self) -> dict[str, Any]:
        if not (complete := self._complete()):
            raise DistIovaError(f"No trial of {self._name} finished. {self.trials[0].problem}")
        first, best = self.trials[0], self._better(complete, key=lambda trial: trial.scores[-1])
        chosen = {"model.name": self._name} | self._start | best.settings
        typed = dict(flatten(models.configure(chosen).model_dump(mode="json")))
        return {
            "metric": self.metric,
            "best": best.scores[-1],
            "default": first.scores[-1] if first.state == "complete" else None,
            "trials": {state: sum(trial.state == state for trial in self.trials) for state in _STATES},
            "settings": {key: typed[key] for key in chosen},
        }

    def _seconds_left(self) -> float:
        return 60 * (self._search.minutes or math.inf) - sum(trial.seconds for trial in self.trials)

    def _try(self) -> Trial:
        started, first, study = time.monotonic(), not self.trials, self._study()
        trial = study.ask({} if first else {key: self._distribution(key) for key in self._space})
        settings = {key: self._setting(key, value) for key, value in trial.params.items()}
        deadline = math.inf if first else started + self._seconds_left()

        def gives_up(epoch: int, score: float) -> bool:
            trial.report(score, epoch)
            return trial.should_prune() or time.monotonic() > deadline

        scores: list[float] = []
        state: Literal["complete", "pruned", "failed"]
        try:
            with explaining_out_of_memory():
                finished = self._train(models.configure(self._start | settings), scores, gives_up)
            state, problem = "complete" if finished else "pruned", None
        except DistIovaError as error:
            state, problem = "failed", str(error)
        return Trial(settings=settings, state=state, scores=scores, seconds=time.monotonic() - started, problem=problem)

    def _train(self, config: Config, scores: list[float], gives_up: Callable[[int, float], bool]) -> bool:
        """Fills `scores`, and says whether training went on for as long as `train` would."""
        trainer = Trainer(config, self._store, self._group, Link())
        train = trainer.config.train
        with tensor_cores(train.precision == "bf16"), torch.enable_grad():
            while True:
                *_, record = trainer.epoch()
                assert record is not None
                scores.append(self._better([*scores[-1:], record[f"validation/{self.metric}"]]))
                best_epoch = scores.index(scores[-1]) + 1
                if len(scores) >= min(int(train.epochs), best_epoch + int(train.patience)):
                    return True
                if gives_up(len(scores), scores[-1]):
                    return False

    def _study(self) -> optuna.Study:
        """Made anew from the trials so far, so that a search that was resumed draws what an unbroken one would."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # Slow starters often end best, so none is judged before half of the first trial's epochs.
        grace = len(self.trials[0].scores) // 2 if self.trials else 0
        study = optuna.create_study(
            direction="maximize" if self._better is max else "minimize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=_TRIALS_AT_RANDOM, seed=hash((self._search.seed, len(self.trials))) % 2**32
            ),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=max(grace, 2)),
        )
        for trial in self.trials:
            values, scores = self._values | trial.settings, [] if trial.state == "failed" else trial.scores
            params = {key: param for key in self._space if (param := self._param(key, values[key])) is not None}
            study.add_trial(
                optuna.trial.create_trial(
                    state=_STATES[trial.state],
                    value=scores[-1] if scores else None,
                    params=params,
                    distributions={key: self._distribution(key) for key in params},
                    intermediate_values=dict(enumerate(scores, 1)),
                )
            )
        return study

    def _distribution(self, key: str) -> BaseDistribution:
        """Optuna chooses among plain values only, so a list's choices go by their places."""
        among = self._space[key]
        if not isinstance(among, Range):
            return CategoricalDistribution(range(len(among)))
        if isinstance(dict(flatten(models.configure(self._start | {key: among.low}).model_dump()))[key], int):
            return IntDistribution(int(among.low), int(among.high), log=among.log)
        return FloatDistribution(among.low, among.high, log=among.log)

    def _setting(self, key: str, param: Any) -> Any:
        among = self._space[key]
        if not isinstance(among, Range):
            return among[param]
        return param if isinstance(param, int) else min(max(float(f"{param:.3g}"), among.low), among.high)

    def _param(self, key: str, value: Any) -> Any:
        """None for a default that is outside the space, such as `auto`."""
        among = self._space[key]
        if not isinstance(among, Range):
            return among.index(value) if value in among else None
        return value if isinstance(value, int | float) and among.low <= value <= among.high else None


def read_trials(journal: Path) -> list[Trial]:
    with reading(journal):
        return _TRIALS.validate_json(journal.read_bytes())


def write_recipe(path: Location, summary: Mapping[str, Any]) -> None:
    tree: dict[str, Any] = {}
    for key, value in summary["settings"].items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    count = sum(summary["trials"].values())
    heading = (
        f"# The best of {count} trial(s) of `dist-iova tune`: validation {summary['metric']} {summary['best']:.4f}.\n"
    )
    with staged(path) as draft:
        draft.write_text(heading + yaml.safe_dump(tree, sort_keys=False), encoding="utf-8")
