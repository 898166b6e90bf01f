"""The users to serve, a bounded piece at a time, with their histories in the run's own numbering of the items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova import models
from dist_iova.data.feed import Feed, Users
from dist_iova.data.ids import positions
from dist_iova.data.matrix import Matrix
from dist_iova.data.store import Store
from dist_iova.errors import InputError
from dist_iova.evaluation.ranking import block_size
from dist_iova.files import Address
from dist_iova.models.base import Model
from dist_iova.runs.folder import RunFolder

_USERS_A_PIECE = 1 << 17
_SURELY_FOREIGN = 100  # so many distinct items, none of them known, come from a wrong column and not from new users


class Piece(NamedTuple):
    feed: Feed
    users: Users  # rows of the feed
    ids: pa.Array  # for every row of the feed
    unknown_events: int = 0


@dataclass(frozen=True)
class Audience:
    matrix: Matrix
    ids: pa.Array
    strangers: bool  # or else the run's own users, in its own order
    in_run: NDArray[np.int32] | None = None  # each item's index there, or -1, if the matrix numbers them otherwise

    @classmethod
    def of(cls, run: RunFolder, store: Store) -> "Audience":
        if store.hash == run.data["hash"]:
            return cls(store.matrix, store.user_ids, strangers=False)
        require_serves_strangers(run)
        in_run = positions(store.item_ids, run.item_ids)
        if len(in_run) >= _SURELY_FOREIGN and in_run.max() < 0:
            raise InputError(
                f"None of the items given ({len(in_run):,}, such as {store.item_ids[0].as_py()!r}) is in {run.path}, "
                f"which has items such as {run.item_ids[0].as_py()!r}. Check the item column."
            )
        return cls(store.matrix, store.user_ids, True, in_run)

    def pieces(self, model: Model, k: int = 1, chosen: Users | None = None) -> Iterator[Piece]:
        """Of everyone, or of the `chosen` users, in order. Each is a whole number of blocks of lists of k."""
        device = model.catalogue.device
        count, block = self.matrix.users if chosen is None else len(chosen), block_size(device, k)
        step = block * max(_USERS_A_PIECE // block, 1)
        shares = (np.arange(start, min(start + step, count)) for start in range(0, count, step))
        shares = (share if chosen is None else chosen[share] for share in shares)
        if self.in_run is None:
            feed = Feed(self.matrix, device, ratings=model.reads_ratings)
            yield from (Piece(feed, users, self.ids) for users in shares)
            return
        for users in shares:
            given = self.matrix.take(users)
            known = given.renumbered(self.in_run, model.catalogue.items)
            feed, unknown = Feed(known, device, ratings=model.reads_ratings), len(given.indices) - len(known.indices)
            yield Piece(feed, np.arange(len(users)), self.ids.take(users), unknown)


def store_to_serve(run: RunFolder, data: Address | None) -> Store:
    return run.training_store() if data is None else Store.open(data).verified()


def require_serves_strangers(run: RunFolder) -> None:
    name = run.config["model"]["name"]
    if not models.find(name).serves_strangers:
        raise InputError(
            f"The model {name} learns a vector for each training user, and cannot rank from a history. "
            "Serve the run's own users, or train a model that can, such as iova or wmf."
        )
