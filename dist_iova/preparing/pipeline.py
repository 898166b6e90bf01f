"""Logs → filter → split → store."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from dist_iova.config import Seed
from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Layout, LogOptions
from dist_iova.ingest.logs import Log, read_log
from dist_iova.preparing.continuing import earlier_parts
from dist_iova.preparing.k_core import item_counts, k_core, shrink
from dist_iova.preparing.split import MOST_HELD_OUT_USERS, NEW, draw_groups, split, split_by_user
from dist_iova.storage.files import Address, Location, require_vacant
from dist_iova.store.chunks import from_rows
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.matrix import TEST, TRAIN


class PrepareOptions(LogOptions):
    min_user: NonNegativeInt = 1
    min_item: NonNegativeInt = 1
    split: Literal["per-user", "temporal", "held-out-users", "none"] = "per-user"
    held_out_users: PositiveInt | None = None
    seed: Seed = 0


class _GivenTest(NamedTuple):
    matrix: sp.csr_array
    unreachable: NDArray[np.int64]
    unknown_users: int
    dropped: dict[str, int]


def prepare_store(
    sources: Any,
    out: Location,
    options: PrepareOptions,
    test: Any = None,
    earlier: Layout | None = None,
    continues: Address | None = None,
) -> Store:
    require_vacant(out, folder=True)
    before = None if continues is None else Store.open(continues)
    _check(options, test is not None, before)
    whole = read_log(sources, ColumnChooser(options, earlier or {}, timed=options.split == "temporal"))
    events = whole.matrix.nnz
    log = shrink(whole, *k_core(whole.matrix, options.min_user, options.min_item))
    dropped = {**log.dropped, "below_min_user_or_item": events - log.matrix.nnz}
    if not log.matrix.nnz:
        raise InputError(_nothing_left(dropped, options))
    # To train on, ratings that are all alike say no more than the events do. In a history they still mean something.
    values = log.matrix.data
    if earlier is None and values.dtype != bool and not np.fmin.reduce(values) < np.fmax.reduce(values):
        log = replace(log, matrix=_pattern(log.matrix))
    given = None
    if test is not None:
        untimed = ColumnChooser(options.model_copy(update={"time": None}), log.layout)
        given = _align_test(read_log(test, untimed), whole, log, before)
        dropped |= given.dropped
    notes = {"split": options.split, "unknown_test_users": given.unknown_users if given else 0, "dropped": dropped}

    if options.split == "held-out-users":
        users, events = len(log.user_ids), log.matrix.nnz
        groups, trained = draw_groups(users, _held_out_count(options, users), options.seed)
        log = shrink(log, np.ones(users, bool), item_counts(log.matrix, trained) > 0)
        dropped["item_of_no_training_user"] = events - log.matrix.nnz
        matrix = split_by_user(log.matrix, groups, trained, options.seed)
    else:
        parts = None
        if before:
            parts = earlier_parts(before, log.matrix, log.user_ids, log.item_ids)
            if given:  # only its file brings test events
                parts[parts == TEST.start] = NEW
            new = int(np.count_nonzero(parts == NEW))
            notes["continues"] = {"hash": before.hash, "known_events": len(parts) - new, "new_events": new}
        held = given.matrix if given else None
        hold_out = options.split != "none"
        matrix = split(log.matrix, hold_out, options.seed, held, times=log.times, earlier=parts, in_place=True)
    return Store.write(out, matrix, log.user_ids, log.item_ids, notes, log.layout, given.unreachable if given else None)


def _check(options: PrepareOptions, tested: bool, before: Store | None) -> None:
    by_user = options.split == "held-out-users"
    if by_user and tested:
        raise InputError("--test gives test events, but --split held-out-users draws test users. Give one of them.")
    if options.held_out_users and not by_user:
        raise InputError(f"--held-out-users is given, but --split is {options.split}. Add --split held-out-users.")
    if before and (by_user or before.summary.split == "held-out-users"):
        raise InputError(
            f"--continues keeps the parts of events, and held-out-users divides users ({before.path} is split "
            f"{before.summary.split}, and --split is {options.split}). Use per-user or temporal for both stores."
        )
    if before:
        before.verified()


def _pattern(matrix: sp.csr_array) -> sp.csr_array:
    return from_rows(np.diff(matrix.indptr), matrix.indices, np.ones(matrix.nnz, bool), matrix.shape[1])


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
        "no_time": "have no time",
        "below_min_user_or_item": f"fall to --min-user {options.min_user} and --min-item {options.min_item}",
    }
    found = "; ".join(f"{dropped[cause]:,} {text}" for cause, text in causes.items() if dropped.get(cause))
    return f"No events are left: {found}. Lower the thresholds, or check the columns."


def _align_test(test: Log, whole: Log, log: Log, before: Store | None) -> _GivenTest:
    """Put a test log on the input's users and items. It never adds to them, so it cannot change the training."""
    entries, kept, user_ids, item_ids = test.matrix.tocoo(), log.matrix, log.user_ids, log.item_ids
    user, item = positions(test.user_ids, user_ids)[entries.row], positions(test.item_ids, item_ids)[entries.col]
    new_user = positions(test.user_ids, whole.user_ids)[entries.row] < 0
    new_item = positions(test.item_ids, whole.item_ids)[entries.col] < 0
    filtered = ((user < 0) & ~new_user) | ((item < 0) & ~new_item)
    known, no_list, missed = (user >= 0) & (item >= 0), new_user & ~filtered, new_item & (user >= 0)
    new = known.copy()
    new[known] = ~_pattern(kept)[user[known], item[known]] if known.any() else False
    repeated = {"also_in_input": known.sum() - new.sum()}
    if before:
        trained = new & (earlier_parts(before, test.matrix, test.user_ids, test.item_ids) == TRAIN.start)
        new, repeated["trained_on_before"] = new & ~trained, trained.sum()
    fresh = sp.csr_array((entries.data[new], (user[new], item[new])), shape=kept.shape)
    causes = {"filtered": filtered.sum(), "unknown_user": no_list.sum(), "unknown_item": missed.sum()}
    causes = {**test.dropped, **causes, **repeated}
    if not fresh.nnz:
        found = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        raise InputError(f"--test leaves no event to score ({found}). Give new events of the input's users and items.")
    unreachable = np.bincount(user[missed], minlength=kept.shape[0])
    dropped = {f"test_{cause}": int(count) for cause, count in causes.items()}
    return _GivenTest(fresh, unreachable, len(np.unique(entries.row[no_list])), dropped)
