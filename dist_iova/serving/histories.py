"""The users to serve and their histories: from a store, a log or lists of ids, to a model's batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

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
_SURELY_FOREIGN = 100  # so many distinct items, none of them known, come from a wrong column and not from new users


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
        """Loads a list of item ids for each user. Items that the run does not know are left out."""
        lengths, indices = [], []
        for user, ids in lists.items():
            if not is_collection(ids):
                raise InputError(f"User {user!r} has a {type(ids).__name__}. Give a list of item ids for each user.")
            known = [place for place in items.places(ids) if place >= 0]
            lengths.append(len(known))
            indices += known
        matrix = Matrix.from_lengths(np.array(lengths, int)[:, None], np.array(indices, np.int32), len(items.ids))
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
        loader = BatchLoader(self.matrix, device, ratings=model.reads_ratings, events=True)
        run_users = None if self.run_users is None else torch.tensor(self.run_users, dtype=torch.int64, device=device)
        for block in loader.blocks(batches):
            if run_users is None:
                yield block.rows(TRAIN).as_cold_users()
            else:
                users = run_users[block.users]
                yield block._replace(users=users, events=block.events and block.events._replace(users=users)).rows(
                    TRAIN
                )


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
