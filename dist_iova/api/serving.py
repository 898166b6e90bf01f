"""From a run to lists."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.files import Address, locate, require_seen, require_vacant, scratch_beside

if TYPE_CHECKING:
    from dist_iova.cluster.workers import Count
    from dist_iova.inference.recommender import Recommender
    from dist_iova.parallel.group import Group
    from dist_iova.training.events import Link

log = logging.getLogger(__name__)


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
