"""From a run to lists, neighbours, exports and a server."""

from __future__ import annotations

import logging
import os
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from dist_iova.cluster.signals import interrupts_reraised
from dist_iova.errors import InputError
from dist_iova.storage.files import Address, locate, require_seen, scratch_beside
from dist_iova.storage.output import reserve_output

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from fastapi import FastAPI

    from dist_iova.cluster.workers import Count
    from dist_iova.parallel.group import Group
    from dist_iova.parallel.link import Link
    from dist_iova.runs.folder import RunFolder
    from dist_iova.serving.recommender import Recommender

log = logging.getLogger(__name__)


@interrupts_reraised()
def recommend(
    run: Address,
    out: Address,
    k: int = 10,
    *,
    data: Address | None = None,
    history: Any = None,
    allow: Any = None,
    deny: Any = None,
    exclude: Any = None,
    where: Mapping[str, Any] | None = None,
    per: str | None = None,
    titles: bool = False,
    explain: bool = False,
    repeats: bool = False,
    workers: Count = 1,
    device: str = "auto",
    layout: str = "auto",
    overwrite: bool = False,
    unfinished: bool = False,
    **options: Any,
) -> dict[str, int]:
    """Write each user's k best items to `out` (.parquet or .csv), and return counts of what was done.

    The users are those of the run's own store, of the store `data`, or of the log `history`, which is read as the run's
    own log was but for `options`. Only items of `allow` and none of `deny` are listed: each is a file or a list of ids.
    No pair of `exclude` is listed: it is a log, or maps users to items. A user's own items need `repeats`.
    `explain` adds each row's reason, and the items of the history that did most for it.

    With a table of items in the store, `where` maps its columns to the values that items must have, `per` names a
    column for each value of which a user gets a list, and `titles` adds the items' titles.
    """
    import pyarrow as pa

    from dist_iova.cluster import launch
    from dist_iova.serving.filters import Filters
    from dist_iova.serving.histories import require_serves_cold_users, store_to_serve
    from dist_iova.serving.id_index import IdIndex
    from dist_iova.serving.item_table import ItemTable
    from dist_iova.serving.lists import check_k, check_layout, load_for_ranking, warn_of_cold_users, write_lists
    from dist_iova.serving.output import reserve_file
    from dist_iova.store.ids import as_text

    check_k(k)
    check_layout(layout)
    if history is not None and data is not None:
        raise InputError("Both --data and --history were given. Give one source of users.")
    if history is None and options:
        raise InputError(f"The option {next(iter(options))} describes a log, but no --history was given. Give one.")
    # The scratch folder is beside the output, so that workers who can see the one can see the other.
    with reserve_file(out, overwrite) as path, scratch_beside(path) as scratch:
        folder = _open(run, unfinished)
        served = folder.served
        items = IdIndex.of_run(folder, "item", served.item_ids)
        filters = Filters(repeats=repeats).narrowed(items, allow, deny)
        if history is None:
            store = store_to_serve(folder, data)
        else:
            from dist_iova.preparing.histories import write_histories

            require_serves_cold_users(folder)
            store = write_histories(history, scratch / "history", folder.data.summary, folder.data.columns, options)
        details = None
        if where or per is not None or titles:
            table = ItemTable.of(folder, store)
            filters, details = filters.by_columns(lambda: table, where, per), table.shown(per, titles)
        if exclude is not None:  # whose users need not be among today's
            users = pa.concat_arrays([as_text(store.user_ids), as_text(served.user_ids)])
            filters = filters.excluding(folder, items, exclude, users)

        def job(group: Group, link: Link) -> dict[str, int]:
            group.run_on_all(store.require_here)
            group.run_on_all(lambda: require_seen(folder.manifest))
            group.run_on_all(lambda: require_seen(scratch))
            model = load_for_ranking(served, layout, group)
            return write_lists(served, model, store, path, k, group, filters, overwrite, details, explain)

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
    allow: Any = None,
    deny: Any = None,
    where: Mapping[str, Any] | None = None,
    titles: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    unfinished: bool = False,
) -> dict[str, int]:
    """Write the k items most like each item to `out` (.parquet, .csv, or None for standard output), and return counts.

    `ids`, a file or a list, names the items to ask about. The filters and `titles` are as in `recommend`.
    With `users`, the same is done for the users of the run's own store, or of the store `data`.
    """
    from dist_iova.serving.lists import check_k
    from dist_iova.serving.output import details_for, reserve_file, spelt_for, with_progress, write_tables

    check_k(k)
    if data is not None and not (users or where or titles):
        raise InputError("--data gives users, but similar items were asked for. Add --users, or leave --data out.")
    with nullcontext() if out is None else reserve_file(out, overwrite) as path:
        loaded = load(run, data=data, device=device, unfinished=unfinished)
        among, filters, details = loaded.neighbours(users, allow, deny, where, titles)
        chosen, unknown = among.choose(ids)
        (spelt,), escaped = spelt_for(path, among.index.ids)
        tables = among.tables(chosen, k, spelt, filters, details_for(path, details))
        progress = with_progress(tables, lambda table: len(table[0].unique()) / len(chosen))
        with nullcontext(tables) if path is None else progress as tables:  # a bar would break printed rows
            rows = write_tables(path, tables, overwrite)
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
    unfinished: bool = False,
) -> dict[str, Any]:
    """Write the folder `out` for other programs to serve from, and return its manifest.

    It holds all that the model has, or `only` some, of `items` and `users` (vectors) and `onnx` (histories to scores).
    The users are those of the run's own store, or of the store `data`.
    """
    from dist_iova.cluster.launch import local_device
    from dist_iova.exporting.folder import write_export

    parts = [only] if isinstance(only, str) else list(only or ())
    with reserve_output(out, folder=True) as path:
        return write_export(_open(run, unfinished), path, parts, data, local_device(device))


