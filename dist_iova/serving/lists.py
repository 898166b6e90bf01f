"""Lists for any number of users, streamed from any number of workers into one file."""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size, ranked_blocks
from dist_iova.models.base import Model
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import least_capacity
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.filters import Filters
from dist_iova.serving.histories import Audience, Chunk
from dist_iova.serving.output import as_table, spelt_for, write_tables
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.store.matrix import EVERYTHING
from dist_iova.training.planning.memory import LAYOUTS, Planner

log = logging.getLogger(__name__)

Counts = NDArray[np.int64]
_UNFILTERED = Filters()


def check_k(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k!r}. Give a whole number, 1 or more.")


def check_layout(layout: str) -> None:
    if layout not in ("auto", *LAYOUTS):
        raise InputError(f"--layout is {layout!r}. Give auto, users or items.")


def load_for_ranking(run: RunFolder, layout: str, group: Group) -> Model:
    """`users` exchanges nothing, so `auto` takes it unless the weights would fill half of a worker."""
    name = run.config.model.name
    if layout == "items" and not models.find(name).fused:
        raise InputError(f"--layout is 'items', but the model {name} holds the whole catalogue. Use users.")
    if layout == "auto" and group.size > 1 and models.find(name).fused:
        weights = Planner(models.configure(run.settings), run.data.summary).weight_bytes("users", 1)
        layout = "users" if weights <= least_capacity(group) / 2 else "items"
    return run.load_model(group.owners(layout))


class Popular:
    """The items by how many users the served weights saw with each."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._counts = run, run.served.item_counts

    @cached_property
    def _by_count(self) -> tuple[NDArray[np.int64], Counts] | None:
        counts = self._counts
        if counts is None:
            try:
                counts = self._run.training_store().matrix.training_counts()
            except InputError:  # a run of release 0.1 whose store is gone
                return None
        return np.argsort(-counts, kind="stable"), counts

    def best(self, k: int, filters: Filters) -> tuple[NDArray[np.int64], Counts] | None:
        """The first k that the filters leave, and their counts."""
        if self._by_count is None:
            return None
        order, counts = self._by_count
        items = (order if filters.hidden is None else order[~filters.hidden[order]])[:k]
        return items, counts[items]


@dataclass
class Lists:
    """Iterates, on the leader, over tables of the users' lists in order.

    Every worker must iterate to the end.
    """

    model: Model
    audience: Audience
    item_ids: pa.Array
    k: int
    filters: Filters
    popular: Popular
    group: Group
    counts: Counter[str] = field(default_factory=Counter)

    def __iter__(self) -> Iterator[pa.Table]:
        hidden = self.filters.hidden
        k = min(int(self.k), len(self.item_ids) - (0 if hidden is None else int(hidden.sum())))
        for chunk in self.audience.chunks(self.model, k):
            yield from self._of_chunk(chunk, k)

    def _of_chunk(self, chunk: Chunk, k: int) -> Iterator[pa.Table]:
        model, group, filters, (loader, users, ids, unknown_events) = self.model, self.group, self.filters, chunk
        cold = users[np.ptp(loader.matrix.bounds(users), axis=1) == 0]
        popular = group.run_on_leader(lambda: self.popular.best(k, filters)) if len(cold) else None
        self.counts.update(
            users=len(users),
            unknown_item_events=unknown_events,
            users_with_no_known_item=len(cold),
            popular_lists=len(cold) if popular else 0,
        )
        denied = None if filters.hidden is None else torch.from_numpy(filters.hidden).to(group.device)
        longest = -(-block_size(group.device, k) // model.catalogue.owners.size)
        blocks = ranked_blocks(
            model, loader, users, EVERYTHING, filters.seen, k, group, cold_users=self.audience.cold_users, denied=denied
        )
        for block, ranking in blocks:
            gathered = [group.gather(tensor, longest) for tensor in (block.users, *ranking)]
            if not group.is_leader:
                continue
            user, items, scores = (tensor.cpu().numpy() for tensor in gathered)
            filters.require_kept(model, items)
            marked = np.zeros(len(user), bool)
            if popular:
                marked = np.isin(user, cold)
                items[marked], scores[marked] = popular
            yield as_table({"user": (ids, user), "item": (self.item_ids, items)}, scores, popular=marked)


def write_lists(
    run: RunFolder, model: Model, store: Store, out: Location, k: int, group: Group, filters: Filters = _UNFILTERED
) -> dict[str, int]:
    audience = Audience.of(run, store)
    (user_ids, item_ids), escaped = spelt_for(out, audience.ids, run.item_ids)
    lists, rows = Lists(model, replace(audience, ids=user_ids), item_ids, k, filters, Popular(run), group), 0
    if group.is_leader:
        rows = write_tables(out, lists)
    else:
        deque(lists, maxlen=0)
    unknown = {"unknown_allowed_ids": filters.unknown_allowed, "unknown_denied_ids": filters.unknown_denied}
    return {**lists.counts, **unknown, "escaped_ids": escaped, "rows": rows}


def warn_of_cold_users(counts: Mapping[str, int], run: RunFolder) -> None:
    if cold := counts["users_with_no_known_item"]:
        served = "popular items" if counts["popular_lists"] else "the list of an empty history (it has no item counts)"
        message = "%d of %d users have no item that the run knows, and get %s. It knows items such as %r."
        log.warning(message, cold, counts["users"], served, run.item_ids[0].as_py())
