"""Logs → filter → split → store."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from dist_iova.config import Seed
from dist_iova.data.columns import ColumnChooser, Layout, LogOptions
from dist_iova.data.ids import positions
from dist_iova.data.logs import Log, read_log
from dist_iova.data.split import MOST_HELD_OUT_USERS, k_core, split, split_by_user
from dist_iova.data.store import Store
from dist_iova.errors import InputError
from dist_iova.files import Location, require_vacant


class PrepareOptions(LogOptions):
    min_user: NonNegativeInt = 1
    min_item: NonNegativeInt = 1
    split: Literal["per-user", "held-out-users", "none"] = "per-user"
    held_out_users: PositiveInt | None = None
    seed: Seed = 0


class _GivenTest(NamedTuple):
    matrix: sp.csr_array
    unreachable: NDArray[np.int64]
    unknown_users: int
    dropped: dict[str, int]


def prepare_store(
    sources: Any, out: Location, options: PrepareOptions, test: Any = None, earlier: Layout | None = None
) -> Store:
    require_vacant(out, folder=True)
    by_user = options.split == "held-out-users"
    if by_user and test is not None:
        raise InputError("--test gives test events, but --split held-out-users draws test users. Give one of them.")
    if options.held_out_users and not by_user:
        raise InputError(f"--held-out-users is given, but --split is {options.split}. Add --split held-out-users.")
    log = read_log(sources, ColumnChooser(options, earlier or {}))
    kept, users, items = k_core(log.matrix, options.min_user, options.min_item)
    dropped = {**log.dropped, "below_min_user_or_item": log.matrix.nnz - kept.nnz}
    if not kept.nnz:
        raise InputError(_nothing_left(dropped, options))
    # To train on, ratings that are all alike say no more than the events do. In a history they still mean something.
    if earlier is None and kept.dtype != bool and not np.fmin.reduce(kept.data) < np.fmax.reduce(kept.data):
        kept = _pattern(kept)
    user_ids, item_ids = log.user_ids.take(users), log.item_ids.take(items)
    given = None
    if test is not None:
        given = _align_test(read_log(test, ColumnChooser(options, log.layout)), log, kept, user_ids, item_ids)
        dropped |= given.dropped

    if by_user:
        matrix, items = split_by_user(kept, _held_out_count(options, len(users)), options.seed)
        item_ids, dropped["item_of_no_training_user"] = item_ids.take(items), kept.nnz - len(matrix.indices)
    else:
        matrix = split(kept, options.split == "per-user", options.seed, given.matrix if given else None)
    notes = {"split": options.split, "unknown_test_users": given.unknown_users if given else 0, "dropped": dropped}
    return Store.write(out, matrix, user_ids, item_ids, notes, log.layout, given.unreachable if given else None)


def _pattern(matrix: sp.csr_array) -> sp.csr_array:
    return sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)


def _held_out_count(options: PrepareOptions, users: int) -> int:
    count = options.held_out_users or min(max(users // 10, 1), MOST_HELD_OUT_USERS)
    if 2 * count >= users:
        raise InputError(
            f"Holding out 2 × {count:,} of {users:,} users leaves none to train on. Lower --held-out-users."
        )
    return count


def _nothing_left(dropped: dict[str, int], options: PrepareOptions) -> str:
    causes = {
        "no_id": "have no user or no item",
        "no_rating": "have no rating",
        "below_min_rating": f"are below --min-rating {options.min_rating}",
        "below_min_user_or_item": f"fall to --min-user {options.min_user} and --min-item {options.min_item}",
    }
    found = "; ".join(f"{dropped[cause]:,} {text}" for cause, text in causes.items() if dropped[cause])
    return f"No events are left: {found}. Lower the thresholds, or check the columns."


def _align_test(test: Log, log: Log, kept: sp.csr_array, user_ids: pa.Array, item_ids: pa.Array) -> _GivenTest:
    """Put a test log on the input's users and items. It never adds to them, so it cannot change the training."""
    entries = test.matrix.tocoo()
    user, item = positions(test.user_ids, user_ids)[entries.row], positions(test.item_ids, item_ids)[entries.col]
    new_user = positions(test.user_ids, log.user_ids)[entries.row] < 0
    new_item = positions(test.item_ids, log.item_ids)[entries.col] < 0
    filtered = ((user < 0) & ~new_user) | ((item < 0) & ~new_item)
    known, no_list, missed = (user >= 0) & (item >= 0), new_user & ~filtered, new_item & (user >= 0)
    new = known.copy()
    new[known] = ~_pattern(kept)[user[known], item[known]] if known.any() else False
    fresh = sp.csr_array((entries.data[new], (user[new], item[new])), shape=kept.shape)
    causes = {"filtered": filtered.sum(), "unknown_user": no_list.sum(), "unknown_item": missed.sum()}
    causes = {**test.dropped, **causes, "also_in_input": known.sum() - fresh.nnz}
    if not fresh.nnz:
        found = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        raise InputError(f"--test leaves no event to score ({found}). Give new events of the input's users and items.")
    unreachable = np.bincount(user[missed], minlength=kept.shape[0])
    dropped = {f"test_{cause}": int(count) for cause, count in causes.items()}
    return _GivenTest(fresh, unreachable, len(np.unique(entries.row[no_list])), dropped)
