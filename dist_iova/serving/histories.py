"""The users to serve and their histories: from a store, a log or lists of ids, to a model's batches."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.ingest.spellings import as_known
from dist_iova.models.base import Model
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.id_index import IdIndex, id_array, is_collection
from dist_iova.storage.files import Address
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import PARTS, TRAIN, Matrix
from dist_iova.store.rows import COLD_USER, Rows
from dist_iova.store.views import histories

_USERS_PER_CHUNK = 1 << 17
_LATEST_SECONDS, _MOST_WEIGHT = 1e11, 1e30  # a later time is in milliseconds, and weights are summed in float32
_SURELY_FOREIGN = 100  # so many distinct items, none of them known, come from a wrong column and not from new users


class _Event(NamedTuple):
    item: Any
    time: Any = math.nan  # Unix seconds. Events whose times are NaN happened in the order given, up to now
    weight: Any = 1.0

    @classmethod
    def of(cls, entry: Any) -> "_Event":
        """Reads an id, a tuple of the fields or a mapping of them."""
        if not isinstance(entry, tuple | dict):
            return cls(entry)
        try:
            item, time, weight = cls(**entry) if isinstance(entry, dict) else cls(*entry)
            if isinstance(time, datetime):
                time = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
            if not abs(time) >= _LATEST_SECONDS and 0 < weight <= _MOST_WEIGHT:
                return cls(item, float(time), float(weight))
        except (TypeError, ValueError):
            pass
        raise InputError(
            f"{str(entry)[:100]} is not an event. Give an item, a time in Unix seconds and, if you like, a positive "
            "weight. Ratings and returns need a log."
        )


@dataclass(frozen=True)
class Histories:
    """A row for each user, in the training part of `matrix`. `take` puts the rows in the run's numbering of items."""

    ids: pa.Array
    matrix: Matrix
    items: int  # of the run
    disliked: Matrix | None = None  # rated low or sent back
    run_items: NDArray[np.int32] | None = None  # each item's index in the run, or -1; None where they are the same
    run_users: NDArray[np.int32] | None = None  # each user's index in the run, or COLD_USER; None where all are cold
    unknown_events: int = 0  # that `take` left out

    @classmethod
    def of_store(cls, run: RunFolder, store: Store) -> "Histories":
        """Loads the store's whole input, which leaves out a test file."""
        own, run_items = store.hash == run.data.hash, _run_items(run, store.item_ids)
        if not own:
            require_serves_cold_users(run)
        if run_items is not None and len(run_items) >= _SURELY_FOREIGN and run_items.max() < 0:
            raise InputError(
                f"None of the items given ({len(run_items):,}, such as {store.item_ids[0].as_py()!r}) is in "
                f"{run.path}, which has items such as {run.item_ids[0].as_py()!r}. Check the item column."
            )
        # A run that was trained up to a cut in time lacks the users who came later.
        run_users = positions(store.user_ids, run.user_ids) if own else None
        return cls(store.user_ids, histories(store), len(run.item_ids), store.disliked, run_items, run_users)

    @classmethod
    def of_log(cls, run: RunFolder, source: Any) -> "Histories":
        """Reads a log in the way that the run's own was read."""
        from dist_iova.preparing.histories import read_histories

        log = read_histories(source, run.data.summary, run.data.columns)
        return cls(log.user_ids, log.matrix, len(run.item_ids), log.disliked, _run_items(run, log.item_ids))

    @classmethod
    def of_lists(cls, items: IdIndex, lists: Mapping[Any, Any]) -> "Histories":
        """Loads a list for each user: of item ids, oldest first, or of events. Unknown items are left out."""
        lengths, rows = [], []
        for user, entries in lists.items():
            if not is_collection(entries):
                raise InputError(
                    f"User {user!r} has a {type(entries).__name__}. Give a list of item ids for each user."
                )
            events = [_Event.of(entry) for entry in entries]
            timed = {not math.isnan(event.time) for event in events}
            if len(timed) > 1:
                raise InputError("A history has events with a time and events without. Give every event a time.")
            places = items.places(event.item for event in events)
            known = [(time, at, weight) for at, (_, time, weight) in zip(places, events, strict=True) if at >= 0]
            lengths.append(len(known))
            rows += sorted(known) if True in timed else known
        times, indices, weights = np.array(rows, np.float64).reshape(-1, 3).T.copy()
        columns: dict[str, Any] = {
            "times": times,
            "weights": None if (weights == 1).all() else weights.astype(np.float32),
        }
        matrix = Matrix.from_lengths(np.array(lengths, int)[:, None], indices.astype(int), len(items.ids), **columns)
        return cls(id_array(lists), Matrix.of_events(matrix), matrix.items)

    def take(self, users: Users, ids: pa.Array | None = None) -> "Histories":
        """Returns a copy of these users' rows. With `ids` to name them all, a user of -1 is one with no history."""
        matrix = rows_of(self.matrix, users)
        disliked = None if self.disliked is None else rows_of(self.disliked, users)
        events = int(matrix.lengths(TRAIN).sum())
        if self.run_items is not None:
            matrix = matrix.renumbered(self.run_items, self.items)
            disliked = None if disliked is None else disliked.renumbered(self.run_items, self.items)
        run_users = None if self.run_users is None else np.where(users < 0, COLD_USER, self.run_users[users])
        ids = self.ids.take(users) if ids is None else ids
        return Histories(ids, matrix, self.items, disliked, None, run_users, events - int(matrix.lengths(TRAIN).sum()))

    def chunks(self, block: int) -> Iterator[tuple[int, "Histories"]]:
        """Yields a whole number of blocks of users at a time, after the index of the first."""
        step = block * max(_USERS_PER_CHUNK // block, 1)
        if len(self.ids) <= step and self.run_items is None:
            yield 0, self
            return
        for start in range(0, len(self.ids), step):
            yield start, self.take(np.arange(start, min(start + step, len(self.ids))))

    def batches(self, model: Model, batches: list[Users]) -> Iterator[Rows]:
        """Yields a chunk's batches as the model reads them, with their weights and their events' times."""
        device = model.catalogue.device
        events = self.matrix.events or replace(self.matrix, times=np.full(len(self.matrix.indices), np.nan))
        loader = BatchLoader(replace(self.matrix, events=events), device, ratings=model.reads_ratings, events=True)
        run_users = None if self.run_users is None else torch.tensor(self.run_users, dtype=torch.int64, device=device)
        for block in loader.blocks(batches):
            if run_users is None:
                yield block.rows(TRAIN).as_cold_users()
            else:
                users = run_users[block.users]
                yield block._replace(users=users, events=block.events and block.events._replace(users=users)).rows(
                    TRAIN
                )


def short_histories(items: Tensor, empty: int = 0) -> Rows:
    """Returns a new user's history for each item, which holds that item alone, and then some `empty` ones."""
    offsets = torch.arange(len(items) + empty + 1, device=items.device).clamp(max=len(items))
    rows = Rows.packed(items.int(), offsets).as_cold_users()
    return rows._replace(events=rows._replace(times=torch.full_like(items, torch.nan, dtype=torch.float64)))


def _run_items(run: RunFolder, ids: pa.Array) -> NDArray[np.int32] | None:
    return None if ids.equals(run.item_ids) else positions(as_known(ids, run.item_ids), run.item_ids)


def rows_of(matrix: Matrix, users: Users) -> Matrix:
    """Returns a copy of these users' rows, with an empty row for each user of -1."""
    present = users >= 0
    taken = matrix.take(users[present])
    if present.all():
        return taken
    bounds = np.append(PARTS * (present.cumsum() - present)[:, None] + np.arange(PARTS) * present[:, None], -1)
    events = taken.events and replace(taken.events, offsets=taken.events.offsets[bounds])
    return replace(taken, offsets=taken.offsets[bounds], events=events)


def union(one: Matrix | None, other: Matrix | None) -> Matrix | None:
    """Returns each user's distinct items in either of two matrices that have only a training part."""
    if one is None or other is None:
        return one or other
    pairs = np.sort(np.concatenate([each.owners(slice(0, one.users)) << 32 | each.indices for each in (one, other)]))
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    lengths = np.bincount(pairs >> 32, minlength=one.users)
    return Matrix.from_lengths(lengths[:, None], pairs & 0xFFFFFFFF, one.items)


def store_to_serve(run: RunFolder, data: Address | None) -> Store:
    return run.training_store() if data is None else Store.open(data).verified()


def require_serves_cold_users(run: RunFolder) -> None:
    name = run.config.model.name
    if not models.find(name).serves_cold_users:
        raise InputError(
            f"The model {name} learns a vector for each training user, and cannot rank from a history. "
            "Serve the run's own users, or train a model that can, such as iova or wmf."
        )
