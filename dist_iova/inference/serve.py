"""Lists for every user of a store, streamed from any number of workers into one file."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_iova.data.feed import Feed
from dist_iova.data.ids import positions
from dist_iova.data.matrix import EVERYTHING, Matrix
from dist_iova.data.store import Store
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.files import staged
from dist_iova.inference.lists import as_spreadsheet_text, as_table, write_tables
from dist_iova.models.base import Model
from dist_iova.ops.interface import Ranking
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder


def check_k(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k!r}. Give a whole number, 1 or more.")


def ranked_tables(
    model: Model, matrix: Matrix, user_ids: pa.Array, item_ids: pa.Array, k: int, group: Group
) -> Iterator[pa.Table]:
    """On the leader, the lists in order of user. Each reads, and leaves out, all of its user's items."""
    k = min(k, matrix.items)
    size, users = block_size(group.device, k), np.arange(matrix.users)
    for turn, block in enumerate(Feed(matrix, group.device).blocks(group.deal(users, size))):
        known = block.rows(EVERYTHING)
        ranking = Ranking(*(group.gather(tensor, size) for tensor in model.rank(known, known, k)))
        if group.leads:
            yield as_table(ranking, users[turn * size * group.size :][: size * group.size], user_ids, item_ids)


def write_lists(run: RunFolder, store: Store, out: Path, k: int, group: Group) -> dict[str, int]:
    matrix, user_ids, item_ids = store.matrix, store.user_ids, run.item_ids
    if store.hash != run.data["hash"]:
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
    tables = ranked_tables(run.load_model(group.device), matrix, user_ids, item_ids, k, group)
    if not group.leads:
        deque(tables, maxlen=0)
        return summary
    with staged(out) as path:
        return {**summary, "rows": write_tables(path, tables)}
