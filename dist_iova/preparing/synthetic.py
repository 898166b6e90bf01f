"""Synthetic logs with planted structure, for the demo, the tests and the benchmarks."""

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

LOYALTY = 0.85  # the share of a user's draws that follow their taste
_FIRST_DAY = 1_704_067_200  # 1 January 2024


def planted_tastes(
    users: int, items: int, draws: int, tastes: int = 20, seed: int = 0, head_share: float = 0.05
) -> sp.csr_array:
    """User u and item i share a taste when u ≡ i modulo `tastes`. Activity and popularity are both long-tailed.

    Repeated draws merge, so the matrix has somewhat fewer than `draws` entries. Popularity is nearly level over the
    first `head_share` of the items, so a smaller one gives a longer tail.
    """
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(size=users)
    lengths = np.clip(activity / activity.mean() * draws / users, 5, items).astype(np.int64)
    user = np.repeat(np.arange(users, dtype=np.int32), lengths)
    taste = np.where(rng.random(len(user)) < LOYALTY, user % tastes, rng.integers(tastes, size=len(user)))
    per_taste = -(-items // tastes)
    head = per_taste * head_share  # popularity falls as 1 / (head + rank)
    rank = (head * ((1 + per_taste / head) ** rng.random(len(user)) - 1)).astype(np.int32)
    item = (rank * tastes + taste).astype(np.int32) % items
    return sp.csr_array((np.ones(len(user), bool), (user, item)), shape=(users, items))


def timed_log(users: int, items: int, events: int, days: int = 100, repeats: float = 0.25, seed: int = 0) -> pa.Table:
    """Returns a log of `user`, `item` and `time` (Unix seconds) with trends, repeats and order, in time order.

    Items are released through the `days`, and are most wanted while new. A share `repeats` of the events go back to one
    of the user's earlier items. Of the others, half are the item that follows the user's last one (i + 1 follows i).
    """
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(size=users)
    user, share = rng.choice(users, events, p=activity / activity.sum()), np.sort(rng.random(events))
    released = (items * (0.2 + 0.8 * share)).astype(np.int64)
    item = (released - rng.exponential(items / 10, events).astype(np.int64)) % released
    past: list[list[int]] = [[] for _ in range(users)]
    for event, (habit, choice) in enumerate(rng.random((events, 2))):
        own = past[user[event]]
        if own and habit < repeats:
            item[event] = own[int(choice * len(own))]
        elif own and choice < 0.5 and own[-1] + 1 < released[event]:
            item[event] = own[-1] + 1
        own.append(item[event])
    return pa.table({"user": user, "item": item, "time": _FIRST_DAY + (share * days * 86_400).astype(np.int64)})
