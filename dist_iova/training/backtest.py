"""Scores a run on a next-period split as it would have been served: caught up to the eve of the test period."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_iova import models
from dist_iova.evaluation.comparison import score_beside
from dist_iova.models.base import Model
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.store.views import earlier_period, until_test, until_validation, with_training
from dist_iova.training.events import EpochEnded
from dist_iova.training.loop import Trainer
from dist_iova.training.transfer.overlap import trained_on_in
from dist_iova.training.transfer.refit import refit_settings
from dist_iova.training.transfer.resume import CHOSEN_ANEW


def backtest(
    run: RunFolder, store: Store, group: Group, layout: str, repeats: bool, periods: int, scratch: Location | None
) -> dict[str, float]:
    """Return the metrics beside the baselines'. Each earlier period has a run of its own, trained under `scratch`."""

    def scored(run: RunFolder, store: Store) -> dict[str, float]:
        names = ["recent-pop", "buy-again"] if repeats else ["recent-pop"]
        model, view = at_test_cut(run, store, group, layout)
        return score_beside(model, {name: tuned_baseline(name, store, group) for name in names}, view, group, repeats)

    result = scored(run, store)
    for steps in range(1, periods):
        assert scratch is not None
        earlier, out = earlier_period(store, steps), scratch / str(steps)
        _trainer(run.settings, earlier, group, layout).fit(out)
        found = scored(group.run_on_leader(lambda out=out: RunFolder.open(out)), earlier)  # type: ignore[misc]
        result |= {f"earlier-{steps}/{key}": value for key, value in found.items()}
    return result


def at_test_cut(run: RunFolder, store: Store, group: Group, layout: str = "auto") -> tuple[Model, Store]:
    """Return the model to score on the test split, and the store as that model has seen it."""
    trained = run.as_trained(store)
    if not store.summary.periods or run.data.refit_of is not None:
        return run.load_model(group.owners(layout)), trained
    view = until_test(store)
    if run.data.warm_start:
        view = with_training(view, trained_on_in(trained, np.zeros(0, np.int64), view))
    trainer = _trainer(refit_settings(run), view, group, layout)
    trainer.start_from(run)
    trainer.fit_in_memory(lambda event: False)
    return trainer.model, view


def tuned_baseline(name: str, store: Store, group: Group) -> Model:
    """Return a baseline with the half-life that validated best, counted up to the test period."""
    settings: dict[str, Any] = {"model.name": name}

    def note(event: EpochEnded) -> bool:
        if event.record["epoch"] == event.best_epoch:
            settings["model.half_life"] = event.record["solve/half_life"]
        return False

    for view in (until_validation, until_test):
        trainer = _trainer(settings, view(store), group)
        trainer.fit_in_memory(note)
    return trainer.model


def _trainer(settings: Mapping[str, Any], view: Store, group: Group, layout: str = "auto") -> Trainer:
    """These may be other machines than those that the settings were resolved for."""
    kept = {key: value for key, value in settings.items() if key not in CHOSEN_ANEW or value == "plain"}
    return Trainer(models.configure(kept | {"parallel.layout": layout}), view, group, Link())
