"""Synthetic logs with planted tastes, for the demo, the tests and the benchmarks."""

import numpy as np
import scipy.sparse as sp

LOYALTY = 0.85  # the share of a user's draws that follow their taste


def planted_tastes(users: int, items: int, draws: int, tastes: int = 20, seed: int = 0) -> sp.csr_array:
    """User u and item i share a taste when u ≡ i modulo `tastes`. Activity and popularity are both long-tailed.

    Repeated draws merge, so the matrix has somewhat fewer than `draws` entries.
    """
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(size=users)
    lengths = np.clip(activity / activity.mean() * draws / users, 5, items).astype(np.int64)
    user = np.repeat(np.arange(users, dtype=np.int32), lengths)
    taste = np.where(rng.random(len(user)) < LOYALTY, user % tastes, rng.integers(tastes, size=len(user)))
    per_taste = -(-items // tastes)
    head = per_taste / 20  # popularity falls as 1 / (head + rank)
    rank = (head * ((1 + per_taste / head) ** rng.random(len(user)) - 1)).astype(np.int32)
    item = (rank * tastes + taste).astype(np.int32) % items
    return sp.csr_array((np.ones(len(user), bool), (user, item)), shape=(users, items))
