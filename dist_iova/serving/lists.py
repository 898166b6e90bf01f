"""Lists for any number of users, streamed from any number of workers into one file."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import least_capacity
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.filters import Filters
from dist_iova.serving.histories import Histories, union
from dist_iova.serving.output import as_table, details_for, spelt_for, with_progress, write_tables
from dist_iova.serving.reasons import REASONS, require_explains, strongest_items
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import TRAIN, Matrix, Parts
from dist_iova.store.rows import COLD_USER, Rows
from dist_iova.training.planning.memory import LAYOUTS, Planner

log = logging.getLogger(__name__)

type Items = NDArray[np.int64]
type Scores = NDArray[np.float32]
_UNFILTERED, _NOTHING = Filters(), Parts(0, 0)


def check_k(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k!r}. Give a whole number, 1 or more.")


def check_layout(layout: str) -> None:
    if layout not in ("auto", *LAYOUTS):
        raise InputError(f"--layout is {layout!r}. Give auto, users or items.")


def load_for_ranking(run: RunFolder, layout: str, group: Group) -> Model:
    """Loads this worker's part of the model.

    `users` exchanges nothing, so `auto` takes it unless the weights would fill half of a worker.
    """
    name = run.config.model.name
    if layout == "items" and not models.find(name).fused:
        raise InputError(f"--layout is 'items', but the model {name} holds the whole catalogue. Use users.")
    if layout == "auto" and group.size > 1:
        planner = Planner(models.configure(run.settings), run.data.summary)
        large = planner.can_slice and planner.weight_bytes("users", 1) > least_capacity(group) / 2
        layout = "items" if large else "users"
    return run.load_model(group.owners(layout))


class Popular:
    """Ranks the items by how many users the run's weights saw with each."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._counts = run, run.popularity

    @cached_property
    def _by_count(self) -> tuple[Items, NDArray[np.int64]] | None:
        counts = self._counts
        if counts is None:
            try:
                counts = self._run.training_store().matrix.training_counts()
            except InputError:  # a run of release 0.1 whose store is gone
                return None
        return np.argsort(-counts, kind="stable"), counts

    def lists(self, users: Users, k: int, filters: Filters, hidden: Matrix | None) -> tuple[Items, Scores] | None:
        """Returns each user's k most popular items and their counts, or None if the run has no counts."""
        if self._by_count is None:
            return None
        order = self._by_count[0]
        own = [] if hidden is None else [hidden.indices[start:stop] for start, stop in hidden.bounds(users)[:, :2]]
        needed = k + max(map(len, own), default=0)
        best = (order if filters.denied is None else order[~filters.denied[order]])[:needed]
        items = np.tile(best[:k], (len(users), 1))
        for row in np.flatnonzero(list(map(len, own))):
            left = best[~np.isin(best, own[row])][:k]
            items[row] = np.pad(left, (0, k - len(left)), constant_values=-1)
        return items, self.scores(items)

    def scores(self, items: Items) -> Scores:
        assert self._by_count is not None
        return self._by_count[1][items].astype(np.float32)


class Lists(NamedTuple):
    """Some users' best items. A list that is short is filled out with -1."""

    users: Users
    items: Items
    scores: Scores
    popular: NDArray[np.bool_]
    ranks: NDArray[np.int32] | None = None  # where a row holds a list for each group, one after another
    reasons: Items | None = None  # indices into REASONS
    because: Items | None = None  # users × places × the history items that did most, filled out with -1

    def table(self, user_ids: pa.Array, item_ids: pa.Array, details: Mapping[str, pa.Array]) -> pa.Table:
        named = {"user": (user_ids, self.users), "item": (item_ids, self.items)}
        if self.reasons is not None and self.because is not None:
            named["reason"] = pa.array(REASONS), self.reasons
            for number, items in enumerate(np.moveaxis(self.because, 2, 0), 1):
                named[f"because_{number}"] = item_ids, items
                named |= {f"because_{number}_title": (details["title"], items)} if "title" in details else {}
        return as_table(named, self.scores, details, self.ranks, popular=self.popular)

    def explained(self, model: Model, history: Rows, trending: NDArray[np.bool_] | bool) -> "Lists":
        """Adds the reasons. `trending` marks the items that would stand as high in a list of popular items."""
        found = strongest_items(model, history, torch.from_numpy(self.items).to(model.catalogue.device))
        because, repeats = (tensor.cpu().numpy() for tensor in found)
        reasons = np.full_like(self.items, REASONS.index("history"))
        reasons[trending | (because[..., 0] < 0)] = REASONS.index("trend" if model.catalogue.period else "popular")
        reasons[repeats] = REASONS.index("repeat")
        because[reasons != REASONS.index("history")] = -1
        return self._replace(reasons=reasons, because=because)

    def gathered(self, group: Group, rows: int) -> "Lists":
        """Returns, on the leader, every worker's lists, of which each has at most `rows`."""
        if group.size == 1:
            return self
        tensors = {name: torch.from_numpy(array) for name, array in self._asdict().items() if array is not None}
        arrays = {name: group.gather(mine.to(group.device), rows).cpu().numpy() for name, mine in tensors.items()}
        return self._replace(**{name: array[arrays["users"] >= 0] for name, array in arrays.items()})

    def grouped(self, filters: Filters, k: int) -> "Lists":
        """If the filters have groups, returns the first k items of each, from rankings of the whole catalogue."""
        if (groups := filters.groups) is None or filters.denied is None:
            return self
        k = min(int(k), len(groups))
        width = np.bincount(groups[~filters.denied]).clip(max=k).sum()
        keys = groups.astype(np.min_scalar_type(groups.max()))[self.items]  # narrow keys are sorted by radix
        order = np.argsort(keys, axis=1, kind="stable")
        keys, items, scores = (np.take_along_axis(array, order, 1) for array in (keys, self.items, self.scores))
        places, starts = np.arange(keys.shape[1], dtype=np.int32), np.diff(keys, prepend=keys[:, :1]) != 0
        ranks = places + 1 - np.maximum.accumulate(starts * places, axis=1)
        row, place = np.nonzero((ranks <= k) & (items >= 0))
        column = np.arange(len(row)) - np.searchsorted(row, row)

        def packed(array: NDArray[Any]) -> NDArray[Any]:
            short = np.full((len(array), width), -1, array.dtype)
            short[row, column] = array[row, place]
            return short

        return self._replace(items=packed(items), scores=packed(scores), ranks=packed(ranks))


