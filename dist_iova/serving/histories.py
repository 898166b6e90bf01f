"""The users to serve, a bounded piece at a time, with their histories in the run's own numbering of the items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova import models
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.models.base import Model
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import Address
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import Matrix

_USERS_PER_CHUNK = 1 << 17
_SURELY_FOREIGN = 100  # so many distinct items, none of them known, come from a wrong column and not from new users


class Chunk(NamedTuple):
    loader: BatchLoader
    users: Users  # rows of the feed
    ids: pa.Array  # for every row of the feed
    unknown_events: int = 0


@dataclass(frozen=True)
class Audience:
    matrix: Matrix
    ids: pa.Array
    cold_users: bool  # or else the run's own users, in its own order
    in_run: NDArray[np.int32] | None = None  # each item's index there, or -1, if the matrix numbers them otherwise

    @classmethod
    def of(cls, run: RunFolder, store: Store) -> "Audience":
        if store.hash == run.data.hash:
            return cls(store.matrix, store.user_ids, cold_users=False)
        require_serves_cold_users(run)
        in_run = positions(store.item_ids, run.item_ids)
        if len(in_run) >= _SURELY_FOREIGN and in_run.max() < 0:
            raise InputError(
                f"None of the items given ({len(in_run):,}, such as {store.item_ids[0].as_py()!r}) is in {run.path}, "
                f"which has items such as {run.item_ids[0].as_py()!r}. Check the item column."
            )
        return cls(store.matrix, store.user_ids, True, in_run)

    def chunks(self, model: Model, k: int = 1, chosen: Users | None = None) -> Iterator[Chunk]:
        """Of everyone, or of the `chosen` users, in order. Each is a whole number of blocks of lists of k."""
        device = model.catalogue.device
        count, block = self.matrix.users if chosen is None else len(chosen), block_size(device, k)
        step = block * max(_USERS_PER_CHUNK // block, 1)
        shares = (np.arange(start, min(start + step, count)) for start in range(0, count, step))
        shares = (share if chosen is None else chosen[share] for share in shares)
        if self.in_run is None:
            loader = BatchLoader(self.matrix, device, ratings=model.reads_ratings)
            yield from (Chunk(loader, users, self.ids) for users in shares)
            return
        for users in shares:
            given = self.matrix.take(users)
            known = given.renumbered(self.in_run, model.catalogue.items)
            loader, unknown = (
                BatchLoader(known, device, ratings=model.reads_ratings),
                len(given.indices) - len(known.indices),
            )
            yield Chunk(loader, np.arange(len(users)), self.ids.take(users), unknown)


def store_to_serve(run: RunFolder, data: Address | None) -> Store:
    return run.training_store() if data is None else Store.open(data).verified()


def require_serves_cold_users(run: RunFolder) -> None:
    name = run.config.model.name
    if not models.find(name).serves_cold_users:
        raise InputError(
            f"The model {name} learns a vector for each training user, and cannot rank from a history. "
            "Serve the run's own users, or train a model that can, such as iova or wmf."
        )
