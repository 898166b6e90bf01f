"""Puts the events of a `--test` file on the input's users and items."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest.spellings import as_known
from dist_iova.preparing.continuing import earlier_parts
from dist_iova.preparing.logs import Log
from dist_iova.store.chunks import from_rows
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.matrix import PARTS, TEST, TRAIN, Matrix


class GivenTest(NamedTuple):
    matrix: sp.csr_array  # the pairs that are not in the input
    with_repeats: sp.csr_array
    unreachable: NDArray[np.int64]
    unknown_users: int
    dropped: dict[str, int]

    def appended_to(self, events: Matrix, time: float) -> Matrix:
        """Returns `events` with one test event at `time` for each pair, repeats included."""
        sizes = np.diff(events.offsets).reshape(-1, PARTS)
        sizes[:, TEST.start] = np.diff(self.with_repeats.indptr)
        places = np.repeat(events.row_offsets[1:], sizes[:, TEST.start])
        ratings = np.nan if self.with_repeats.dtype == bool else self.with_repeats.data
        added = {"indices": self.with_repeats.indices, "ratings": ratings, "weights": 1, "times": time}
        columns = {name: np.insert(old, places, added.get(name, np.inf)) for name, old in events.columns.items()}
        return Matrix.from_lengths(sizes, items=events.items, **columns)


def pattern(matrix: sp.csr_array) -> sp.csr_array:
    return from_rows(np.diff(matrix.indptr), matrix.indices, np.ones(matrix.nnz, bool), matrix.shape[1])


def align_test(test: Log, whole: Log, log: Log, before: Store | None) -> GivenTest:
    """It never adds users or items, so it cannot change the training. `whole` is `log` before its filters."""
    test = replace(
        test, user_ids=as_known(test.user_ids, whole.user_ids), item_ids=as_known(test.item_ids, whole.item_ids)
    )
    entries, kept, user_ids, item_ids = test.matrix.tocoo(), log.matrix, log.user_ids, log.item_ids
    user, item = positions(test.user_ids, user_ids)[entries.row], positions(test.item_ids, item_ids)[entries.col]
    new_user = positions(test.user_ids, whole.user_ids)[entries.row] < 0
    new_item = positions(test.item_ids, whole.item_ids)[entries.col] < 0
    filtered = ((user < 0) & ~new_user) | ((item < 0) & ~new_item)
    known, no_list, missed = (user >= 0) & (item >= 0), new_user & ~filtered, new_item & (user >= 0)
    new = known.copy()
    new[known] = ~pattern(kept)[user[known], item[known]] if known.any() else False
    repeats, counts = known & ~new, {"also_in_input": known.sum() - new.sum()}
    if before:
        trained = new & (earlier_parts(before, test.matrix, test.user_ids, test.item_ids) == TRAIN.start)
        new, counts["trained_on_before"] = new & ~trained, trained.sum()
    causes = {"filtered": filtered.sum(), "unknown_user": no_list.sum(), "unknown_item": missed.sum()}
    causes = {**test.dropped, **causes, **counts}
    if not new.any():
        found = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        raise InputError(f"--test leaves no event to score ({found}). Give new events of the input's users and items.")
    fresh, repeated = (
        sp.csr_array((entries.data[chosen], (user[chosen], item[chosen])), shape=kept.shape)
        for chosen in (new, new | repeats)
    )
    unreachable = np.bincount(user[missed], minlength=kept.shape[0])
    dropped = {f"test_{cause}": int(count) for cause, count in causes.items()}
    return GivenTest(fresh, repeated, unreachable, len(np.unique(entries.row[no_list])), dropped)
