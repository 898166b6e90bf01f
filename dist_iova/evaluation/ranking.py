"""Ranks the whole catalogue for each worker's share of the users, and scores the lists."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from dist_iova.errors import InputError
from dist_iova.evaluation.metrics import Tally
from dist_iova.models.abilities import PredictsRatings
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.parallel.group import Group
from dist_iova.progress import showing
from dist_iova.store.folder import Store
from dist_iova.store.loader import BatchLoader, Users
from dist_iova.store.matrix import TEST, TRAIN, Parts

_USERS_AT_ONCE = {"cpu": 512, "cuda": 8192}
_LIST_ENTRIES_AT_ONCE = 1 << 22


def block_size(device: torch.device, k: int) -> int:
    return max(1, min(_USERS_AT_ONCE[device.type], _LIST_ENTRIES_AT_ONCE // k))


def tally_lists(
    model: Model,
    loader: BatchLoader,
    users: Users,
    held_out: Parts,
    group: Group,
    unreachable: Users | None = None,
    *,
    repeats: bool = False,
    by_user: bool = False,
    after_round: Callable[[float], None] = lambda part: None,
) -> Tally:
    """The model reads the training part, and every part before `held_out` is hidden from its lists but for `repeats`.

    Every worker calls `after_round` equally often, with the part of the users that is done.
    """
    tally = Tally(loader.matrix.items, group.device, kept=loader.matrix.users if by_user else 0)
    missed = None if unreachable is None else torch.from_numpy(unreachable).to(group.device)
    owners, height = model.catalogue.owners, block_size(group.device, tally.depth)
    replicas, hidden = group.replicas(owners), Parts(0, 0 if repeats else held_out.start)
    for number, whole in enumerate(loader.blocks(replicas.deal(users, height)), 1):
        ranking = model.rank(whole.rows(TRAIN), Constraints(whole.rows(hidden), hides_history=not repeats), tally.depth)
        block = whole.take(owners.share(len(whole.users)))
        tally.add(ranking.items, block.rows(held_out), 0 if missed is None else missed[block.users])
        if isinstance(model, PredictsRatings):
            row, item, ratings = block.rows(held_out).valued_entries()
            tally.add_errors(model.predict_ratings(block.rows(TRAIN), row, item) - ratings)
        after_round(min(number * height * replicas.size / len(users), 1))
    return tally


class Scored(NamedTuple):
    means: dict[str, float]
    users: Users  # those of the store that are in the means
    tally: Tally


def score_test(model: Model, store: Store, group: Group, *, repeats: bool = False, by_user: bool = False) -> Scored:
    """With `repeats`, a user's earlier items stay in the lists, and count if the user went back to them."""
    matrix = store.matrix.with_repeats() if repeats else store.matrix
    sizes = matrix.lengths(TEST)
    users = np.flatnonzero(sizes if store.unreachable is None else sizes + store.unreachable)
    if not (counted := len(users) + store.summary.unknown_test_users):
        raise InputError(f"No known user of {store.path} has an event to score in that period. Use a wider --window.")
    loader = BatchLoader(matrix, group.device, ratings=model.reads_ratings, events=model.reads_events)
    parts = [0.0]
    with showing("Scoring", lambda: parts[-1]) if group.is_leader else nullcontext():
        task = model, loader, users, TEST, group, store.unreachable
        tally = tally_lists(*task, repeats=repeats, by_user=by_user, after_round=parts.append)
    # Where users are held out, half of those are the test group.
    candidates = (matrix.users - store.summary.training_users) // 2 if matrix.trained is not None else 0
    counts = {"users": counted, "skipped_users": (candidates or matrix.users) - len(users)}
    return Scored(counts | tally.means(counted, group), users, tally)


def score_test_split(model: Model, store: Store, group: Group) -> dict[str, float]:
    return score_test(model, store, group).means


def score_test_users(model: Model, store: Store, device: torch.device) -> tuple[dict[str, float], pa.Table]:
    """The means, and a row for each user in them. The store has no id for a user who is only in the test log."""
    means, users, tally = score_test(model, store, Group(device), by_user=True)
    unknown = store.summary.unknown_test_users
    ids = pa.concat_arrays([store.user_ids.take(users), pa.nulls(unknown, store.user_ids.type)])
    own = tally.of_users(torch.from_numpy(users))
    return means, pa.table({"user": ids} | {name: np.pad(values.numpy(), (0, unknown)) for name, values in own.items()})
