"""Lists for every user of a store, streamed from any number of workers into one file."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_iova import models
from dist_iova.data.feed import Feed
from dist_iova.data.ids import positions
from dist_iova.data.matrix import EVERYTHING, Matrix
from dist_iova.data.store import Store
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size, ranked_blocks
from dist_iova.files import Location, staged
from dist_iova.inference.audience import require_serves_strangers
from dist_iova.inference.lists import as_spreadsheet_text, as_table, write_tables
from dist_iova.models.base import Model
from dist_iova.ops.interface import Ranking
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import least_capacity
from dist_iova.runs.folder import RunFolder
from dist_iova.training.planning import LAYOUTS, Planner


def check_k(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k!r}. Give a whole number, 1 or more.")


def check_layout(layout: str) -> None:
    if layout not in ("auto", *LAYOUTS):
        raise InputError(f"--layout is {layout!r}. Give auto, users or items.")


def ranked_tables(
    model: Model, matrix: Matrix, user_ids: pa.Array, item_ids: pa.Array, k: int, group: Group, *, strangers: bool
) -> Iterator[pa.Table]:
    """On the leader, the lists in order of user. Each reads, and leaves out, all of its user's items."""
    k = min(k, matrix.items)
    feed, longest = (
        Feed(matrix, group.device, ratings=model.reads_ratings),
        -(-block_size(group.device, k) // model.catalogue.owners.size),
    )
    everyone = np.arange(matrix.users)
    for block, ranking in ranked_blocks(model, feed, everyone, EVERYTHING, EVERYTHING, k, group, strangers=strangers):
        users, *lists = (group.gather(tensor, longest) for tensor in (block.users, *ranking))
        if group.leads:
            yield as_table(Ranking(*lists), users.cpu().numpy(), user_ids, item_ids)


def load_for_ranking(run: RunFolder, layout: str, group: Group) -> Model:
    """`users` exchanges nothing, so `auto` takes it unless the weights would fill half of a worker."""
    name = run.config["model"]["name"]
    if layout == "items" and not models.find(name).fused:
        raise InputError(f"--layout is 'items', but the model {name} holds the whole catalogue. Use users.")
    if layout == "auto" and group.size > 1 and models.find(name).fused:
        weights = Planner(models.configure(run.config), run.data["summary"]).weight_bytes("users", 1)
        layout = "users" if weights <= least_capacity(group) / 2 else "items"
    return run.load_model(group.owners(layout))


def write_lists(run: RunFolder, model: Model, store: Store, out: Location, k: int, group: Group) -> dict[str, int]:
    matrix, user_ids, item_ids = store.matrix, store.user_ids, run.item_ids
    strangers = store.hash != run.data["hash"]
    if strangers:
        require_serves_strangers(run)
        matrix = matrix.renumbered(positions(store.item_ids, item_ids), len(item_ids))
        if not len(matrix.indices):
            raise InputError(
                f"None of the items given (such as {store.item_ids[0].as_py()!r}) is in {run.path}, which has items "
                f"such as {item_ids[0].as_py()!r}. Check the item column."
            )
    summary = {
        "users": matrix.users,
        "unknown_item_events": len(store.matrix.indices) - len(matrix.indices),
        "users_with_no_known_item": int((matrix.lengths(EVERYTHING) == 0).sum()),
        "escaped_ids": 0,
    }
    if out.suffix.lower() == ".csv":
        (user_ids, item_ids), escaped = zip(*map(as_spreadsheet_text, (user_ids, item_ids)), strict=True)
        summary["escaped_ids"] = sum(escaped)
    tables = ranked_tables(model, matrix, user_ids, item_ids, k, group, strangers=strangers)
    if not group.leads:
        deque(tables, maxlen=0)
        return summary
    with staged(out) as path:
        return {**summary, "rows": write_tables(path, tables)}