def make_lists(
    model: Model,
    popular: Popular,
    histories: Histories,
    filters: Filters,
    k: int,
    group: Group,
    counts: Counter[str],
    explain: bool,
) -> Iterator[Lists]:
    """Yields, on the leader, the users' lists in order, and adds to `counts`. Every worker must iterate to the end."""
    if explain:
        require_explains(model)
    device, owners = group.device, model.catalogue.owners
    denied = None if filters.denied is None else torch.from_numpy(filters.denied).to(device)
    allowed = model.catalogue.items - (0 if filters.denied is None else int(np.count_nonzero(filters.denied)))
    depth = min(int(k), allowed) if filters.groups is None else allowed
    height = block_size(device, depth)
    for first, chunk in histories.chunks(height):
        hidden, users = filters.hidden(chunk), np.arange(len(chunk.ids))
        cold = chunk.matrix.lengths(TRAIN) == 0
        if not model.serves_cold_users and chunk.run_users is not None:
            cold |= chunk.run_users == COLD_USER
        counts.update(
            users=len(users),
            unknown_item_events=chunk.unknown_events,
            users_with_no_known_item=int(cold.sum()),
            popular_lists=0,
        )
        excluded = union(hidden, None if filters.repeats else chunk.matrix)
        batches = group.replicas(owners).deal(users, height)
        blocks = BatchLoader(excluded or chunk.matrix, device).blocks(batches)
        for history, block in zip(chunk.batches(model, batches), blocks, strict=True):
            constraints = Constraints(block.rows(TRAIN if excluded else _NOTHING), denied, not filters.repeats)
            ranking = model.rank(history, constraints, depth)
            user, items, scores = (each.cpu().numpy() for each in (block.users[owners.share(history.size)], *ranking))
            filters.require_obeyed(model, items)
            marked = cold[user]
            if marked.any() and (found := popular.lists(user[marked], depth, filters, hidden)):
                items[marked], scores[marked] = found
            else:
                marked[:] = False
            lists = Lists(first + user, items, scores, marked).grouped(filters, k)
            if explain:
                usual = popular.lists(user, depth, filters, excluded)
                bar = usual and Lists(user, *usual, marked).grouped(filters, k).scores
                lists = lists.explained(model, history, False if bar is None else popular.scores(lists.items) >= bar)
            lists = lists.gathered(group, -(-height // owners.size))
            if group.is_leader:
                counts["popular_lists"] += int(lists.popular.sum())
                yield lists


def write_lists(
    run: RunFolder,
    model: Model,
    store: Store,
    out: Location,
    k: int,
    group: Group,
    filters: Filters = _UNFILTERED,
    overwrite: bool = True,
    details: Mapping[str, pa.Array] | None = None,
    explain: bool = False,
) -> dict[str, int]:
    """Writes the lists of a store's users, and returns counts. `run` is the one whose weights `model` holds."""
    histories, counts = Histories.of_store(run, store), Counter[str]()
    (user_ids, item_ids), escaped = spelt_for(out, histories.ids, run.item_ids)
    found = make_lists(model, Popular(run), histories, filters, k, group, counts, explain)
    if group.is_leader:
        shown = details_for(out, details)
        with with_progress(found, lambda lists: len(lists.users) / len(user_ids)) as found:
            rows = write_tables(out, (lists.table(user_ids, item_ids, shown) for lists in found), overwrite)
    else:
        rows = len(list(found))
    unknown = {"unknown_allowed_ids": filters.unknown_allowed, "unknown_denied_ids": filters.unknown_denied}
    unknown["unknown_excluded_ids"] = filters.unknown_excluded
    return group.run_on_leader(lambda: {**counts, **unknown, "escaped_ids": escaped, "rows": rows})


def warn_of_cold_users(counts: Mapping[str, int], run: RunFolder) -> None:
    if cold := counts["users_with_no_known_item"]:
        served = "popular items" if counts["popular_lists"] else "the list of an empty history (it has no item counts)"
        message = "%d of %d users have no item that the run knows, and get %s. It knows items such as %r."
        log.warning(message, cold, counts["users"], served, run.served.item_ids[0].as_py())
