"""The Python interface. The command line is a thin layer over it.

Each function imports what it needs, so that preparing data loads no torch and training loads no DuckDB.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.files import Address, locate, require_seen, require_vacant, scratch_beside

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.data.store import Store
    from dist_iova.inference.recommender import Recommender
    from dist_iova.parallel.group import Group
    from dist_iova.runs.folder import RunFolder
    from dist_iova.training.events import Link

log = logging.getLogger(__name__)


def prepare(source: Any, out: Address, *, test: Any = None, **options: Any) -> Store:
    """Filter and split a log into the store `out`.

    `source` and `test` are each a path, a data frame, an Arrow table, a scipy matrix, or a list of them. `options` are
    user, item, rating, format, sep, encoding, header, trim, min_rating, min_user, min_item, split,
    held_out_users and seed.
    """
    from dist_iova.config import override
    from dist_iova.data.prepare import PrepareOptions, prepare_store

    return prepare_store(source, locate(out), override(PrepareOptions(), options), test)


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


def recommend(
    run: Address,
    out: Address,
    k: int = 10,
    *,
    data: Address | None = None,
    history: Any = None,
    workers: Count = 1,
    device: str = "auto",
    layout: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> dict[str, int]:
    """Write each user's k best unseen items to `out` (.parquet or .csv), and return counts of what was done.

    The users are those of the run's own store, of the store `data`, or of the log `history`, which is read with
    `options` as in `prepare`.
    """
    from dist_iova.cluster import launch
    from dist_iova.data.store import Store
    from dist_iova.inference.lists import check_format
    from dist_iova.inference.serve import check_k, check_layout, load_for_ranking, require_serves_strangers, write_lists
    from dist_iova.runs.folder import RunFolder

    check_k(k)
    check_layout(layout)
    check_format(locate(out))
    if not (overwrite and locate(out).is_file()):
        require_vacant(locate(out), folder=False)
    if history is not None and data is not None:
        raise InputError("Both --data and --history were given. Give one source of users.")
    if history is None and options:
        raise InputError(f"The option {next(iter(options))} describes a log, but no --history was given. Give one.")
    folder, path = RunFolder.open(run), locate(out).resolve()
    # Beside the output, so that workers who can see the one can see the other.
    with scratch_beside(path) as scratch:
        if history is None:
            store = folder.training_store() if data is None else Store.open(data).verified()
        else:
            from dist_iova.config import override
            from dist_iova.data.prepare import PrepareOptions, prepare_store

            require_serves_strangers(folder)
            reading = override(PrepareOptions(split="none"), options)
            store = prepare_store(history, scratch / "history", reading, earlier=folder.data["columns"])

        def job(group: Group, link: Link) -> dict[str, int]:
            group.together(store.require_here)
            group.together(lambda: require_seen(folder.manifest))
            group.together(lambda: require_seen(scratch))
            return write_lists(folder, load_for_ranking(folder, layout, group), store, path, k, group)

        summary = launch.run(job, workers, device)
    if summary["escaped_ids"]:
        log.warning(
            "Ids that a spreadsheet would run begin with an apostrophe in %s. Parquet keeps them as they are.", out
        )
    return summary


def load(run: Address, *, device: str = "auto") -> Recommender:
    """A run's best weights, ready for `.recommend(histories, k)`."""
    from dist_iova.cluster.launch import local_device
    from dist_iova.inference.recommender import Recommender
    from dist_iova.runs.folder import RunFolder

    return Recommender(RunFolder.open(run), local_device(device))
