"""A loaded run, which serves histories with nothing but its own folder."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, LogOptions
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.filters import Filters
from dist_iova.serving.histories import Audience, require_serves_cold_users
from dist_iova.serving.id_lists import IdIndex, is_collection, spelt
from dist_iova.serving.lists import Lists, Popular, check_k, warn_of_cold_users
from dist_iova.serving.similar import Similar
from dist_iova.store.ids import positions
from dist_iova.store.matrix import Matrix


class Recommender:
    def __init__(self, run: RunFolder, device: torch.device) -> None:
        self.run, self._group = run, Group(device)
        self.model = run.served.load_model(self._group)
        self._items, self._popular = IdIndex.of_items(run), Popular(run)
        self._ranking = threading.Lock()  # one request's filters must not reach another's lists

    def recommend(
        self, histories: Any, k: int = 10, *, allow: Any = None, deny: Any = None, repeats: bool = False
    ) -> pa.Table:
        """The k best items for each history, as a table of `user, item, rank, score, popular`.

        `histories` maps users to their item ids, or is a list of such lists (the users are then 0, 1, ...), or is a
        log as `prepare` takes it. Items that the run does not know are passed over, and a user left with none gets
        popular items. Only items of `allow` and none of `deny` are listed, and a user's own only with `repeats`.
        """
        check_k(k)
        require_serves_cold_users(self.run)
        filters = Filters.of(self._items, allow, deny, repeats)
        if isinstance(histories, list | tuple):
            histories = dict(enumerate(histories))
        user_ids, matrix = self._from_lists(histories) if isinstance(histories, Mapping) else self._from_log(histories)
        if not matrix.users:
            raise InputError("No history was given. Give at least one, such as {'ann': ['item-1', 'item-2']}.")
        audience = Audience(matrix, user_ids, cold_users=True)
        lists = Lists(self.model, audience, self._items.ids, k, filters, self._popular, self._group)
        with self._ranking:
            table = pa.concat_tables(lists)
        warn_of_cold_users(lists.counts, self.run)
        return table

    def similar(self, ids: Any = None, k: int = 10, *, users: bool = False) -> pa.Table:
        """The k items most like each of `ids`, or like every item, as a table of `item, similar, rank, score`.

        With `users`, the same for the users of the run's store.
        """
        check_k(k)
        among = self._similar_users if users else self._similar_items
        chosen = among.choose(ids).indices
        return pa.concat_tables(among.tables(chosen, k, among.index.ids))

    @cached_property
    def _similar_items(self) -> Similar:
        return Similar.items(self.model, self._items)

    @cached_property
    def _similar_users(self) -> Similar:
        return Similar.users(self.model, self.run, None)

    def _from_lists(self, histories: Mapping[Any, Any]) -> tuple[pa.Array, Matrix]:
        lengths, indices = [], []
        for user, items in histories.items():
            if not is_collection(items):
                raise InputError(
                    f"The history of user {user!r} is a {type(items).__name__}. Give a list of item ids for each user."
                )
            known = self._items.known(items)
            lengths.append(len(known))
            indices += known
        matrix = Matrix.from_lengths(np.array(lengths)[:, None], np.array(indices, np.int32), len(self._items.ids))
        try:
            return pa.array(histories.keys()), matrix
        except (pa.ArrowException, OverflowError):  # of mixed types, or past int64
            return pa.array(map(spelt, histories)), matrix

    def _from_log(self, source: Any) -> tuple[pa.Array, Matrix]:
        from dist_iova.ingest.logs import read_log
        from dist_iova.preparing.split import split

        events, item_ids = read_log(source, ColumnChooser(LogOptions(), self.run.data.columns)), self.run.item_ids
        matrix = split(events.matrix, hold_out=False, seed=0)
        return events.user_ids, matrix.renumbered(positions(events.item_ids, item_ids), len(item_ids))
