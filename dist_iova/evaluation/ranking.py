"""Ranks the whole catalogue for each worker's share of the users, and scores the lists."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch

from dist_iova.evaluation.metrics import Tally
from dist_iova.models.abilities import PredictsRatings
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.parallel.group import Group
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import TEST, TRAIN, Parts
from dist_iova.store.rows import Block

_USERS_AT_ONCE = {"cpu": 512, "cuda": 8192}
_LIST_ENTRIES_AT_ONCE = 1 << 22


def block_size(device: torch.device, k: int) -> int:
    return max(1, min(_USERS_AT_ONCE[device.type], _LIST_ENTRIES_AT_ONCE // k))


def ranked_blocks(
    model: Model,
    loader: BatchLoader,
    users: Users,
    reads: Parts,
    hides: Parts,
    k: int,
    group: Group,
    *,
    cold_users: bool = False,
    denied: torch.Tensor | None = None,
) -> Iterator[tuple[Block, Ranking]]:
    """This worker's users in each round, with their lists. By round and then by rank, they are `users` in order."""
    owners = model.catalogue.owners
    for block in loader.blocks(group.replicas(owners).deal(users, block_size(group.device, k))):
        history = block.rows(reads).as_cold_users() if cold_users else block.rows(reads)
        yield block.take(owners.share(len(block.users))), model.rank(history, Constraints(block.rows(hides), denied), k)


def tally_lists(
    model: Model,
    loader: BatchLoader,
    users: Users,
    held_out: Parts,
    group: Group,
    unreachable: Users | None = None,
    *,
    by_user: bool = False,
    after_round: Callable[[float], None] = lambda part: None,
) -> Tally:
    """The model reads the training part, and every part before `held_out` is hidden from its lists.

    Every worker calls `after_round` equally often, with the part of the users that is done.
    """
    tally = Tally(loader.matrix.items, group.device, kept=loader.matrix.users if by_user else 0)
    missed = None if unreachable is None else torch.from_numpy(unreachable).to(group.device)
    at_once = block_size(group.device, tally.depth) * group.replicas(model.catalogue.owners).size
    rounds = ranked_blocks(model, loader, users, TRAIN, Parts(0, held_out.start), tally.depth, group)
    for number, (block, ranking) in enumerate(rounds, 1):
        tally.add(ranking.items, block.rows(held_out), 0 if missed is None else missed[block.users])
        if isinstance(model, PredictsRatings):
            row, item, ratings = block.rows(held_out).valued_entries()
            tally.add_errors(model.predict_ratings(block.rows(TRAIN), row, item) - ratings)
        after_round(min(number * at_once / len(users), 1))
    return tally


def score_test_split(model: Model, store: Store, group: Group) -> dict[str, float]:
    return _tally_test_split(model, store, group, by_user=False)[0]


def score_test_users(model: Model, store: Store, device: torch.device) -> tuple[dict[str, float], pa.Table]:
    """The means, and a row for each user in them. The store has no id for a user who is only in the test log."""
    means, tally, users = _tally_test_split(model, store, Group(device), by_user=True)
    unknown = store.summary.unknown_test_users
    ids = pa.concat_arrays([store.user_ids.take(users), pa.nulls(unknown, store.user_ids.type)])
    own = tally.of_users(torch.from_numpy(users))
    return means, pa.table({"user": ids} | {name: np.pad(values.numpy(), (0, unknown)) for name, values in own.items()})


def _tally_test_split(model: Model, store: Store, group: Group, by_user: bool) -> tuple[dict[str, float], Tally, Users]:
    sizes = store.matrix.lengths(TEST)
    users = np.flatnonzero(sizes if store.unreachable is None else sizes + store.unreachable)
    loader = BatchLoader(store.matrix, group.device, ratings=model.reads_ratings)
    tally = tally_lists(model, loader, users, TEST, group, store.unreachable, by_user=by_user)
    counted = len(users) + store.summary.unknown_test_users
    # Where users are held out, half of those are the test group.
    candidates = (store.matrix.users - store.summary.training_users) // 2 or store.matrix.users
    return {"users": counted, "skipped_users": candidates - len(users), **tally.means(counted, group)}, tally, users
