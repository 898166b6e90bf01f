"""From a run to lists, neighbours and exports."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from dist_iova.errors import InputError
from dist_iova.storage.files import Address, locate, require_seen, require_vacant, scratch_beside

if TYPE_CHECKING:
    from collections.abc import Iterable

    from dist_iova.cluster.workers import Count
    from dist_iova.parallel.group import Group
    from dist_iova.serving.recommender import Recommender
    from dist_iova.training.events import Link

log = logging.getLogger(__name__)


def recommend(
    run: Address,
    out: Address,
    k: int = 10,
    *,
    data: Address | None = None,
    history: Any = None,
    allow: Any = None,
    deny: Any = None,
    repeats: bool = False,
    workers: Count = 1,
    device: str = "auto",
    layout: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> dict[str, int]:
    """Write each user's k best items to `out` (.parquet or .csv), and return counts of what was done.

    The users are those of the run's own store, of the store `data`, or of the log `history`, which is read with
    `options` as in `prepare`. Only items of `allow` and none of `deny` are listed: each is a file or a list of ids.
    A user's own items are listed only with `repeats`.
    """
    from dist_iova.cluster import launch
    from dist_iova.runs.folder import RunFolder
    from dist_iova.serving.filters import Filters
    from dist_iova.serving.histories import require_serves_cold_users, store_to_serve
    from dist_iova.serving.id_lists import IdIndex
    from dist_iova.serving.lists import check_k, check_layout, load_for_ranking, warn_of_cold_users, write_lists
    from dist_iova.serving.output import check_out

    check_k(k)
    check_layout(layout)
    check_out(locate(out), overwrite)
    if history is not None and data is not None:
        raise InputError("Both --data and --history were given. Give one source of users.")
    if history is None and options:
        raise InputError(f"The option {next(iter(options))} describes a log, but no --history was given. Give one.")
    folder, path = RunFolder.open(run), locate(out).resolve()
    served, filters = folder.served, Filters.of(IdIndex.of_items(folder), allow, deny, repeats)
    # Beside the output, so that workers who can see the one can see the other.
    with scratch_beside(path) as scratch:
        if history is None:
            store = store_to_serve(folder, data)
        else:
            from dist_iova.config import override
            from dist_iova.preparing.pipeline import PrepareOptions, prepare_store

            require_serves_cold_users(folder)
            reading = override(PrepareOptions(split="none"), options)
            store = prepare_store(history, scratch / "history", reading, earlier=folder.data.columns)

        def job(group: Group, link: Link) -> dict[str, int]:
            group.run_on_all(store.require_here)
            group.run_on_all(lambda: require_seen(folder.manifest))
            group.run_on_all(lambda: require_seen(scratch))
            return write_lists(folder, load_for_ranking(served, layout, group), store, path, k, group, filters)

        summary = launch.run(job, workers, device)
    warn_of_cold_users(summary, folder)
    _warn_of_escapes(summary)
    return summary


def similar(
    run: Address,
    out: Address | None,
    k: int = 10,
    *,
    ids: Any = None,
    users: bool = False,
    data: Address | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, int]:
    """Write the k items most like each item to `out` (.parquet, .csv, or None for standard output), and return counts.

    `ids`, a file or a list, names the items to ask about. With `users`, the same is done for the users of the run's
    own store, or of the store `data`.
    """
    from dist_iova.serving.id_lists import IdIndex
    from dist_iova.serving.lists import check_k
    from dist_iova.serving.output import check_out, spelt_for, write_tables
    from dist_iova.serving.similar import Similar

    check_k(k)
    path = None if out is None else locate(out)
    if path is not None:
        check_out(path, overwrite)
    if data is not None and not users:
        raise InputError("--data gives users, but similar items were asked for. Add --users, or leave --data out.")
    loaded = load(run, device=device)
    folder, model = loaded.run, loaded.model
    among = Similar.users(model, folder, data) if users else Similar.items(model, IdIndex.of_items(folder))
    chosen, unknown = among.choose(ids)
    (spelt,), escaped = spelt_for(path, among.index.ids)
    rows = write_tables(path, among.tables(chosen, k, spelt))
    summary = {f"{among.index.role}s": len(chosen), "unknown_ids": unknown, "escaped_ids": escaped, "rows": rows}
    _warn_of_escapes(summary)
    return summary


def export(
    run: Address,
    out: Address,
    *,
    only: str | Iterable[str] | None = None,
    data: Address | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Write the folder `out` for other programs to serve from, and return its manifest.

    It holds all that the model has, or `only` some, of `items` and `users` (vectors) and `onnx` (histories to scores).
    The users are those of the run's own store, or of the store `data`.
    """
    from dist_iova.cluster.launch import local_device
    from dist_iova.exporting.folder import write_export
    from dist_iova.runs.folder import RunFolder

    require_vacant(locate(out), folder=True)
    parts = [only] if isinstance(only, str) else list(only or ())
    return write_export(RunFolder.open(run), locate(out), parts, data, local_device(device))


def _warn_of_escapes(summary: dict[str, int]) -> None:
    if summary["escaped_ids"]:
        log.warning("In CSV, ids that a spreadsheet would run begin with an apostrophe. In Parquet they do not.")


def load(run: Address, *, device: str = "auto") -> Recommender:
    """The weights that a run serves, ready for `.recommend(histories, k)` and `.similar(ids, k)`."""
    from dist_iova.cluster.launch import local_device
    from dist_iova.runs.folder import RunFolder
    from dist_iova.serving.recommender import Recommender

    return Recommender(RunFolder.open(run), local_device(device))