def _warn_of_escapes(summary: dict[str, int]) -> None:
    if summary["escaped_ids"]:
        log.warning("In CSV, ids that a spreadsheet would run begin with an apostrophe. In Parquet they do not.")


def load(
    run: Address,
    *,
    data: Address | None = None,
    allow: Any = None,
    deny: Any = None,
    where: Mapping[str, Any] | None = None,
    device: str = "auto",
    unfinished: bool = False,
) -> Recommender:
    """Load the weights that a run serves, ready for `.recommend(histories, k)` and `.similar(ids, k)`.

    The filters hold for every call. Users are looked up in the run's own store, or in the store `data`.
    """
    from dist_iova.cluster.launch import local_device
    from dist_iova.serving.recommender import Recommender

    return Recommender(_open(run, unfinished), local_device(device), data, allow, deny, where)


def serve(
    source: Address,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    data: Address | None = None,
    allow: Any = None,
    deny: Any = None,
    where: Mapping[str, Any] | None = None,
    device: str = "auto",
    unfinished: bool = False,
) -> None:
    """Answer HTTP requests from a run, or from each run that a nightly root publishes, until interrupted.

    A `host` other than loopback needs a `token`, by default the variable DIST_IOVA_TOKEN. The rest is as in `load`.
    """
    from dist_iova.serving.app import TOKEN_VARIABLE, run_server
    from dist_iova.serving.service import Service

    load_run = partial(load, allow=allow, deny=deny, where=where, device=device, unfinished=unfinished)
    token = os.environ.get(TOKEN_VARIABLE) if token is None else token
    run_server(lambda: Service(locate(source), load_run, data), host, port, token)


def asgi_app(source: Address, *, token: str | None = None, data: Address | None = None, **options: Any) -> FastAPI:
    """Return the app of `serve`, for Ray Serve or another ASGI server. `options` are keywords of `load`.

    It cannot know who can reach it, so it always needs a `token`, by default the variable DIST_IOVA_TOKEN.
    """
    from dist_iova.serving.app import TOKEN_VARIABLE, check_access, create_app
    from dist_iova.serving.service import Service

    token = os.environ.get(TOKEN_VARIABLE) if token is None else token
    check_access(None, token)
    return create_app(Service(locate(source), partial(load, **options), data), token)


def _open(run: Address, unfinished: bool) -> RunFolder:
    from dist_iova.runs.folder import RunFolder

    return RunFolder.open(run).require_finished(unfinished)
