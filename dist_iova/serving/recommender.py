"""A loaded run, which serves histories with nothing but its own folder, and its users by id with its store."""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numba
import numpy as np
import pyarrow as pa
import torch

from dist_iova.errors import InputError
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.filters import Filters
from dist_iova.serving.histories import Histories, require_serves_cold_users, store_to_serve, union
from dist_iova.serving.id_index import IdIndex, id_array, is_collection
from dist_iova.serving.item_table import ItemTable
from dist_iova.serving.lists import Lists, Popular, check_k, make_lists, warn_of_cold_users
from dist_iova.serving.similar import Similar
from dist_iova.serving.vectors import item_side
from dist_iova.storage.files import Address
from dist_iova.store.folder import Store

_ONE_AT_A_TIME = threading.Lock()


class Recommender:
    """Threads may share it. `filters` hold for every call."""

    def __init__(
        self,
        run: RunFolder,
        device: torch.device,
        data: Address | None = None,
        allow: Any = None,
        deny: Any = None,
        where: Any = None,
    ) -> None:
        self.run, self._data, self._group = run, data, Group(device)
        self.items = IdIndex.of_run(run, "item", run.served.item_ids)
        self.filters = Filters()
        self.filters = self.narrowed(allow, deny, where)
        self.model, self._popular = run.served.load_model(self._group), Popular(run.served)

    def recommend(
        self,
        histories: Any = None,
        k: int = 10,
        *,
        users: Any = None,
        allow: Any = None,
        deny: Any = None,
        exclude: Any = None,
        where: Any = None,
        per: str | None = None,
        titles: bool = False,
        explain: bool = False,
        repeats: bool = False,
    ) -> pa.Table:
        """Returns the k best items for each history or user, as a table of `user, item, rank, score, popular`.

        `histories` maps users to their item ids, or is a list of such lists (the users are then 0, 1, ...), or is a
        log as `prepare` takes it. `users` are ids to look up in the store instead. Items that the run does not know are
        passed over, and a user left with none gets popular items. Only items of `allow` and none of `deny` are listed,
        no pair of user and item in `exclude`, and a user's own items only with `repeats`. `where`, `per`, `titles` and
        `explain` are as in `dist_iova.recommend`.
        """
        check_k(k)
        if (histories is None) == (users is None):
            raise InputError("Give either histories, such as {'ann': ['item-1', 'item-2']}, or users, such as ['ann'].")
        asked = self.read(histories) if users is None else self.look_up(users)
        if not len(asked.ids):
            raise InputError("No history or user was given. Give at least one.")
        filters = self.narrowed(allow, deny, where, per)._replace(repeats=repeats)
        if exclude is not None:
            filters = filters.excluding(self.run, self.items, exclude, asked.ids)
        found, counts = self.rank(asked, k, filters, explain)
        warn_of_cold_users(counts, self.run)
        details = self.details(per, titles)
        return pa.concat_tables(lists.table(asked.ids, self.items.ids, details) for lists in found)

    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        *,
        users: bool = False,
        allow: Any = None,
        deny: Any = None,
        where: Any = None,
        titles: bool = False,
    ) -> pa.Table:
        """Returns the k items most like each of `ids`, or like every item, as a table of `item, similar, rank, score`.

        The filters and `titles` are as in `recommend`. With `users`, it does the same for the store's users.
        """
        check_k(k)
        among, filters, details = self.neighbours(users, allow, deny, where, titles)
        with self._turn():
            return pa.concat_tables(among.tables(among.choose(ids).indices, k, among.index.ids, filters, details))

    def read(self, histories: Any) -> Histories:
        """Loads histories that are given as `recommend` takes them."""
        require_serves_cold_users(self.run)
        if isinstance(histories, list | tuple):
            histories = dict(enumerate(histories))
        if isinstance(histories, Mapping):
            return Histories.of_lists(self.items, histories)
        return Histories.of_log(self.run.served, histories)

    def look_up(self, users: Any) -> Histories:
        """Loads these users' histories from the store. An unknown user's is empty, but hides what a filter dropped."""
        if not is_collection(users):
            raise InputError(f"users is a {type(users).__name__}. Give a list of ids.")
        users = list(users)
        places = np.array(self._users.places(users), np.int64)
        found = self._stored.take(places, id_array(users))
        if places.min(initial=0) >= 0 or self._dropped is None:
            return found
        index, rows = self._dropped
        dropped = rows.take(np.where(places < 0, index.places(users), -1), found.ids)
        return replace(found, disliked=union(found.disliked, dropped.matrix))

    def rank(
        self, histories: Histories, k: int, filters: Filters, explain: bool = False
    ) -> tuple[list[Lists], Counter[str]]:
        """Returns the histories' lists, a block of users at a time, and counts of what was done."""
        counts = Counter[str]()
        with self._turn():
            found = make_lists(self.model, self._popular, histories, filters, k, self._group, counts, explain)
            return list(found), counts

    def narrowed(self, allow: Any, deny: Any, where: Any, per: str | None = None) -> Filters:
        """Returns the loaded filters with those of one call."""
        return self.filters.narrowed(self.items, allow, deny).by_columns(lambda: self.item_table, where, per)

    def details(self, per: str | None, titles: bool) -> dict[str, pa.Array]:
        return self.item_table.shown(per, titles) if titles or per is not None else {}

    def neighbours(
        self, users: bool, allow: Any, deny: Any, where: Any, titles: bool
    ) -> tuple[Similar, Filters, dict[str, pa.Array]]:
        """Returns the search among the users or the items, with its filters and the columns that it gains."""
        if not users:
            return self._similar_items, self.narrowed(allow, deny, where), self.details(None, titles)
        if where or titles:
            raise InputError("Similar users were asked for, but `where` and `titles` are about items. Leave them out.")
        return self._similar_users, Filters().narrowed(self._users, allow, deny), {}

    def _turn(self) -> AbstractContextManager[Any]:
        """Readies this thread to rank, and returns a lock if it cannot rank beside others."""
        if self._group.device.type != "cpu":
            return _ONE_AT_A_TIME  # a GPU's rounding mode is one flag for the whole process
        # Numba's limit is set for each thread. A new one would take every core, whatever torch was told.
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        return _ONE_AT_A_TIME if numba.threading_layer() == "workqueue" else nullcontext()  # that pool takes one caller

    @cached_property
    def item_table(self) -> ItemTable:
        return ItemTable.of(self.run, self._store)

    @cached_property
    def _store(self) -> Store:
        return store_to_serve(self.run, self._data)

    @cached_property
    def _stored(self) -> Histories:
        return Histories.of_store(self.run.served, self._store)

    @cached_property
    def _dropped(self) -> tuple[IdIndex, Histories] | None:
        if self._store.dropped_users is None:
            return None
        ids, rows = self._store.dropped_users
        return IdIndex(ids, "user"), Histories(ids, rows, self._stored.items, run_items=self._stored.run_items)

    @cached_property
    def _users(self) -> IdIndex:
        return IdIndex.of_run(self.run, "user", self._stored.ids)

    @cached_property
    def _similar_items(self) -> Similar:
        return Similar.items(self.model, self.items)

    @cached_property
    def _similar_users(self) -> Similar:
        item_side(self.model)  # refused before the store is read
        with self._turn():
            return Similar.users(self.model, self._stored, self._users)
