"""From a store to a run, and its score."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dist_iova.files import Address, locate, require_seen

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.parallel.group import Group
    from dist_iova.runs.folder import RunFolder
    from dist_iova.training.events import Link


def train(
    data: Address,
    out: Address,
    *,
    model: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: Count = 1,
    resume: bool = False,
    quiet: bool = False,
) -> RunFolder:
    """Train on a store into the run folder `out`.

    `config` is a YAML file or a shipped recipe's name; `settings`, such as `{"train.epochs": 50}`, override it.
    `workers` is a number, or an elastic range such as `(2, 8)`. With `resume`, a run that is in `out` goes on.
    SIGTERM and Ctrl-C take effect once a checkpoint is saved.
    """
    from dist_iova.cluster.training import supervise
    from dist_iova.config import gather_changes
    from dist_iova.data.store import Store
    from dist_iova.runs.folder import RunFolder

    changes, folder = gather_changes(config, model, settings), locate(out)
    supervise(Store.open(data).verified(), folder, changes, workers, resume=resume, quiet=quiet)
    return RunFolder.open(folder)


def evaluate(
    run: Address, *, data: Address | None = None, workers: Count = 1, device: str = "auto", layout: str = "auto"
) -> dict[str, float]:
    """Ranking metrics on the test split. `data` is where the run's store is now, if it has moved."""
    from dist_iova.cluster import launch
    from dist_iova.evaluation.ranking import score_test_split
    from dist_iova.inference.serve import check_layout, load_for_ranking
    from dist_iova.runs.folder import RunFolder

    check_layout(layout)
    folder = RunFolder.open(run)
    store = folder.training_store(data)
    store.require("test")

    def job(group: Group, link: Link) -> dict[str, float]:
        group.together(store.require_here)
        group.together(lambda: require_seen(folder.manifest))
        return score_test_split(load_for_ranking(folder, layout, group), store, group)

    return launch.run(job, workers, device)
