"""The counter-based generator behind all noise, dropout and negatives.

A value is a hash of (seed, purpose, step, user, column), so it cannot depend on how users are shared among workers.
The hash is the SplitMix64 finaliser (Steele, Lea and Flood, 2014); each kernel set computes the same bits.
"""

import hashlib
from typing import NamedTuple

from torch import Tensor

GOLDEN, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
BITS = 24  # as many as a float32 holds exactly


class Stream(NamedTuple):
    salt: int
    step: Tensor  # on the device, so that a replayed graph draws new values

    @classmethod
    def named(cls, seed: int, purpose: str, step: Tensor) -> "Stream":
        digest = hashlib.blake2b(f"{seed}/{purpose}".encode(), digest_size=7).digest()
        # The high bit makes every salt a 64-bit kernel argument.
        return cls(int.from_bytes(digest) | 1 << 62, step)


class Dropout(NamedTuple):
    """An entry is kept when the bits of its user and item reach `threshold`."""

    rate: float
    stream: Stream

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**BITS)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)
