"""From a store to a run, and its score."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.storage.files import Address, locate, require_seen

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.parallel.group import Group
    from dist_iova.runs.folder import RunFolder
    from dist_iova.training.events import Link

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
    refit: bool = False,
    unfinished: bool = False,
    quiet: bool = False,
) -> RunFolder:
    """Train on a store into the run folder `out`.

    `config` is a YAML file or a shipped recipe's name; `settings`, such as `{"train.epochs": 50}`, override it.
    `workers` is a number, or an elastic range such as `(2, 8)`. With `resume`, a run that is in `out` goes on.
    `warm_start` is an earlier run to start from, which must be finished unless `unfinished` is given.
    `refit` adds weights that are trained on the held-out events too.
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
    data: Address | None = None,
    workers: Count = 1,
    device: str = "auto",
    layout: str = "auto",
    unfinished: bool = False,
) -> dict[str, float]:
    """Ranking metrics on the test split. `data` is where the run's store is now, if it has moved.

    A run that was stopped, or is still training, is refused unless `unfinished` is given.
    """
    from dist_iova.cluster import launch
    from dist_iova.evaluation.ranking import score_test_split
    from dist_iova.runs.folder import RunFolder
    from dist_iova.serving.lists import check_layout, load_for_ranking

    check_layout(layout)
    folder = RunFolder.open(run).require_finished(unfinished, with_refit=False)
    store = folder.training_store(data)
    store.require("test")
    if not folder.data.summary.test:
        raise InputError(
            f"The weights of {folder.path} have seen every test event of {store.path}. "
            "Evaluate the run that holds a refit, not the refit; for a warm start, prepare with --continues."
        )

    def job(group: Group, link: Link) -> dict[str, float]:
        group.run_on_all(store.require_here)
        group.run_on_all(lambda: require_seen(folder.manifest))
        return score_test_split(load_for_ranking(folder, layout, group), folder.as_trained(store), group)

    metrics = launch.run(job, workers, device)
    if folder.data.unchecked_start is None:
        return metrics
    seen = store.summary.test - folder.data.summary.test
    if not folder.clean:
        log.warning(
            "These scores are not clean: %s started from weights that may have seen its test events.", folder.path
        )
    elif seen:
        log.warning(
            "%s test events are left out, because the weights that %s started from had seen them.", seen, folder.path
        )
    return metrics | {"clean": folder.clean, "test_events_seen_before": seen}
