"""Logs → filter → split → store."""

import logging
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from dist_iova.config import Seed
from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.ingest.id_lists import read_item_table
from dist_iova.ingest.spellings import as_known
from dist_iova.preparing.continuing import earlier_parts
from dist_iova.preparing.given_test import GivenTest, align_test, pattern
from dist_iova.preparing.logs import Log, read_log, shrink
from dist_iova.preparing.next_period import LEAST_USERS, UnfitTimesError, choose_periods, parse_window
from dist_iova.preparing.split import MOST_HELD_OUT_USERS, NEW, draw_groups, split, split_by_user, split_like
from dist_iova.storage.files import Address, Location
from dist_iova.store.chunks import from_rows
from dist_iova.store.folder import Store
from dist_iova.store.ids import as_text, positions
from dist_iova.store.k_core import item_counts, k_core
from dist_iova.store.manifest import Periods
from dist_iova.store.matrix import EVERYTHING, TEST, Matrix
from dist_iova.store.periods import divided, unreturned

logger = logging.getLogger(__name__)


class PrepareOptions(LogOptions):
    min_user: NonNegativeInt = 1
    min_item: NonNegativeInt = 1
    split: Literal["auto", "next-period", "per-user", "temporal", "held-out-users", "none"] = "auto"
    window: str | None = None
    held_out_users: PositiveInt | None = None
    seed: Seed = 0


def prepare_store(
    sources: Any,
    out: Location,
    options: PrepareOptions,
    test: Any = None,
    continues: Address | None = None,
    items: Any = None,
    earlier: Any = None,
) -> Store:
    before = None if continues is None else Store.open(continues)
    # Where next-period is implied, a row with no time fares as it did under `auto` on an earlier night.
    asked, options = options.split, _settled(options, test is not None, before)
    timed = True if options.split == "temporal" or asked == "next-period" else None
    whole = read_log(sources, ColumnChooser(options, earlier or {}, timed=timed), ranked=options.split == "temporal")
    periods = _periods(whole, options, test is not None, before)
    kind = "next-period" if periods else "per-user" if options.split == "auto" else options.split
    log, (dropped_ids, dropped_rows) = _filtered(whole, options, bool(periods))
    all_items = whole.item_ids
    notes: dict[str, Any] = {"split": kind, "unknown_test_users": 0}
    given = None
    if test is not None:
        untimed = ColumnChooser(options.model_copy(update={"time": None}), log.layout, timed=False)
        given = align_test(read_log(test, untimed), whole, log, before)
        log = replace(log, dropped=log.dropped | given.dropped)
        notes["unknown_test_users"] = given.unknown_users
    del whole
    parts = None
    if before:
        parts = earlier_parts(before, log.matrix, log.user_ids, log.item_ids)
        if given:  # only its file brings test events
            parts[parts == TEST.start] = NEW
        new = int(np.count_nonzero(parts == NEW))
        notes["continues"] = {"hash": before.hash, "known_events": len(parts) - new, "new_events": new}

    recorded = None
    if periods and log.events:
        recorded = divided(log.events, periods.ends)
        recorded = given.appended_to(recorded, periods.test) if given else recorded
        matrix, notes["periods"] = Matrix.of_events(unreturned(recorded, periods.ends)), periods
    elif kind == "held-out-users":
        log, matrix = _split_by_user(log, options)
    else:
        held, seed = given.matrix if given else None, options.seed
        matrix = split(
            log.matrix, kind != "none", seed, held, times=log.ranks, earlier=parts, weights=log.weights, in_place=True
        )
    if not periods:
        matrix = _with_events(matrix, log, given)
    notes |= {"dropped": log.dropped} | ({"reading": meaning} if (meaning := options.meaning()) else {})
    return Store.write(
        out,
        matrix,
        log.user_ids,
        log.item_ids,
        notes,
        log.layout,
        given.unreachable if given else None,
        dated=log.dated,
        recorded=recorded,
        disliked=log.disliked,
        dropped_users=(dropped_ids, dropped_rows.renumbered(positions(all_items, log.item_ids), len(log.item_ids))),
        item_table=None if items is None else _item_table(items, log),
    )


def _settled(options: PrepareOptions, tested: bool, before: Store | None) -> PrepareOptions:
    """The options, checked, with an `auto` split decided where the others or the earlier store decide it."""
    kind, window = options.split, options.window
    if window is not None:
        parse_window(window)
        kind = "next-period" if kind == "auto" else kind
        if kind != "next-period":
            raise InputError(f"--window is given, but --split is {kind}. Leave one of them out.")
    if before:
        kind = before.summary.split if kind == "auto" else kind  # type: ignore[assignment]
        window = window or (before.summary.periods.window if before.summary.periods else None)
    by_user = kind == "held-out-users"
    if by_user and tested:
        raise InputError("--test gives test events, but --split held-out-users draws test users. Give one of them.")
    if options.held_out_users and not by_user:
        raise InputError(f"--held-out-users is given, but --split is {kind}. Add --split held-out-users.")
    if before and (by_user or before.summary.split == "held-out-users"):
        raise InputError(
            f"--continues keeps the parts of events, and held-out-users divides users ({before.path} is split "
            f"{before.summary.split}, and --split is {options.split}). Use per-user or temporal for both stores, "
            "or next-period."
        )
    if before:
        before.verified()
    return options.model_copy(update={"split": kind, "window": window})


