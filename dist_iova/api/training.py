"""From a store to a run, and its score."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.storage.files import Address, locate, require_seen

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.parallel.group import Group
    from dist_iova.parallel.link import Link
    from dist_iova.runs.folder import RunFolder

log = logging.getLogger(__name__)


def train(
    data: Address,
    out: Address,
    *,
    model: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: Count = 1,
    resume: bool = False,
    warm_start: Address | None = None,
    refit: bool | None = None,
    unfinished: bool = False,
    quiet: bool = False,
) -> RunFolder:
    """Train on a store into the run folder `out`.

    `config` is a YAML file or a shipped recipe's name; `settings`, such as `{"train.epochs": 50}`, override it.
    `workers` is a number, or an elastic range such as `(2, 8)`. With `resume`, a run that is in `out` goes on.
    `warm_start` is an earlier run to start from, which must be finished unless `unfinished` is given.
    The weights that are served go on to see the held-out events too, unless `refit` is False.
    SIGTERM and Ctrl-C take effect once a checkpoint is saved.
    """
    from dist_iova.api.supervising import supervise
    from dist_iova.config import gather_changes
    from dist_iova.runs.folder import RunFolder
    from dist_iova.store.folder import Store
    from dist_iova.training.request import TrainingRequest

    changes, folder = gather_changes(config, model, settings), locate(out)
    store, warm = Store.open(data).verified(), None if warm_start is None else locate(warm_start)
    supervise(TrainingRequest(store, folder, changes, resume, warm, refit, unfinished), workers, quiet)
    return RunFolder.open(folder)


def evaluate(
    run: Address,
    *,
    repeats: bool = False,
    periods: int = 1,
    data: Address | None = None,
    workers: Count = 1,
    device: str = "auto",
    layout: str = "auto",
    unfinished: bool = False,
) -> dict[str, float]:
    """Ranking metrics on the test split. `data` is where the run's store is now, if it has moved.

    On a next-period split the run first catches up to the test period, and is compared with simple baselines.
    `repeats` keeps users' earlier items in the lists and the truth. Each of `periods` after the first is an earlier
    test period, for which a new run is trained with the same settings.
    A run that was stopped, or is still training, is refused unless `unfinished` is given.
    """
    from dist_iova.cluster import launch
    from dist_iova.evaluation.ranking import score_test_split
    from dist_iova.runs.folder import RunFolder
    from dist_iova.serving.lists import check_layout, load_for_ranking
    from dist_iova.storage.atomic import scratch_beside
    from dist_iova.store.views import earlier_period, until_validation
    from dist_iova.training.backtest import backtest

    check_layout(layout)
    if not isinstance(periods, int) or periods < 1:
        raise InputError(f"periods is {periods!r}. Give a whole number, 1 or more.")
    folder = RunFolder.open(run).require_finished(unfinished, with_refit=False)
    store = folder.training_store(data)
    if repeats or periods > 1:
        earlier_period(store, periods - 1)  # refuses a store without so many periods before any work is done
    if not repeats:
        store.require("test")
    if not folder.data.summary.test and (store.summary.test or folder.data.refit_of is not None):
        raise InputError(
            f"The weights of {folder.path} have seen every test event of {store.path}. "
            "Evaluate the run that holds a refit, not the refit; for a warm start, prepare with --continues."
        )

    def job(group: Group, link: Link) -> dict[str, float]:
        group.run_on_all(store.require_here)
        group.run_on_all(lambda: require_seen(folder.manifest))
        if store.summary.periods:
            return backtest(folder, store, group, layout, repeats, periods, scratch)
        return score_test_split(load_for_ranking(folder, layout, group), folder.as_trained(store), group)

    with scratch_beside(folder.path) if periods > 1 else nullcontext() as scratch:
        metrics = launch.run(job, workers, device)
    if folder.data.unchecked_start is None:
        return metrics
    seen = until_validation(store).summary.test - folder.data.summary.test
    if not folder.clean:
        log.warning(
            "These scores are not clean: %s started from weights that may have seen its test events.", folder.path
        )
    elif seen:
        log.warning(
            "%s test events are left out, because the weights that %s started from had seen them.", seen, folder.path
        )
    return metrics | {"clean": folder.clean, "test_events_seen_before": seen}