def _periods(log: Log, options: PrepareOptions, tested: bool, before: Store | None) -> Periods | None:
    """The cuts, if the split is to be next-period. No filter has been applied, for it would look past them."""
    if options.split not in ("auto", "next-period") or not log.matrix.nnz:
        return None
    if log.events is None:
        if options.split == "auto":
            return None
        raise InputError("The log has no times, so it cannot be split next-period. Give --time, or --split per-user.")
    rules = Periods(
        validation=0, test=0, end=0, window=options.window, min_user=options.min_user, min_item=options.min_item
    )
    earlier = before.summary.periods if before else None
    try:
        return choose_periods(
            log.events,
            rules,
            dated=log.dated,
            tested=tested,
            least_users=LEAST_USERS if options.split == "auto" else 1,
            not_before=earlier.validation if earlier else -np.inf,  # what was trained on stays in training
        )
    except UnfitTimesError as error:
        if options.split != "auto":
            fix = "Give another --window, or --split per-user" + (", or leave out --continues" if earlier else "")
            raise InputError(f"The log cannot be split next-period: {error}. {fix}.") from None
        logger.warning("The split is per-user, and not by time, because %s.", error)
        return None


def _filtered(whole: Log, options: PrepareOptions, by_period: bool) -> tuple[Log, tuple[pa.Array, Matrix]]:
    """Returns the k-core, and the users who fall outside it."""
    pairs, counted = whole.matrix.nnz, whole.matrix
    if by_period and whole.events and whole.events.returned is not None:
        # What was sent back in the end still counts at an earlier cut.
        ever = Matrix.of_events(whole.events)
        counted = from_rows(ever.lengths(EVERYTHING), ever.indices, np.ones(len(ever.indices), bool), ever.items)
    users, items = k_core(counted, options.min_user, options.min_item)
    outside = _rows_of(whole, np.flatnonzero(~users))
    log = shrink(whole, users, items)
    log = replace(log, dropped=log.dropped | {"below_min_user_or_item": pairs - log.matrix.nnz})
    if not log.matrix.nnz:
        raise InputError(_nothing_left(log.dropped, options))
    # To train on, ratings that are all alike say no more than the events do.
    values = log.matrix.data
    if values.dtype != bool and not np.fmin.reduce(values) < np.fmax.reduce(values):
        log = replace(log, matrix=pattern(log.matrix), events=log.events and replace(log.events, ratings=None))
    return log, outside


def _rows_of(log: Log, users: NDArray[np.int64]) -> tuple[pa.Array, Matrix]:
    """Returns these users' ids, and a copy of all their items, liked or not."""
    rows = pattern(log.matrix[users])
    if log.disliked:
        disliked = log.disliked.take(users)
        rows += from_rows(
            disliked.lengths(EVERYTHING), disliked.indices, np.ones(len(disliked.indices), bool), disliked.items
        )
    return log.user_ids.take(users), Matrix.from_lengths(np.diff(rows.indptr)[:, None], rows.indices, rows.shape[1])


def _split_by_user(log: Log, options: PrepareOptions) -> tuple[Log, Matrix]:
    users, pairs = len(log.user_ids), log.matrix.nnz
    count = options.held_out_users or min(max(users // 10, 1), MOST_HELD_OUT_USERS)
    if 2 * count >= users:
        raise InputError(
            f"Holding out 2 × {count:,} of {users:,} users leaves none to train on. Lower --held-out-users."
        )
    groups, trained = draw_groups(users, count, options.seed)
    log = shrink(log, np.ones(users, bool), item_counts(log.matrix, trained) > 0)
    log = replace(log, dropped=log.dropped | {"item_of_no_training_user": pairs - log.matrix.nnz})
    return log, split_by_user(log.matrix, groups, trained, options.seed, log.weights)


def _with_events(matrix: Matrix, log: Log, given: GivenTest | None) -> Matrix:
    """Each event goes to the part of its pair."""
    if (events := log.unreturned_events) is None:
        return matrix
    assert events.times is not None
    after, events = events.times.max() + 1, split_like(events, matrix)
    return replace(
        matrix, events=replace(given.appended_to(events, after) if given else events, trained=matrix.trained)
    )


def _item_table(source: Any, log: Log) -> pa.Table:
    """A row for each of the log's items, which is empty if the table lacks it."""
    table = read_item_table(source, column_name=log.layout["item"]["name"])
    rows = positions(log.item_ids, as_known(table["item"].combine_chunks(), log.item_ids))
    if rows.max() < 0:
        raise InputError(
            f"--items has none of the log's items, such as {log.item_ids[0].as_py()!r}. "
            "Give a table whose item column has the log's ids."
        )
    if missing := int((rows < 0).sum()):
        logger.warning("--items has no row for %s of the log's %s items.", f"{missing:,}", f"{len(rows):,}")
    return table.take(pa.array(rows, mask=rows < 0)).set_column(0, "item", as_text(log.item_ids))


def _nothing_left(dropped: dict[str, int], options: PrepareOptions) -> str:
    causes = {
        "no_id": "have no user or no item",
        "no_rating": "have no rating",
        "below_min_rating": f"are below --min-rating {options.min_rating}",
        "no_time": "have no time",
        "zero_weight": "have a weight of 0",
        "negative": "are returns or dislikes",
        "returned": "were sent back",
        "below_min_user_or_item": f"fall to --min-user {options.min_user} and --min-item {options.min_item}",
    }
    found = "; ".join(f"{dropped[cause]:,} {text}" for cause, text in causes.items() if dropped.get(cause))
    return f"No events are left: {found}. Lower the thresholds, or check the columns."
